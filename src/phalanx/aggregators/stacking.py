"""A caller's tensors, arrays and state dicts as one `[n, d]` stack, and a result in their form."""

import math
import warnings
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phalanx.aggregators.cloud import Cloud, CpuCloud, cloud_of
from phalanx.core.errors import InputError, suggestion
from phalanx.kernels.bridge import empty, to_array
from phalanx.kernels.jit import Array, Indices
from phalanx.kernels.mixing import plain

_STATISTICS = ("running_mean", "running_var")
_MATRICES = (np.ndarray, Tensor)
_WORKING = (np.dtype(np.float32), np.dtype(np.float64))


Stack = tuple[Cloud, Callable[[Tensor, Indices | None, bool], Any]]
"""A cloud, and what gives the result the caller's form. That takes the aggregate, the rows that
passed the screen if not all did, and whether buffers are averaged."""


def stack(inputs: Any, buffers: Collection[str] = ()) -> Stack:
    """The inputs as a cloud. They are never written to, and are copied once at most."""
    if isinstance(inputs, _MATRICES):
        if len(shape := inputs.shape) < 2 or 0 in shape:
            raise InputError(f"vectors must have shape [n, d], not {list(shape)}")
        if not buffers:
            return _from_matrix(inputs)
    elif not isinstance(inputs, Iterable) or isinstance(inputs, str | Mapping):
        raise InputError(
            "vectors must be an [n, d] tensor or array, or a list with an entry for each party, "
            f"not {type(inputs).__name__}"
        )
    if hasattr(inputs, "to_numpy"):  # a data frame would iterate over its column names
        return stack(inputs.to_numpy(), buffers)
    rows = list(inputs)
    if not rows:
        raise InputError("there are no vectors to aggregate")
    return _from_rows(rows, buffers)


def _from_matrix(matrix: Tensor | Array) -> Stack:
    if isinstance(matrix, np.ndarray):
        array = matrix
    elif matrix.dtype not in (torch.float32, torch.float64) or matrix.layout is not torch.strided:
        return _from_rows(list(matrix), ())
    elif matrix.is_cpu:
        array = (matrix.detach() if matrix.requires_grad else matrix).numpy()
    else:
        cloud = Cloud(matrix.detach().flatten(1))
        return cloud, lambda result, kept, averaged: result.reshape(matrix.shape[1:])
    if type(array) is not np.ndarray or array.dtype not in _WORKING or not array.flags.carray:
        return _from_rows(list(matrix), ())

    def restore(result: Tensor, kept: Indices | None, averaged: bool) -> Any:
        flat = to_array(result) if array is matrix else result
        result.__dict__.clear()  # A tensor that remembers its array cannot be loaded safely.
        return flat if array.ndim == 2 else flat.reshape(array.shape[1:])

    rows = plain(array if array.ndim == 2 else array.reshape(len(array), -1))
    return CpuCloud(rows, False, True), restore


def _from_rows(rows: list[Any], buffers: Collection[str]) -> Stack:
    entries = [_entries(row, index) for index, row in enumerate(rows)]
    first = entries[0]
    for index, other in enumerate(entries):
        for name in sorted(first.keys() ^ other.keys(), key=str):
            has, lacks = (0, index) if name in first else (index, 0)
            what = "a single vector" if name is None else f"the entry {name!r}"
            raise InputError(f"input {has} has {what}, but input {lacks} does not")
    for name in buffers:
        if name not in first:
            advice = suggestion(name, map(str, first))
            raise InputError(f"buffers names {name!r}, which the inputs lack: {advice}")
    columns = {name: _column(name, [row[name] for row in entries]) for name in first}
    weights = {
        name: column
        for name, column in columns.items()
        if name is None
        or (
            column[0].is_floating_point()
            and name not in buffers
            and not str(name).endswith(_STATISTICS)
        )
    }
    sizes = [math.prod(column[0].shape) for column in weights.values()]
    if not sum(sizes):
        raise InputError("the inputs hold no floating-point weights to aggregate")
    vectors = _joined(list(weights.values()), sizes)

    def restore(result: Tensor, kept: Indices | None, averaged: bool) -> Any:
        parts, combined = dict(zip(weights, result.split(sizes), strict=True)), {}
        for name, column in columns.items():
            like = column[0]
            if name in parts:
                part = parts[name].reshape(like.shape)
            else:
                part = _buffer(
                    name, column if kept is None else [column[i] for i in kept], averaged
                )
            # A single vector of whole numbers has a fractional aggregate.
            part = part.to(like.device, like.dtype if like.is_floating_point() else part.dtype)
            combined[name] = _in_form_of(first[name], part)
        if None in combined:
            return combined[None]
        if isinstance(rows[0], Mapping):
            return OrderedDict(combined) if isinstance(rows[0], OrderedDict) else combined
        return list(combined.values())

    return cloud_of(vectors, owned=True), restore


