"""One small Gram matrix of centred rows, so that iterations never touch the `[n, d]` data."""

import numpy as np

from phalanx.kernels.jit import Array, Indices, inline, kernel, leaf, prefetch, threaded
from phalanx.kernels.lanes import (
    BLOCK_BYTES,
    LINE_BYTES,
    REGISTER_BYTES,
    load_register,
    load_whole,
    store_whole,
    total,
    zero_register,
)
from phalanx.kernels.mixing import Rows, block
from phalanx.kernels.threads import over_columns

_TILE_BYTES = 2048
"""Of each row. Products are summed in the rows' type within a tile, and in float64 across."""
_TILE_LINES = _TILE_BYTES // LINE_BYTES
_PANEL = 96
"""Rows of a tile that stay in cache together."""
_SAMPLED_ROWS, _SAMPLED_COLUMNS = 7, 16
_OFF_CENTRE = 256.0


def centred_gram(rows: Rows, centre: int) -> Array:
    """`[m, m]` float64 inner products of the rows less row `centre`; -1 guesses a central row."""
    vectors, members, _ = rows
    count, size = len(members), vectors.shape[1]
    # Each span has a matrix of its own, so spans are wide enough to dwarf it.
    parts = over_columns(centred_gram_span, members.size, size, *rows, centre, least=5 * count)
    for part in parts[1:]:
        parts[0] += part
    return parts[0]


@inline
def _guess_centre(vectors: Array, members: Indices, shares: Array) -> int:
    """The medoid of a few rows, judged on a few columns."""
    count, size = min(len(members), _SAMPLED_ROWS), min(vectors.shape[1], _SAMPLED_COLUMNS)
    row_step, column_step = len(members) // count, vectors.shape[1] // size
    sample = np.zeros((count, size))
    for i in range(count):
        for j in range(members.shape[1]):
            member, share = members[i * row_step, j], shares[i * row_step, j]
            for t in range(size):
                sample[i, t] += share * vectors[member, t * column_step]
    best, least = 0, np.inf
    for i in range(count):
        distance = 0.0
        for j in range(count):
            for t in range(size):
                distance += abs(sample[i, t] - sample[j, t])
        if distance < least:
            best, least = i, distance
    return best * row_step


