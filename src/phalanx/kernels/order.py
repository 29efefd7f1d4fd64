"""Order statistics of each column, by a sorting network run over blocks of columns."""

import numpy as np
import torch
from torch import Tensor

from phalanx.kernels.bridge import to_array, to_tensor
from phalanx.kernels.jit import Array, Indices, leaf, prefetch, threaded
from phalanx.kernels.lanes import (
    BLOCK_BYTES,
    LINE_BYTES,
    REGISTER_BYTES,
    Lanes,
    load,
    load_whole,
    store,
    store_whole,
    total,
    where_less,
    zero_block,
)
from phalanx.kernels.mixing import Rows, block, plain
from phalanx.kernels.networks import RUN, merges, sort_run
from phalanx.kernels.threads import over_columns

MOST_ROWS = 2048
"""A network for more rows takes longer to build than an ordinary sort takes to run."""
_LEAST_SORTED = 2**16
_LINES = BLOCK_BYTES // LINE_BYTES
_REGISTERS = BLOCK_BYTES // REGISTER_BYTES


def median(vectors: Tensor) -> Tensor:
    """`[d]`: each column's median; the mean of the two middle values for an even count."""
    drop = (vectors.shape[0] - 1) // 2
    if not vectors.is_cpu or len(vectors) > MOST_ROWS:
        return sorted_mean(vectors, drop, False)
    return to_tensor(central_mean(plain(to_array(vectors)), drop, False)[0])


def sorted_mean(vectors: Tensor, drop: int, by_distance: bool) -> Tensor:
    """`central_mean` by an ordinary sort, on so few columns at a time that memory stays small."""
    count, means = len(vectors), []
    for part in vectors.split(max(vectors.shape[1] // 16, _LEAST_SORTED // count, 1), dim=1):
        # NumPy's sort is several times faster than PyTorch's.
        values = to_tensor(np.sort(to_array(part), axis=0)) if part.is_cpu else part.sort(0).values
        middle = (values[(count - 1) // 2] + values[count // 2]) / 2
        values -= middle
        if by_distance:
            kept = values.gather(0, values.abs().argsort(dim=0, stable=True)[: count - drop])
        else:
            kept = values[drop : count - drop]
        means.append(middle + kept.mean(dim=0))
    return torch.cat(means)


def central_mean(rows: Rows, drop: int, by_distance: bool) -> tuple[Array, float]:
    """`[d]`: each column's mean without `drop` values at each end; and the sum of all squares.

    With `by_distance`, it is without the `drop` values farthest from the median instead; of two
    that are equally far, the larger goes.
    """
    vectors, members, _ = rows
    size = vectors.shape[1]
    pairs, out = merges(len(members), 0 if by_distance else drop), np.empty(size, vectors.dtype)
    arguments = *rows, pairs, drop, by_distance, out
    return out, sum(over_columns(central_mean_span, members.size, size, *arguments))


@leaf
def _fetch(vectors: Array, column: int, line: int) -> None:
    """Start loading one of the lines of every vector's block at `column`."""
    offset = line % _LINES * (LINE_BYTES // vectors.itemsize)
    prefetch(vectors, line // _LINES * vectors.shape[1] + column + offset)


@leaf
def _place(tile: Array, row: int, value: Lanes) -> Lanes:
    """Store a block, and give its squares."""
    store_whole(tile, row, 0, value)
    return value * value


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
) -> float:
    count, step, out = len(members), BLOCK_BYTES // vectors.itemsize, result[None]
    keep = count - drop if by_distance else count - 2 * drop
    # Vectors that go into many rows are first copied to where they are aligned and stay in cache.
    reused = members.size > 2 * len(vectors)
    work = np.empty((count + reused * len(vectors), step), vectors.dtype)
    tile, staged = work[:count], work[count:]
    # Fetching a later block is spread over the merges and, if those are too few, over the runs.
    lines, turns = _LINES * len(vectors), (count + RUN - 1) // RUN * _REGISTERS
    burst, squares = (max(lines - len(pairs), 0) + turns - 1) // turns, zero_block(vectors)
    for column in range(start, stop, step):
        if len(staged):
            for i in range(len(vectors)):
                store_whole(staged, i, 0, load(vectors, i, column))
            for i in range(count):
                squares += _place(tile, i, block(staged, members, shares, i, 0))
        else:
            for i in range(count):
                squares += _place(tile, i, block(vectors, members, shares, i, column))
        for turn in range(turns):
            for line in range(turn * burst, min((turn + 1) * burst, lines)):
                _fetch(vectors, column + 2 * step, line)
            sort_run(tile, turn // _REGISTERS * RUN, turn % _REGISTERS * (step // _REGISTERS))
        for pair in range(len(pairs)):
            if turns * burst + pair < lines:
                _fetch(vectors, column + 2 * step, turns * burst + pair)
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
    return total(squares)
