"""Rows handed over in Python: tensors, arrays, sparse matrices, data frames and `Dataset`s."""

from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from phalanx.core.errors import InputError
from phalanx.data.source import Numbers, Source
from phalanx.kernels.jit import Array


def from_python(rows: Any, origin: str) -> Source:
    """A `(features, labels)` pair, or a `Dataset` of such pairs, which is read once."""
    if isinstance(rows, TensorDataset):
        rows = rows.tensors
    elif isinstance(rows, Dataset):
        rows = _stack_items(rows, origin)
    if not isinstance(rows, tuple | list) or len(rows) != 2:
        raise InputError(f"{origin} must be a (features, labels) pair or a Dataset of such pairs")
    return from_pair(rows[0], rows[1], origin)


def from_pair(features: Any, labels: Any, origin: str) -> Source:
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
    labels = np.atleast_1d(_array(labels, origin))
    if labels.dtype == object:
        labels = np.array(labels.tolist())
    return Numbers(features, labels[:, 0] if labels.shape[1:] == (1,) else labels, origin)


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
