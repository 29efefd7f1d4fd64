"""Primitives of private training: noise, Poisson samples, clipped sums and fixed-point words."""

from typing import Any

import numpy as np

from phalanx.kernels.jit import Array, Indices, kernel
from phalanx.kernels.linear import margins, slopes
from phalanx.kernels.matrix import add_row, prefetch_rows

_PREFETCHED = 2048


@kernel
def signed_fractions(words: Indices, out: Array) -> None:
    """Random 64-bit words as the odd multiples of 2^-53 between -1 and 1."""
    for t in range(len(out)):
        out[t] = ((words[t] >> 10) | 1) * 2.0**-53


@kernel
def add_rounded(values: Array, normals: Array, deviation: float, grid: float, scale: float) -> None:
    """Add the noise in double precision, round to a multiple of `grid`, and then scale."""
    inverse, unit = 1 / grid, grid * scale
    for t in range(len(values)):
        values[t] = np.rint((values[t] + deviation * normals[t]) * inverse) * unit


@kernel
def poisson_rows(
    waits: Array, decay: float, starts: Indices, counts: Indices, rows: Indices, offsets: Indices
) -> bool:
    """Skip `floor(wait / decay)` rows before each chosen one. Says whether `waits` sufficed."""
    used = chosen = 0
    for i in range(len(counts)):
        offsets[i] = chosen
        position = -1.0
        while True:
            if used == len(waits):
                return False
            position += np.floor(waits[used] / decay) + 1
            used += 1
            if position >= counts[i]:
                break
            rows[chosen] = starts[i] + int(position)
            chosen += 1
    offsets[len(counts)] = chosen
    return True


@kernel
def clipped_sums(
    problem: tuple[Any, ...],
    rows: Indices,
    offsets: Indices,
    points: Array,
    clip: float,
    out: Array,
) -> None:
    """Add to `out[i]` a linear model's row gradients over span `i`, each clipped to `clip`.

    `squares` holds each stored row's squared norm, the bias's input included. A row whose
    gradient is not finite adds nothing.
    """
    matrix, labels, outputs, loss, squares = problem
    width = matrix[1]
    has_bias = out.shape[1] > outputs * width
    for i in range(len(out)):
        batch = rows[offsets[i] : offsets[i + 1]]
        if len(batch) <= _PREFETCHED:
            prefetch_rows(matrix, batch)
        owner, stacked = (i if len(points) > 1 else 0), batch.reshape(1, len(batch))
        scores = margins(matrix, outputs, stacked, points[owner : owner + 1])
        slopes(scores, labels, stacked, loss)
        for j, row in enumerate(batch):
            total = 1e-30  # squares that underflow must not hide a long row
            for c in range(outputs):
                total += np.float64(scores[0, j, c]) ** 2
            norm = np.sqrt(total * squares[row if row < len(squares) else row - len(squares)])
            if norm < np.inf:
                for c in range(outputs):
                    coefficient = out.dtype.type(scores[0, j, c] * (clip / max(norm, clip)))
                    add_row(matrix, row, coefficient, out, i, c * width)
                    if has_bias:
                        out[i, outputs * width + c] += coefficient


@kernel
def fixed_point(values: Array, limit: float, scale: float, words: Array) -> bool:
    """Round `scale` times each value, clipped to `limit`. Says whether all were finite."""
    broken = 0
    for t in range(len(values)):
        value = np.float64(values[t])
        finite = abs(value) < np.inf
        broken += not finite
        words[t] = np.rint(min(max(value, -limit), limit) * scale) if finite else 0.0
    return broken == 0
