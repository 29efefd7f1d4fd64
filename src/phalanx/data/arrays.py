"""Rows handed over in Python: tensors, arrays, sparse matrices, data frames and `Dataset`s."""

import sys
import zlib
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from phalanx.core.errors import InputError
from phalanx.core.random import seeded
from phalanx.data.settings import DataSettings
from phalanx.data.source import Matrix, Numbers, Source
from phalanx.data.tables.table import Table
from phalanx.kernels.jit import Array


def from_python(rows: Any, origin: str, declared: DataSettings | None = None) -> Source:
    """A `(features, labels)` pair, a data frame with a label column, or a `Dataset` of pairs."""
    if is_frame(rows):
        return _from_frame(rows, None, origin, declared or DataSettings())
    if isinstance(rows, TensorDataset):
        rows = rows.tensors
    elif isinstance(rows, Dataset):
        with seeded(zlib.crc32(origin.encode())):  # it may augment its items at random
            rows = _stack_items(rows, origin)
    if not isinstance(rows, tuple | list) or len(rows) != 2:
        raise InputError(f"{origin} must be a (features, labels) pair or a Dataset of such pairs")
    if is_frame(rows[0]):
        return _from_frame(rows[0], _labels(rows[1], origin), origin, declared or DataSettings())
    return from_pair(rows[0], rows[1], origin)


def is_frame(rows: Any) -> bool:
    """Whether `rows` is a pandas data frame, without importing pandas to find out."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(rows, pandas.DataFrame)


def _from_frame(frame: Any, labels: Array | None, origin: str, declared: DataSettings) -> Table:
    from phalanx.data.tables.frames import read_frame

    if declared.party is not None:
        raise InputError("data.party is for files; pass one data frame for each party")
    if labels is not None and declared.label is not None:
        raise InputError(f"{origin} comes with its labels, so data.label cannot name a column")
    table = Table.of(read_frame(frame, declared, origin), declared, labels)
    if any(table.sheet.columns[position].texts for position in table.kinds) or table.chosen:
        return table
    return replace(table, verbatim=True, kinds=dict.fromkeys(table.kinds, "numeric"))


def from_pair(features: Any, labels: Any, origin: str) -> Source:
    return Numbers(as_matrix(features, origin), _labels(labels, origin), origin)


def as_matrix(features: Any, origin: str) -> Matrix:
    if isinstance(features, torch.Tensor) and features.layout != torch.strided:
        coo = features.detach().cpu().to_sparse_coo().coalesce()
        features = sparse.coo_array((coo.values().numpy(), tuple(coo.indices().numpy())), coo.shape)
    if sparse.issparse(features):
        features = sparse.csr_array(features)
        if not features.has_canonical_format:
            features = features.copy()
            features.sum_duplicates()
    else:
        features = _array(features, origin)
        if features.dtype.kind not in "biuf":
            try:
                features = features.astype(np.float64)
            except (ValueError, TypeError) as error:
                raise InputError(f"{origin}: features must be numbers ({error})") from None
        if features.ndim < 2:
            raise InputError(f"{origin}: features need a row per example, got {features.shape}")
    return features


def _labels(given: Any, origin: str) -> Array:
    labels = np.atleast_1d(_array(given, origin))
    if labels.dtype.kind in "Of":
        present = np.vectorize(_is_label, "?") if labels.dtype == object else np.isfinite
        absent = ~present(labels)
        if absent.any():
            row = np.argwhere(absent)[0, 0] + 1
            raise InputError(f"{origin}: row {row} has a missing, NaN or infinite label")
        labels = np.array(labels.tolist()) if labels.dtype == object else labels
    elif labels.dtype.kind == "S":
        labels = np.char.decode(labels, errors="replace")
    return labels[:, 0] if labels.shape[1:] == (1,) else labels


def _is_label(value: Any) -> bool:
    return isinstance(value, str | int | float | np.generic) and value == value


def _stack_items(dataset: Any, origin: str) -> list[Array]:
    streamed = isinstance(dataset, IterableDataset)
    items = list(dataset) if streamed else [dataset[i] for i in range(len(dataset))]
    if not items:
        raise InputError(f"{origin} holds no rows")
    if not isinstance(items[0], tuple | list):
        raise InputError(f"{origin}: each item must be a (features, label) pair")
    columns = zip(*items, strict=True)
    return [_array([_array(item, origin) for item in column], origin) for column in columns]


def _array(values: Any, origin: str) -> Array:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    try:
        return np.asarray(values)
    except ValueError:
        raise InputError(f"{origin}: the rows differ in length") from None
