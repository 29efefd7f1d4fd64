"""Rows that are weighted sums of stored vectors, formed block by block and never stored.

Row `i` is the sum over `j` of `shares[i, j] * vectors[members[i, j]]`. That covers dropping,
clipping, bucketing and mixing with neighbours, so none of them needs a copy of the data.
"""

from functools import lru_cache

import numpy as np

from phalanx.kernels.jit import Array, Indices, kernel, leaf, prefetch, threaded
from phalanx.kernels.lanes import BLOCK_BYTES, LINE_BYTES, Lanes, load, store, total, zero_block
from phalanx.kernels.sampling import permutation
from phalanx.kernels.threads import over_columns

Rows = tuple[Array, Indices, Array]
"""`[n, d]` C-contiguous vectors, `[m, k]` members and `[m, k]` float64 shares."""

_STRIP_BYTES = 16 * 1024
"""A pass that visits one row at a time keeps this much of its other operand in cache."""
_CACHED_BYTES, _LEAST_BLOCKS = 256 * 1024, 8
"""Of all rows together, and of each row, for two passes that share one read."""


def plain(vectors: Array) -> Rows:
    """The vectors themselves."""
    members, shares = _identity(len(vectors))
    return np.ascontiguousarray(vectors), members, shares


@lru_cache(maxsize=64)
def _identity(count: int) -> tuple[Indices, Array]:
    return np.arange(count).reshape(-1, 1), np.ones((count, 1))


@leaf
def block(vectors: Array, members: Indices, shares: Array, row: int, column: int) -> Lanes:
    """One block of one row."""
    value = load(vectors, members[row, 0], column) * shares[row, 0]
    for j in range(1, members.shape[1]):
        value += load(vectors, members[row, j], column) * shares[row, j]
    return value


@lru_cache(maxsize=64)
def bucket_shares(count: int, size: int) -> Array:
    """The shares of `count` rows in buckets of `size`. A short last bucket is padded with zeros."""
    filled = np.arange(-(-count // size) * size).reshape(-1, size) < count
    shares: Array = filled / filled.sum(axis=1, keepdims=True)
    return shares


@kernel
def draw_buckets(seed: int, count: int, shares: Array) -> Indices:
    """Random members to go with `bucket_shares`. Buckets of one keep their order."""
    members, size = np.empty(shares.shape, np.int64), shares.shape[1]
    order = permutation(seed, count)
    for bucket in range(len(members)):
        for j in range(size):
            members[bucket, j] = order[min(bucket * size + j, count - 1)] if size > 1 else bucket
    return members


def materialise(rows: Rows, in_place: bool) -> Array:
    """`[m, d]`: the rows, written over their own vectors if `in_place`."""
    vectors, members, _ = rows
    count, size = len(members), vectors.shape[1]
    out = vectors[:count] if in_place else np.empty((count, size), vectors.dtype)
    over_columns(_materialise, members.size, size, *rows, out)
    return out


@threaded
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


@threaded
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
    out = np.empty(vectors.shape[1], vectors.dtype)
    origin = vectors[:0] if point is None else point[None]
    over_columns(blend_span, members.size, vectors.shape[1], *rows, weights, origin, out)
    return out


@threaded
def blend_span(
    vectors: Array,
    members: Indices,
    shares: Array,
    weights: Array,
    point: Array,
    out: Array,
    start: int,
    stop: int,
) -> None:
    step, result, heaviest = BLOCK_BYTES // vectors.itemsize, out[None], 0
    for i in range(len(weights)):
        heaviest = i if weights[i] > weights[heaviest] else heaviest
    for column in range(start, stop, step):
        if len(point):
            anchor = load(point, 0, column)
        else:
            anchor = block(vectors, members, shares, heaviest, column)
        offset = zero_block(vectors)
        for i in range(len(members)):
            if weights[i] != 0:
                for ahead in range(2 * step, 3 * step, LINE_BYTES // vectors.itemsize):
                    prefetch(vectors, members[i, 0] * vectors.shape[1] + column + ahead)
                offset += (block(vectors, members, shares, i, column) - anchor) * weights[i]
        store(result, 0, column, anchor + offset)


def blend_and_measure(rows: Rows, weights: Array, point: Array) -> tuple[Array, Array]:
    """`blend`, and the `squared_distances` to it, reading the rows from memory once."""
    out = np.empty_like(point)
    arguments = *rows, weights, point[None], out
    parts = over_columns(_blend_and_measure, rows[1].size, len(point), *arguments)
    return out, sum(parts[1:], parts[0])


@threaded
def _blend_and_measure(
    vectors: Array,
    members: Indices,
    shares: Array,
    weights: Array,
    point: Array,
    out: Array,
    start: int,
    stop: int,
) -> Array:
    blocks = max(_CACHED_BYTES // (len(vectors) * BLOCK_BYTES), _LEAST_BLOCKS)
    width, result = blocks * BLOCK_BYTES // vectors.itemsize, np.zeros(len(members))
    for first in range(start, stop, width):
        last = min(first + width, stop)
        blend_span(vectors, members, shares, weights, point, out, first, last)
        squares = _squared_distances(vectors, members, shares, out[None], first, last)
        for i, square in enumerate(squares):
            result[i] += square
    return result
