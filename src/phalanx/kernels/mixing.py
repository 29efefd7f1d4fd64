"""Rows that are weighted sums of stored vectors, formed block by block and never stored.

Row `i` is the sum over `j` of `shares[i, j] * vectors[members[i, j]]`. That covers dropping,
clipping, bucketing and mixing with neighbours, so none of them needs a copy of the data.
"""

from functools import lru_cache

import numpy as np

from phalanx.kernels.jit import Array, Indices, inline, kernel
from phalanx.kernels.lanes import BLOCK_BYTES, Lanes, load, store, total, zero_block
from phalanx.kernels.sampling import permutation
from phalanx.kernels.threads import over_columns

Rows = tuple[Array, Indices, Array]
"""`[n, d]` C-contiguous vectors, `[m, k]` members and `[m, k]` float64 shares."""

_STRIP_BYTES = 16 * 1024
"""A pass that visits one row at a time keeps this much of its other operand in cache."""


def plain(vectors: Array) -> Rows:
    """The vectors themselves."""
    members, shares = _identity(len(vectors))
    return np.ascontiguousarray(vectors), members, shares


@lru_cache(maxsize=64)
def _identity(count: int) -> tuple[Indices, Array]:
    return np.arange(count).reshape(-1, 1), np.ones((count, 1))


@inline
def block(vectors: Array, members: Indices, shares: Array, row: int, column: int) -> Lanes:
    """One block of one row."""
    value = load(vectors, members[row, 0], column) * shares[row, 0]
    for j in range(1, members.shape[1]):
        value += load(vectors, members[row, j], column) * shares[row, j]
    return value


@kernel
def draw_buckets(members: Indices, shares: Array, seed: int, into: Indices, parts: Array) -> None:
    """Fill `into` and `parts` with the members and shares of random buckets of unmixed rows.

    The last bucket may be short; it is padded with shares of zero.
    """
    count, size = len(members), into.shape[1]
    order = permutation(seed, count)
    for bucket in range(len(into)):
        filled = min(size, count - bucket * size)
        for j in range(size):
            row = order[bucket * size + min(j, filled - 1)]
            into[bucket, j] = members[row, 0]
            parts[bucket, j] = shares[row, 0] / filled if j < filled else 0.0


def materialise(rows: Rows, in_place: bool) -> Array:
    """`[m, d]`: the rows, written over their own vectors if `in_place`."""
    vectors, members, _ = rows
    count, size = len(members), vectors.shape[1]
    out = vectors[:count] if in_place else np.empty((count, size), vectors.dtype)
    over_columns(_materialise, members.size, size, *rows, out)
    return out


@kernel
def _materialise(
    vectors: Array, members: Indices, shares: Array, out: Array, start: int, stop: int
) -> None:
    step = BLOCK_BYTES // vectors.itemsize
    tile = np.empty((len(members), step), vectors.dtype)
    for column in range(start, stop, step):
        for i in range(len(members)):
            store(tile, i, 0, block(vectors, members, shares, i, column))
        for i in range(len(members)):
            store(out, i, column, load(tile, i, 0))


def squared_distances(rows: Rows, point: Array | None) -> Array:
    """`[m]` float64: from each row to a `[d]` point, or to the origin."""
    vectors, members, _ = rows
    origin = vectors[:0] if point is None else point[None]
    parts = over_columns(_squared_distances, members.size, vectors.shape[1], *rows, origin)
    return sum(parts[1:], parts[0])


@kernel
def _squared_distances(
    vectors: Array, members: Indices, shares: Array, point: Array, start: int, stop: int
) -> Array:
    step, strip = BLOCK_BYTES // vectors.itemsize, _STRIP_BYTES // vectors.itemsize
    result = np.zeros(len(members))
    for first in range(start, stop, strip):
        for i in range(len(members)):
            squares = zero_block(vectors)
            for column in range(first, min(first + strip, stop), step):
                gap = block(vectors, members, shares, i, column)
                if len(point):
                    gap -= load(point, 0, column)
                squares += gap * gap
            result[i] += total(squares)
    return result


def blend(rows: Rows, weights: Array, point: Array | None) -> Array:
    """`[d]`: `point + weights @ (rows - point)`.

    Without a point, the weights sum to 1 and the heaviest row serves as the point, so that equal
    rows blend to exactly themselves.
    """
    vectors, members, _ = rows
    out = np.empty((1, vectors.shape[1]), vectors.dtype)
    origin = vectors[:0] if point is None else point[None]
    over_columns(_blend, members.size, vectors.shape[1], *rows, weights, origin, out)
    return out[0]  # type: ignore[no-any-return]


@kernel
def _blend(
    vectors: Array,
    members: Indices,
    shares: Array,
    weights: Array,
    point: Array,
    out: Array,
    start: int,
    stop: int,
) -> None:
    step, strip = BLOCK_BYTES // vectors.itemsize, _STRIP_BYTES // 2 // vectors.itemsize
    heaviest = 0
    for i in range(len(weights)):
        heaviest = i if weights[i] > weights[heaviest] else heaviest
    work = np.empty((2, min(strip, stop - start + step)), vectors.dtype)  # the point; the sum
    for first in range(start, stop, strip):
        columns = range(first, min(first + strip, stop), step)
        for column in columns:
            if len(point):
                store(work, 0, column - first, load(point, 0, column))
            else:
                store(work, 0, column - first, block(vectors, members, shares, heaviest, column))
            store(work, 1, column - first, zero_block(vectors))
        for i in range(len(members)):
            if weights[i] != 0:
                for column in columns:
                    gap = block(vectors, members, shares, i, column) - load(work, 0, column - first)
                    store(work, 1, column - first, load(work, 1, column - first) + gap * weights[i])
        for column in columns:
            store(out, 0, column, load(work, 0, column - first) + load(work, 1, column - first))
