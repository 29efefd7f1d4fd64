"""Batcher's sorting network for any number of rows.

Stores limit a network that runs from memory. So short runs of rows are sorted in registers, and
only the merges of those runs go through memory.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from phalanx.kernels.jit import Array
from phalanx.kernels.lanes import BLOCK_BYTES, REGISTER_BYTES

RUN = 16
"""The rows in a run. It is a power of two."""


def _merge(left: range, right: range) -> Iterator[tuple[int, int]]:
    """The odd-even merge of two sorted runs of wires, of any lengths."""
    if len(left) == len(right) == 1:
        yield left[0], right[0]
    elif left and right:
        yield from _merge(left[::2], right[::2])
        yield from _merge(left[1::2], right[1::2])
        evens, odds = [*left[::2], *right[::2]], [*left[1::2], *right[1::2]]
        yield from zip(odds, evens[1:], strict=False)


def _sort(wires: range, run: int) -> Iterator[tuple[int, int]]:
    """The pairs to put in order, if each `run` consecutive wires are sorted already."""
    # Splitting at a power of two leaves the merged values in the order of their wires, and going
    # depth first keeps the rows being compared in cache.
    if len(wires) > run:
        half = 1 << (len(wires) - 1).bit_length() - 1
        yield from _sort(wires[:half], run)
        yield from _sort(wires[half:], run)
        yield from _merge(wires[:half], wires[half:])


@lru_cache(maxsize=64)
def merges(count: int, drop: int) -> Array:
    """`[p, 2]` pairs that finish sorting `count` rows, but for `drop` ranks at each end."""
    needed, kept = set(range(drop, count - drop)), []
    for pair in reversed(list(_sort(range(count), RUN))):
        if not needed.isdisjoint(pair):
            needed.update(pair)
            kept.append(pair)
    return np.array(kept[::-1], np.uint16).reshape(-1, 2)


def _sort_run(typing_context: Any, tile: Any, first: Any, column: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array, row, start = arguments
        matrix = context.make_array(tile)(context, builder, array)
        corner = cgutils.get_item_pointer(context, builder, tile, matrix, [row, start])
        lanes = REGISTER_BYTES * 8 // tile.dtype.bitwidth
        register = ir.VectorType(context.get_value_type(tile.dtype), lanes)
        corner = builder.bitcast(corner, register.as_pointer())
        steps = range(0, RUN * BLOCK_BYTES // REGISTER_BYTES, BLOCK_BYTES // REGISTER_BYTES)
        places = [builder.gep(corner, [row.type(step)]) for step in steps]
        done, whole = builder.append_basic_block(), builder.append_basic_block()
        switch = builder.switch(builder.sub(builder.extract_value(matrix.shape, 0), row), whole)
        for count in range(1, RUN + 1):
            case = whole if count == RUN else builder.append_basic_block()
            switch.add_case(row.type(count), case)
            builder.position_at_end(case)
            values = [builder.load(place, align=1) for place in places[:count]]
            for low, high in _sort(range(count), 1):
                a, b = values[low], values[high]
                values[low] = builder.select(builder.fcmp_ordered("<", a, b), a, b)
                values[high] = builder.select(builder.fcmp_ordered("<", b, a), a, b)
            for value, place in zip(values, places, strict=False):
                builder.store(value, place, align=1)
            builder.branch(done)
        builder.position_at_end(done)

    return types.void(tile, types.intp, types.intp), generate


sort_run: Callable[[Array, int, int], None] = intrinsic(_sort_run)
"""Inside a kernel, `sort_run(tile, first, column)` sorts one register's columns over the run that
starts at row `first`. The tile is C-contiguous and one block wide."""
