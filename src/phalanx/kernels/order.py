"""Order statistics of each column, by a sorting network run over blocks of columns."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from torch import Tensor

from phalanx.kernels.bridge import to_array, to_tensor
from phalanx.kernels.jit import Array, Indices, leaf, prefetch, threaded
from phalanx.kernels.lanes import (
    BLOCK_BYTES,
    LINE_BYTES,
    Lanes,
    load,
    load_whole,
    store,
    store_whole,
    where_less,
    zero_block,
)
from phalanx.kernels.mixing import Rows, block, plain
from phalanx.kernels.threads import over_columns

MOST_ROWS = 2048
"""A network for more rows takes longer to build than an ordinary sort takes to run."""
_LINES = BLOCK_BYTES // LINE_BYTES


def middle_mean(vectors: Tensor, drop: int) -> Tensor:
    """`[d]`: each column's mean without its `drop` smallest and `drop` largest values."""
    if not vectors.is_cpu or len(vectors) > MOST_ROWS:
        return vectors.sort(dim=0).values[drop : len(vectors) - drop].mean(dim=0)
    return to_tensor(central_mean(plain(to_array(vectors)), drop, False))


def median(vectors: Tensor) -> Tensor:
    """`[d]`: each column's median; the mean of the two middle values for an even count."""
    return middle_mean(vectors, (vectors.shape[0] - 1) // 2)


def central_mean(rows: Rows, drop: int, by_distance: bool) -> Array:
    """`[d]`: each column's mean without `drop` values at each end.

    With `by_distance`, it is without the `drop` values farthest from the median instead; of two
    that are equally far, the larger goes.
    """
    vectors, members, shares = rows
    size = vectors.shape[1]
    pairs = network(len(members), 0 if by_distance else drop)
    out = np.empty(size, vectors.dtype)
    over_columns(
        central_mean_span,
        members.size,
        size,
        vectors,
        members,
        shares,
        pairs,
        drop,
        by_distance,
        out,
    )
    return out


def _merge(left: list[int], right: list[int]) -> Iterator[tuple[int, int]]:
    """Batcher's odd-even merge of two sorted runs of wires, of any lengths."""
    if len(left) == len(right) == 1:
        yield left[0], right[0]
    elif left and right:
        yield from _merge(left[::2], right[::2])
        yield from _merge(left[1::2], right[1::2])
        evens, odds = left[::2] + right[::2], left[1::2] + right[1::2]
        yield from zip(odds, evens[1:], strict=False)


def _sort(wires: list[int]) -> Iterator[tuple[int, int]]:
    # Splitting at a power of two leaves the merged values in the order of their wires, and going
    # depth first keeps the rows being compared in cache.
    if len(wires) > 1:
        half = 1 << (len(wires) - 1).bit_length() - 1
        yield from _sort(wires[:half])
        yield from _sort(wires[half:])
        yield from _merge(wires[:half], wires[half:])


@lru_cache(maxsize=64)
def network(count: int, drop: int) -> Array:
    """A sorting network, less the comparisons that the kept ranks do not need."""
    needed, kept = set(range(drop, count - drop)), []
    for pair in reversed(list(_sort(list(range(count))))):
        if not needed.isdisjoint(pair):
            needed.update(pair)
            kept.append(pair)
    return np.array(kept[::-1], np.uint16).reshape(-1, 2)


@leaf
def _sum_nearest(tile: Array, keep: int, middle: Lanes) -> Lanes:
    """The sum of `value - middle` over the `keep` sorted values nearest to `middle`."""
    # They are consecutive, so they hold exactly one of each class of ranks modulo `keep`.
    result = zero = zero_block(tile)
    for first in range(keep):
        best = load_whole(tile, first, 0) - middle
        for rank in range(first + keep, len(tile), keep):
            gap = load_whole(tile, rank, 0) - middle
            best = where_less(gap + best, zero, gap, best)
        result += best
    return result


@threaded
def central_mean_span(
    vectors: Array,
    members: Indices,
    shares: Array,
    pairs: Array,
    drop: int,
    by_distance: bool,
    result: Array,
    start: int,
    stop: int,
) -> None:
    count, step, out = len(members), BLOCK_BYTES // vectors.itemsize, result[None]
    keep = count - drop if by_distance else count - 2 * drop
    # Vectors that go into many rows are first copied to where they are aligned and stay in cache.
    reused = members.size > 2 * len(vectors)
    work = np.empty((count + reused * len(vectors), step), vectors.dtype)
    tile, staged = work[:count], work[count:]
    lines, line = _LINES * len(vectors), LINE_BYTES // vectors.itemsize
    for column in range(start, stop, step):
        if len(staged):
            for i in range(len(vectors)):
                store_whole(staged, i, 0, load(vectors, i, column))
            for i in range(count):
                store_whole(tile, i, 0, block(staged, members, shares, i, 0))
        else:
            for i in range(count):
                store_whole(tile, i, 0, block(vectors, members, shares, i, column))
        for pair in range(len(pairs)):
            if pair < lines:  # Fetch the next block of every vector while this one is sorted.
                ahead = column + step + pair % _LINES * line
                prefetch(vectors, pair // _LINES * vectors.shape[1] + ahead)
            low, high = pairs[pair, 0], pairs[pair, 1]
            a, b = load_whole(tile, low, 0), load_whole(tile, high, 0)
            store_whole(tile, low, 0, where_less(a, b, a, b))
            store_whole(tile, high, 0, where_less(b, a, a, b))
        # Summing offsets from the median keeps nearly equal values accurate.
        middle = (load_whole(tile, (count - 1) // 2, 0) + load_whole(tile, count // 2, 0)) * 0.5
        if by_distance:
            middle += _sum_nearest(tile, keep, middle) * (1 / keep)
        elif keep > 2:
            offsets = zero_block(tile)
            for i in range(drop, count - drop):
                offsets += load_whole(tile, i, 0) - middle
            middle += offsets * (1 / keep)
        store(out, 0, column, middle)