def _entries(row: Any, index: int) -> Mapping[Any, Any]:
    """One input's arrays: by name, by position for a list of layers, or under `None` if single."""
    if isinstance(row, torch.nn.Module):
        raise InputError(f"input {index} is a module; pass its state_dict()")
    if isinstance(row, Mapping):
        return row
    if isinstance(row, Sequence) and any(getattr(item, "ndim", 0) for item in row[:1]):
        return dict(enumerate(row))
    return {None: row}


def _column(name: Any, values: list[Any]) -> list[Tensor]:
    """Every input's value of one entry, as tensors of one shape."""
    entry = "" if name is None else f"entry {name!r} of "
    column: list[Tensor] = []
    for index, value in enumerate(values):
        tensor = _as_tensor(value)
        if tensor is None or tensor.is_complex():
            raise InputError(f"{entry}input {index} is not a dense array of real numbers")
        column.append(tensor)
        if tensor.shape != column[0].shape:
            raise InputError(
                f"inputs differ in length: {entry}input {index} has shape {list(tensor.shape)}, "
                f"but that of input 0 is {list(column[0].shape)}"
            )
        # Otherwise the first party would choose the precision of everyone's result.
        if tensor.dtype != column[0].dtype:
            raise InputError(
                f"inputs differ in type: {entry}input {index} is {tensor.dtype}, but that of "
                f"input 0 is {column[0].dtype}"
            )
    return column


def _as_tensor(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        return value.detach() if value.layout is torch.strided else None
    if np.ma.is_masked(value):
        return None
    try:
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            return None
        # Plain lists mix whole numbers and fractions freely.
        kind = np.float64 if isinstance(value, Sequence) else array.dtype.newbyteorder("=")
        array = array.astype(kind, order="C", copy=False)
        if array.flags.writeable:
            return torch.from_numpy(array)
        with warnings.catch_warnings(action="ignore"):  # It is read-only, and only read.
            return torch.from_numpy(array)
    except (TypeError, ValueError):
        return None


def _joined(columns: list[list[Tensor]], sizes: list[int]) -> Tensor:
    """`[n, d]` in float32, or in float64 if any entry needs it."""
    narrow = all(c[0].is_floating_point() and c[0].itemsize <= 4 for c in columns)
    like = columns[0][0].new_empty(0, dtype=torch.float32 if narrow else torch.float64)
    vectors = empty(like, len(columns[0]), sum(sizes))
    for column, part in zip(columns, vectors.split(sizes, dim=1), strict=True):
        for source, row in zip(column, part.unflatten(1, column[0].shape or (1,)), strict=True):
            row.copy_(source)
    return vectors


def _buffer(name: Any, column: list[Tensor], averaged: bool) -> Tensor:
    """The median, which is the lower middle value for whole numbers; or the mean of floats."""
    values = torch.stack([value.to(column[0].device) for value in column])
    if not values.is_floating_point():
        return values.long().sort(dim=0).values[(len(values) - 1) // 2].to(values.dtype)
    if not averaged:  # NaN sorts last, like any other outlier.
        values = values.sort(dim=0).values[(len(values) - 1) // 2 : len(values) // 2 + 1]
    result = values.double().mean(dim=0)
    if result.isnan().any():
        raise InputError(f"entry {name!r} is NaN in more inputs than are tolerated")
    return result


def _in_form_of(original: Any, result: Tensor) -> Any:
    if isinstance(original, Tensor):
        return result
    return result.tolist() if isinstance(original, Sequence | int | float) else result.numpy()
