"""Turning a sheet's columns into the model's inputs."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from phalanx.core.errors import InputError
from phalanx.data.columns import Column
from phalanx.data.names import positions
from phalanx.data.schema import Schema
from phalanx.data.source import Matrix
from phalanx.data.tables.cells import Sheet
from phalanx.data.tables.kinds import numbers_of
from phalanx.kernels.jit import Array, Indices

_Encoder = Callable[[Indices], tuple[Array, Array | int]]
"""Gives each row's value in one column, and which of the column's features it goes to."""

_BLOCK_ROWS = 8192


def encode(sheet: Sheet, rows: Indices, schema: Schema) -> Matrix:
    """`[rows, features]`: sparse if most features are categories, otherwise dense."""
    if not schema.columns:
        raise InputError(
            f"{sheet.origin} is a table, but the model takes unnamed numbers; to declare a "
            "table's encoding, use data.numeric and data.categorical"
        )
    encoders = [_encoder(sheet, column) for column in schema.columns]
    firsts = np.cumsum([0] + [len(column.categories) or 1 for column in schema.columns])
    count, width = len(encoders), schema.shape[0]
    is_sparse = width > 2 * count
    index_type = np.int32 if len(rows) * count < 2**31 else np.int64
    result = np.zeros((len(rows), count if is_sparse else width))
    indices = np.empty((len(rows) if is_sparse else 0, count), index_type)
    # Blocks that fit the cache turn columns into rows cheaply, and need no second copy.
    for start in range(0, len(rows), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        values = np.empty((count, len(rows[block])))
        features = np.empty(values.shape, index_type)
        for index, encoder in enumerate(encoders):
            values[index], offsets = encoder(rows[block])
            features[index] = firsts[index] + offsets
        if schema.scale == "unit-rows":
            norms = np.linalg.norm(values, axis=0)
            values /= np.where(norms > 0, norms, 1.0)
        if is_sparse:
            result[block], indices[block] = values.T, features.T
        elif width == count:
            result[block] = values.T
        else:
            np.put_along_axis(result[block], features.T, values.T, axis=1)
    if not is_sparse:
        return result
    starts = np.arange(len(rows) + 1, dtype=index_type) * count
    return sparse.csr_array((result.ravel(), indices.ravel(), starts), (len(rows), width))


def _encoder(sheet: Sheet, column: Column) -> _Encoder:
    position = sheet.position(column.name, "which the model takes (data.ignore leaves one out)")
    if column.categories:
        codes, names = sheet.columns[position].categories
        known = np.append(positions(names, column.categories), -1)
        every = np.broadcast_to(-1, sheet.length) if codes is None else codes

        def one_hot(rows: Indices) -> tuple[Array, Array]:
            found = known[every[rows]]
            return found >= 0, np.maximum(found, 0)

        return one_hot
    numbers = numbers_of(sheet, position)

    def standardised(rows: Indices) -> tuple[Array, int]:
        values = numbers[rows].astype(np.float64, copy=False)
        values[np.isnan(values)] = column.fill
        values = (values - column.centre) / column.deviation
        return values if column.bound is None else values.clip(-column.bound, column.bound), 0

    return standardised