@leaf
def _add_products(tile: Array, width: int, i: int, j: int, gram: Array) -> None:
    """Add the products of rows `i..i+2` with rows `j..j+2`, in nine registers."""
    s00 = s01 = s02 = s10 = s11 = s12 = s20 = s21 = s22 = zero_register(tile)
    for t in range(0, width, REGISTER_BYTES // tile.itemsize):
        b0, b1 = load_register(tile, j, t), load_register(tile, j + 1, t)
        b2, a = load_register(tile, j + 2, t), load_register(tile, i, t)
        s00, s01, s02 = s00 + a * b0, s01 + a * b1, s02 + a * b2
        a = load_register(tile, i + 1, t)
        s10, s11, s12 = s10 + a * b0, s11 + a * b1, s12 + a * b2
        a = load_register(tile, i + 2, t)
        s20, s21, s22 = s20 + a * b0, s21 + a * b1, s22 + a * b2
    sums = (
        (total(s00), total(s01), total(s02)),
        (total(s10), total(s11), total(s12)),
        (total(s20), total(s21), total(s22)),
    )
    for down in range(min(3, len(gram) - i)):
        for across in range(min(3, len(gram) - j)):
            gram[i + down, j + across] += sums[down][across]


@threaded
def centred_gram_span(
    vectors: Array, members: Indices, shares: Array, centre: int, start: int, stop: int
) -> Array:
    count, step = len(members), BLOCK_BYTES // vectors.itemsize
    if centre < 0:
        centre = _guess_centre(vectors, members, shares)
    most = min(_TILE_BYTES // vectors.itemsize, (stop - start + step - 1) // step * step)
    # The spare columns keep the rows from sharing cache sets; the last row holds the centre.
    tile = np.zeros((count + 3, most + step // 4), vectors.dtype)
    gram = np.zeros((count, count))
    lines, line = len(vectors) * _TILE_LINES * (stop - start > most), LINE_BYTES // vectors.itemsize
    burst = min(18 * lines // (count * (count + 3)) + 1, _TILE_LINES)
    for first in range(start, stop, most):
        width = min(most, stop - first)
        for t in range(0, width, step):
            store_whole(tile, count + 2, t, block(vectors, members, shares, centre, first + t))
        for i in range(count):
            for t in range(0, width, step):
                value = block(vectors, members, shares, i, first + t)
                store_whole(tile, i, t, value - load_whole(tile, count + 2, t))
        fetched = 0
        for panel in range(0, count, _PANEL):
            for i in range(panel, count, 3):
                for j in range(panel, min(panel + _PANEL, i + 1), 3):
                    _add_products(tile, width, i, j, gram)
                    # Fetch the next tile a little at a time, behind the arithmetic.
                    for ahead in range(fetched, min(fetched + burst, lines)):
                        row, column = (
                            ahead // _TILE_LINES,
                            first + most + ahead % _TILE_LINES * line,
                        )
                        prefetch(vectors, row * vectors.shape[1] + column)
                    fetched += burst
    for i in range(count):
        for j in range(i):
            gram[j, i] = gram[i, j]
    return gram


@leaf
def _majority_radius(gram: Array) -> float:
    """The least squared distance from the centre within which most of the rows lie."""
    radius = np.inf
    for i in range(len(gram)):
        if gram[i, i] < radius:
            within = 0
            for j in range(len(gram)):
                within += gram[j, j] <= gram[i, i]
            radius = gram[i, i] if 2 * within > len(gram) else radius
    return radius


@kernel
def is_off_centre(gram: Array) -> bool:
    """Whether most rows are far closer to one of them than to the centre.

    Their distances have then lost digits to cancellation.
    """
    near = _majority_radius(gram) / _OFF_CENTRE
    for i in range(len(gram)):
        within = 0
        for j in range(len(gram)):
            within += gram[i, i] + gram[j, j] - 2 * gram[i, j] < near
        if 2 * within > len(gram):
            return True
    return False


@kernel
def pairwise(gram: Array) -> Array:
    """`[m, m]` squared distances."""
    result = np.empty_like(gram)
    for i in range(len(gram)):
        for j in range(i + 1):
            result[i, j] = result[j, i] = max(gram[i, i] + gram[j, j] - 2 * gram[i, j], 0.0)
    return result


@kernel
def scatter(gram: Array, shares: Array) -> tuple[Array, float]:
    """An `[m, m]` matrix with the spectrum of the rows' weighted covariance, over its trace; and
    that trace. Entry `i` of an eigenvector is row `i`'s offset along it, times its share's root.
    """
    count, roots = len(gram), np.sqrt(shares)
    means, middle, trace = np.zeros(count), 0.0, 0.0
    for i in range(count):
        for j in range(count):
            means[i] += gram[i, j] * shares[j]
        middle += means[i] * shares[i]
    for i in range(count):
        trace += shares[i] * (gram[i, i] - 2 * means[i] + middle)
    result = np.zeros((count, count))
    for i in range(count if trace > 0 else 0):
        for j in range(count):
            result[i, j] = (gram[i, j] - means[i] - means[j] + middle) * roots[i] * roots[j] / trace
    return result, trace


@kernel
def weiszfeld(gram: Array, iterations: int, tolerance: float) -> Array:
    """`[m]` weights that blend the rows into their geometric median.

    The iteration starts at the mean of the majority nearest the centre. Smoothing and tolerance are
    relative to that majority's radius, so the rule stays robust however close honest rows come.
    """
    count, radius = len(gram), _majority_radius(gram)
    weights, products, updated = np.zeros(count), np.zeros(count), np.empty(count)
    spread = np.sqrt(radius)
    for i in range(count):
        updated[i] = gram[i, i] <= radius
    for iteration in range(iterations + 1):
        scale = 0.0
        for i in range(count):
            scale += updated[i]
        scale = 1 / scale
        length = moved = 0.0
        for i in range(count):
            product = 0.0
            for j in range(count):
                product += gram[i, j] * updated[j]
            product *= scale
            weight = updated[i] * scale
            moved += (weight - weights[i]) * (product - products[i])
            length += weight * product
            weights[i], products[i] = weight, product
        if not spread > 0 or (iteration and moved <= tolerance**2 * radius):
            break
        for i in range(count):
            distance = np.sqrt(max(gram[i, i] - 2 * products[i] + length, 0.0))
            updated[i] = spread / max(distance, 1e-8 * spread)
    return weights
