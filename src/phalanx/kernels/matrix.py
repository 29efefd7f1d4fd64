"""The rows of a data matrix as kernels read them, dense or sparse.

Random rows are bound by memory, so sparse ones are kept small: narrow indices, and one value per
row where a row's entries are all equal, as in one-hot and bag-of-words data.

A row number past the last row wraps around, so that one matrix can serve two sets of labels.
"""

from typing import Any

import numpy as np

from phalanx.kernels.jit import Array, Indices, kernel, leaf, prefetch

DENSE, SPARSE, PATTERN = range(3)

Rows = tuple[int, int, Array, Array, Array]
"""Layout, width, the rows' offsets, column indices, and values."""

# Unsigned positions spare every access Numba's check for a negative index.
_ONE = np.uint64(1)


def as_rows(matrix: Any) -> Rows:
    """A NumPy array or SciPy CSR array, sharing its values."""
    count = matrix.shape[0]
    if isinstance(matrix, np.ndarray):
        width = matrix.size // count
        return (
            DENSE,
            width,
            np.arange(count + 1) * width,
            np.empty(0, np.uint16),
            matrix.reshape(-1),
        )
    width, offsets, values = matrix.shape[1], matrix.indptr.astype(np.int64), matrix.data
    indices = matrix.indices.astype(np.uint16 if width <= 2**16 else np.uint32)
    firsts = np.append(values, values.dtype.type(0))[offsets[:-1]]
    if np.array_equal(np.repeat(firsts, np.diff(offsets)), values):
        return PATTERN, width, offsets, indices, firsts
    return SPARSE, width, offsets, indices, values


@leaf
def _extent(offsets: Array, row: int) -> tuple[Any, Any, Any]:
    stored = len(offsets) - 1
    position = np.uint64(row if row < stored else row - stored)
    return position, np.uint64(offsets[position]), np.uint64(offsets[position + _ONE])


@leaf
def dot(matrix: Rows, row: int, vectors: Array, which: int, first: int) -> Any:
    """The row's product with `vectors[which, first : first + width]`."""
    layout, _, offsets, indices, values = matrix
    position, t, stop = _extent(offsets, row)
    i, base = np.uint64(which), np.uint64(first)
    total = other = values.dtype.type(0)
    if layout == DENSE:
        for column in range(stop - t):
            total += values[t + column] * vectors[i, base + column]
        return total
    # Two entries a turn keep the compiler from using vector gathers, which lose on short rows.
    if layout == PATTERN:
        while t + _ONE < stop:
            total += vectors[i, base + indices[t]]
            other += vectors[i, base + indices[t + _ONE]]
            t += _ONE + _ONE
        if t < stop:
            total += vectors[i, base + indices[t]]
        return (total + other) * values[position]
    while t + _ONE < stop:
        total += values[t] * vectors[i, base + indices[t]]
        other += values[t + _ONE] * vectors[i, base + indices[t + _ONE]]
        t += _ONE + _ONE
    if t < stop:
        total += values[t] * vectors[i, base + indices[t]]
    return total + other


@leaf
def add_row(matrix: Rows, row: int, factor: Any, vectors: Array, which: int, first: int) -> None:
    """Add `factor` times the row to `vectors[which, first : first + width]`."""
    layout, _, offsets, indices, values = matrix
    position, start, stop = _extent(offsets, row)
    i, base = np.uint64(which), np.uint64(first)
    if layout == DENSE:
        for column in range(stop - start):
            vectors[i, base + column] += factor * values[start + column]
    elif layout == PATTERN:
        term = factor * values[position]
        for t in range(start, stop):
            vectors[i, base + indices[t]] += term
    else:
        for t in range(start, stop):
            vectors[i, base + indices[t]] += factor * values[t]


@leaf
def prefetch_rows(matrix: Rows, rows: Indices) -> None:
    """Start loading scattered rows, so that their cache misses overlap."""
    layout, _, offsets, indices, values = matrix
    for row in rows:
        position, start, stop = _extent(offsets, row)
        prefetch(values, position if layout == PATTERN else start)
        if layout == SPARSE:
            prefetch(values, stop)
        if layout != DENSE:
            prefetch(indices, start)
            prefetch(indices, stop)


@kernel
def densify(matrix: Rows, rows: Indices) -> Array:
    """`[b, width]`: the given rows, written out."""
    values = matrix[4]
    result = np.zeros((len(rows), matrix[1]), values.dtype)
    for j, row in enumerate(rows):
        add_row(matrix, row, values.dtype.type(1), result, j, 0)
    return result
