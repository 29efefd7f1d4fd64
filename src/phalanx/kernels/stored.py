"""Linear-model gradients against a table of the slopes last seen for each row."""

from typing import Any

import numpy as np

from phalanx.kernels.jit import Array, Indices, kernel, prefetch
from phalanx.kernels.linear import add_row_means, margins, penalty_gradients, slopes
from phalanx.kernels.matrix import prefetch_rows


@kernel
def swap_slopes(
    problem: tuple[Any, ...],
    rows: Indices,
    points: Array,
    table: Array,
    offsets: Indices,
    counts: Indices,
    means: Array,
    out: Array,
) -> None:
    """Fill `[k, d]` `out` with batch gradients, less their stored ones, plus `means`.

    Party i's row r is at `table[r + offsets[i]]`, and `means[i]` is the mean gradient of its
    `counts[i]` entries. Both are then brought up to date. `problem` is that of `linear.gradients`.
    """
    matrix, labels, outputs, loss, l2, nonconvex = problem
    count, size = rows.shape
    for i in range(count):
        for row in rows[i]:
            prefetch(labels, row)
            prefetch(table, (row + offsets[i]) * outputs)
    prefetch_rows(matrix, rows.reshape(-1))
    now = np.atleast_2d(points)
    fresh = slopes(margins(matrix, outputs, rows, now), labels, rows, loss)
    change = np.empty_like(fresh)
    for i in range(count):
        for j in range(size):
            for c in range(outputs):
                change[i, j, c] = fresh[i, j, c] - table[rows[i, j] + offsets[i], c]
    penalty_gradients(now, None, outputs * matrix[1], l2, nonconvex, out)
    add_row_means(matrix, rows, change, out)
    for i in range(count):
        for t in range(out.shape[1]):
            out[i, t] += means[i, t]
        # A row drawn twice finds its fresh entry the second time, and so counts once here.
        share = size / counts[i]
        for j in range(size):
            position = rows[i, j] + offsets[i]
            for c in range(outputs):
                change[i, j, c] = (fresh[i, j, c] - table[position, c]) * share
                table[position, c] = fresh[i, j, c]
    add_row_means(matrix, rows, change, means)
