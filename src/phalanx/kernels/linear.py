"""Gradients of linear models.

A point holds an `[outputs, width]` weight matrix, then `outputs` biases if the model has them.
`points` has one row for each party, or a single row that all share.
"""

from typing import Any

import numpy as np

from phalanx.kernels.jit import Array, Indices, inline, kernel, prefetch
from phalanx.kernels.matrix import DENSE, Rows, add_row, densify, dot, prefetch_rows

LOGISTIC, SOFTMAX, SQUARED = range(3)
_PREFETCHED = 2048
_BLOCK = 128


@inline
def _suits_products(matrix: Rows, outputs: int, batch_size: int) -> bool:
    """Whether a matrix product for each block of a party's rows beats a loop over the rows."""
    return matrix[0] == DENSE and outputs >= 4 and batch_size >= 8 and matrix[1] <= 8192


@kernel
def margins(matrix: Rows, outputs: int, rows: Indices, points: Array) -> Array:
    """`[k, b, outputs]`: the model's outputs on `[k, b]` rows."""
    width = matrix[1]
    result = np.empty((rows.shape[0], rows.shape[1], outputs), points.dtype)
    has_bias = points.shape[1] > outputs * width
    multiplied = _suits_products(matrix, outputs, rows.shape[1])
    for i in range(rows.shape[0]):
        owner = i if len(points) > 1 else 0
        for j in range(0, rows.shape[1] if multiplied else 0, _BLOCK):
            weights = points[owner][: outputs * width].reshape(outputs, width)
            block = densify(matrix, rows[i, j : j + _BLOCK])
            np.dot(block, weights.T, result[i][j : j + _BLOCK])
        for j in range(rows.shape[1]):
            for c in range(outputs):
                if not multiplied:
                    result[i, j, c] = dot(matrix, rows[i, j], points, owner, c * width)
                if has_bias:
                    result[i, j, c] += points[owner, outputs * width + c]
    return result


@kernel
def slopes(outputs: Array, labels: Array, rows: Indices, loss: int) -> Array:
    """Overwrite `[k, b, outputs]` model outputs with the loss's derivatives in them."""
    count = outputs.shape[2]
    for i in range(rows.shape[0]):
        for j in range(rows.shape[1]):
            label = labels[rows[i, j]]
            if loss == LOGISTIC:
                outputs[i, j, 0] = 1 / (1 + np.exp(-outputs[i, j, 0])) - label
            elif loss == SQUARED:
                outputs[i, j, 0] -= label
            else:
                top, total = outputs[i, j, 0], 0.0
                for c in range(1, count):
                    top = max(top, outputs[i, j, c])
                for c in range(count):
                    outputs[i, j, c] = np.exp(outputs[i, j, c] - top)
                    total += outputs[i, j, c]
                for c in range(count):
                    outputs[i, j, c] = outputs[i, j, c] / total - (c == label)
    return outputs


@kernel
def add_row_means(matrix: Rows, rows: Indices, coefficients: Array, out: Array) -> None:
    """Add to `out[i]` the mean of party i's rows, each times its `[outputs]` coefficients."""
    width, outputs = matrix[1], coefficients.shape[2]
    has_bias = out.shape[1] > outputs * width
    share = out.dtype.type(1 / rows.shape[1])
    multiplied = _suits_products(matrix, outputs, rows.shape[1])
    for i in range(rows.shape[0]):
        for j in range(0, rows.shape[1] if multiplied else 0, _BLOCK):
            block = densify(matrix, rows[i, j : j + _BLOCK])
            sums = np.dot(coefficients[i][j : j + _BLOCK].T, block).reshape(-1)
            for t in range(len(sums)):
                out[i, t] += share * sums[t]
        for j in range(rows.shape[1]):
            for c in range(outputs):
                coefficient = coefficients[i, j, c] * share
                if not multiplied:
                    add_row(matrix, rows[i, j], coefficient, out, i, c * width)
                if has_bias:
                    out[i, outputs * width + c] += coefficient


@inline
def _penalty_slope(x: float, l2: float, nonconvex: float) -> float:
    return l2 * x + 2 * nonconvex * x / (1 + x * x) ** 2 if nonconvex else l2 * x


@kernel
def penalty_gradients(
    points: Array, previous: Array | None, weights: int, l2: float, nonconvex: float, out: Array
) -> None:
    """Fill `out` with the penalty's gradient at `points`, less that at `previous` if given.

    Only the first `weights` coordinates are penalised.
    """
    out[:] = 0
    if l2 == 0 and nonconvex == 0:
        return
    for i in range(len(out)):
        point, row = points[i if len(points) > 1 else 0], out[i]
        for t in range(weights):
            row[t] = _penalty_slope(point[t], l2, nonconvex)
        if previous is not None:
            point = previous[i if len(previous) > 1 else 0]
            for t in range(weights):
                row[t] -= _penalty_slope(point[t], l2, nonconvex)


@kernel
def gradients(
    problem: tuple[Any, ...],
    rows: Indices,
    factors: Array | None,
    points: Array,
    previous: Array | None,
    out: Array,
) -> None:
    """Fill `[k, d]` `out` with batch gradients at `points`, less those at `previous` if given.

    Points may be `[d]`. `factors` weighs each row's loss; the penalty is added exactly, outside
    that weighting.
    """
    matrix, labels, outputs, loss, l2, nonconvex = problem
    width = matrix[1]
    if rows.size <= _PREFETCHED:
        for row in rows.reshape(-1):
            prefetch(labels, row)
        prefetch_rows(matrix, rows.reshape(-1))
    now = np.atleast_2d(points)
    scores = margins(matrix, outputs, rows, now)
    flat = slopes(scores, labels, rows, loss).reshape(-1)
    if previous is None:
        penalty_gradients(now, None, outputs * width, l2, nonconvex, out)
    else:
        then = np.atleast_2d(previous)
        penalty_gradients(now, then, outputs * width, l2, nonconvex, out)
        before = margins(matrix, outputs, rows, then)
        for t, slope in enumerate(slopes(before, labels, rows, loss).reshape(-1)):
            flat[t] -= slope
    if factors is not None:
        for t, factor in enumerate(factors.reshape(-1)):
            for c in range(outputs):
                flat[t * outputs + c] *= factor
    add_row_means(matrix, rows, scores, out)


@kernel
def descend(problem: tuple[Any, ...], rows: Indices, lr: float, points: Array) -> None:
    """One step without the penalty on `[k, d]` points, in place. It touches only stored entries."""
    matrix, labels, outputs, loss, _, _ = problem
    scores = slopes(margins(matrix, outputs, rows, points), labels, rows, loss)
    flat = scores.reshape(-1)
    for t in range(len(flat)):
        flat[t] *= -lr
    add_row_means(matrix, rows, scores, points)
