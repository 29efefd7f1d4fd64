"""Rows as they were read, before the parties have agreed on an encoding."""

import zlib
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self, TypeAlias

import numpy as np
from scipy import sparse

from phalanx.core import limits
from phalanx.core.errors import InputError
from phalanx.data.schema import Schema, Summary, Task, plain_label
from phalanx.data.settings import DataSettings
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

    def take(self, rows: Indices) -> Self: ...

    def summary(self, declared: DataSettings, task: Task) -> Summary: ...

    def encode(self, schema: Schema) -> Matrix:
        """The model's inputs."""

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

    def take(self, rows: Indices) -> Self:
        return replace(self, features=self.features[rows], labels=self.labels[rows])

    def summary(self, declared: DataSettings, task: Task) -> Summary:
        features = self.features
        facts: dict[str, Any] = {"rows": features.shape[0], "shape": features.shape[1:]}
        if self.indexed:
            facts["lowest_index"] = int(features.indices.min(initial=1))
        if task == "classes":
            facts["classes"] = distinct_classes(self.labels, self.origin)
        if declared.scale == "standard":
            flat = features.reshape((features.shape[0], -1)).astype(np.float64)
            facts["mean_square"] = (flat * flat).mean(axis=0).tolist()
            facts["mean"] = None if sparse.issparse(flat) else flat.mean(axis=0).tolist()
        return Summary(**facts)

    def encode(self, schema: Schema) -> Matrix:
        features = self.features
        if self.indexed:
            features = features[:, schema.index_base :]
            features.resize((features.shape[0], schema.shape[0]))
        return scaled(features, schema)

    def fingerprint(self) -> int:
        matrix = self.features
        parts = [matrix.data, matrix.indices] if sparse.issparse(matrix) else [matrix]
        checksum = 0
        for part in [*parts, self.labels]:
            checksum = zlib.crc32(np.ascontiguousarray(part).view(np.uint8).data, checksum)
        return checksum


def distinct_classes(labels: Array, origin: str) -> list[Any]:
    """The label values in use; refuses labels that cannot be classes."""
    if labels.ndim != 1:
        raise InputError(f"{origin}: expected one class for each row, got shape {labels.shape}")
    values = np.unique(labels)
    continuous = values.dtype.kind == "f" and len(values) > 20 and (values % 1).any()
    if continuous or len(values) > limits.CLASSES:
        raise InputError(
            f"{origin}: the label takes {len(values):,} values, which cannot be classes; "
            'to predict a number, set objective.name = "squared-error"'
        )
    return [plain_label(value) for value in values.tolist()]


def scaled(features: Matrix, schema: Schema) -> Matrix:
    """`features` under the agreed scaling. Sparse rows stay sparse unless they are centred."""
    if schema.scale == "none":
        return features
    flat = features.reshape((features.shape[0], -1)).astype(np.float64)
    if schema.scale == "unit-rows":
        norms = np.sqrt((flat * flat).sum(axis=1))
        flat = flat / np.where(norms > 0, norms, 1.0)[:, None]
    else:
        if schema.centre is not None:
            flat = flat - np.array(schema.centre)
        flat = flat / np.array(schema.deviation)
    return sparse.csr_array(flat) if sparse.issparse(flat) else flat.reshape(features.shape)
