"""Rows as they were read, before the parties have agreed on an encoding."""

import math
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self, TypeAlias

import numpy as np
from scipy import sparse

from phalanx.core import limits
from phalanx.core.errors import InputError
from phalanx.data.columns import BOUND
from phalanx.data.schema import Schema
from phalanx.data.settings import DataSettings, Task
from phalanx.data.summary import CROWD, Summary, check_magnitude, moments, told_classes
from phalanx.kernels.jit import Array, Indices

Matrix: TypeAlias = Any
"""A NumPy array with one row per example, or a SciPy CSR array."""


class Source(Protocol):
    """The rows of one file or one party."""

    @property
    def origin(self) -> str:
        """Where the rows came from, for messages."""

    @property
    def labels(self) -> Array: ...

    @property
    def groups(self) -> Array | None:
        """For each row, a name that it shares with those on its side of a test split."""

    def place(self, row: int) -> str:
        """Where a row is, for messages."""

    def take(self, rows: Indices) -> Self: ...

    def summary(self, declared: DataSettings, task: Task, crowd: int = CROWD) -> Summary:
        """All that may leave the party: `crowd` rows stand behind each statistic and category."""

    def encode(self, schema: Schema) -> Matrix:
        """The model's inputs. Refuses rows that do not fit the schema."""

    def fingerprint(self) -> int:
        """A checksum of the rows, by which a resumed run recognises its data."""


@dataclass(frozen=True)
class Numbers:
    """Rows that are already numeric, sparse or dense."""

    features: Matrix
    labels: Array
    origin: str
    indexed: bool = False
    """Whether columns are LIBSVM indices, whose base and count are still to be agreed."""

    def __post_init__(self) -> None:
        rows = self.features.shape[0]
        if rows == 0:
            raise InputError(f"{self.origin} holds no rows")
        if rows != len(self.labels):
            raise InputError(f"{self.origin} has {rows} rows but {len(self.labels)} labels")
        stored = self.features.data if sparse.issparse(self.features) else self.features
        for values, what in ((stored, "feature"), (self.labels, "label")):
            if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
                row = int(np.argwhere(~finite)[0, 0])
                if values is stored and sparse.issparse(self.features):
                    row = int(np.searchsorted(self.features.indptr, row, side="right")) - 1
                raise InputError(f"{self.origin}: row {row + 1} has a NaN or infinite {what}")

    @property
    def groups(self) -> None:
        return None

    def place(self, row: int) -> str:
        return self.origin

    def take(self, rows: Indices) -> Self:
        return replace(self, features=self.features[rows], labels=self.labels[rows])

    def summary(self, declared: DataSettings, task: Task, crowd: int = CROWD) -> Summary:
        features = self.features
        rows, *shape = features.shape
        if math.prod(shape) > limits.FEATURES + self.indexed:
            raise InputError(f"{self.origin} has more than {limits.FEATURES:,} features")
        facts: dict[str, Any] = {"rows": rows, "shape": shape, "sparse": sparse.issparse(features)}
        if self.indexed:
            facts["lowest_index"] = int(features.indices.min(initial=1))
        if task == "classes":
            facts["classes"] = told_classes(self.labels, self.origin, declared)
        if declared.scale == "standard" and rows >= crowd:
            measure = _sparse_moments if facts["sparse"] else moments
            mean, deviation = measure(features.reshape((rows, -1)), self.origin)
            facts |= {"mean": mean.tolist(), "deviation": deviation.tolist()}
        return Summary(**facts)

    def encode(self, schema: Schema) -> Matrix:
        if schema.columns:
            raise InputError(f"{self.origin} is not a table, but the model takes named columns")
        features, width = self.features, math.prod(schema.shape)
        if self.indexed:
            self._check_indices(schema.index_base, width)
            features = features[:, schema.index_base :]
            features.resize((features.shape[0], width))
        elif features.shape[1:] != schema.shape:
            # A declared width says nothing of how an image's values are arranged.
            if len(schema.shape) > 1 or math.prod(features.shape[1:]) != width:
                raise InputError(
                    f"{self.origin}: the rows differ in shape: they are {features.shape[1:]}, "
                    f"and the model takes {schema.shape}"
                )
            features = features.reshape(-1, width)
        return scaled(features, schema)

    def _check_indices(self, base: int, width: int) -> None:
        used = self.features.indices
        for index in (int(used.min()), int(used.max())) if len(used) else ():
            if not base <= index < base + width:
                raise InputError(
                    f"{self.origin} uses the index {index}, but the model's {width} features run "
                    f"from {base} to {base + width - 1}; data.features and data.index_base set them"
                )

    def fingerprint(self) -> int:
        matrix = self.features
        parts = [matrix.data, matrix.indices] if sparse.issparse(matrix) else [matrix]
        return checksum([*parts, self.labels])


def checksum(arrays: Iterable[Array]) -> int:
    total = 0
    for array in arrays:
        total = zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data, total)
    return total


def scaled(features: Matrix, schema: Schema) -> Matrix:
    """`features` under the agreed scaling. Sparse rows stay sparse unless they are centred."""
    if schema.scale == "none":
        return features
    flat = features.reshape((features.shape[0], -1)).astype(np.float64)
    if schema.scale == "unit-rows" and sparse.issparse(flat):
        # Broadcasting would convert the matrix to another sparse format and back.
        flat = sparse.csr_array(flat)
        norms = np.sqrt(flat.power(2).sum(axis=1))
        flat.data /= np.repeat(np.where(norms > 0, norms, 1.0), np.diff(flat.indptr))
    elif schema.scale == "unit-rows":
        norms = np.sqrt((flat * flat).sum(axis=1))
        flat = flat / np.where(norms > 0, norms, 1.0)[:, None]
    else:
        if schema.centre is not None:
            flat = flat - np.array(schema.centre)
        flat = flat / np.array(schema.deviation)
        values = flat.data if sparse.issparse(flat) else flat
        values.clip(-BOUND, BOUND, out=values)
    return sparse.csr_array(flat) if sparse.issparse(flat) else flat.reshape(features.shape)


def _sparse_moments(features: Matrix, origin: str) -> tuple[Array, Array]:
    rows, width = features.shape
    features = sparse.csr_array(features)
    values, columns = features.data.astype(np.float64), features.indices
    check_magnitude(values, origin)
    mean = np.bincount(columns, values, width) / rows
    zeros = rows - np.bincount(columns, minlength=width)
    squares = np.bincount(columns, (values - mean[columns]) ** 2, width) + zeros * mean**2
    return mean, np.sqrt(squares / rows)
