"""Single passes over `[n, d]` vectors."""

import numpy as np
import torch
from torch import Tensor

from phalanx.kernels.bridge import empty, to_array, to_tensor
from phalanx.kernels.jit import Array, Indices, kernel, threaded
from phalanx.kernels.threads import over_columns

_TILE = 1024
_SMALL = 30_000
"""Values below which a call into PyTorch costs more than its arithmetic."""
_NO_ROWS = np.empty(0, np.int64)


def oversized_rows(vectors: Tensor, limit: float) -> Indices:
    """The rows whose squared norm is NaN or above `limit`."""
    if not vectors.is_cpu:
        return np.flatnonzero(~(vectors.square().sum(dim=1) <= limit).cpu().numpy())
    array = to_array(vectors)
    if _first_oversized(array, limit, 0) < 0:
        return _NO_ROWS
    found = [-1]
    while (row := _first_oversized(array, limit, found[-1] + 1)) >= 0:
        found.append(row)
    return np.array(found[1:])


@kernel
def _first_oversized(vectors: Array, limit: float, start: int) -> int:
    for i in range(start, len(vectors)):
        total = vectors.dtype.type(0)
        for t in range(vectors.shape[1]):
            total += vectors[i, t] * vectors[i, t]
        if not total <= limit:
            return i
    return -1


def mean_plus_deviations(vectors: Tensor, factor: float, z: float) -> Tensor:
    """`[d]`: `factor` times each column's mean, plus `z` sample standard deviations."""
    if not vectors.is_cpu:
        deviation, mean = torch.std_mean(vectors, dim=0, correction=int(len(vectors) > 1))
        return factor * mean + z * deviation
    array = to_array(vectors)
    out = np.empty(array.shape[1], array.dtype)
    if array.size <= _SMALL:
        _mean_plus_deviations(array, factor, z, out, 0, len(out))
    else:
        over_columns(_mean_plus_deviations, *array.shape, array, factor, z, out)
    return to_tensor(out)


@threaded
def _mean_plus_deviations(
    vectors: Array, factor: float, z: float, result: Array, first: int, last: int
) -> None:
    count, number = len(vectors), vectors.dtype.type
    squares = np.empty(min(_TILE, last - first), vectors.dtype)
    share, sample_share = number(1 / count), number(1 / max(count - 1, 1))
    for start in range(first, last, _TILE):
        stop = min(start + _TILE, last)
        mean = result[start:stop]
        mean[:], squares[:] = 0, 0
        for i in range(count):
            row = vectors[i, start:stop]
            for t in range(len(row)):
                mean[t] += row[t]
        for t in range(len(mean)):
            mean[t] *= share
        for i in range(count if z else 0):
            row = vectors[i, start:stop]
            for t in range(len(row)):
                squares[t] += (row[t] - mean[t]) * (row[t] - mean[t])
        for t in range(len(mean)):
            mean[t] *= number(factor)
        for t in range(len(mean) if z else 0):
            mean[t] += number(z) * np.sqrt(squares[t] * sample_share)


def append_rows(vectors: Tensor, extra: Tensor, count: int) -> Tensor:
    """`[n + count, d]`: `vectors`, then `extra`, which is `[count, d]` or one `[d]` repeated."""
    if not vectors.is_cpu:
        return torch.cat([vectors, extra.expand(count, -1)])
    head = to_array(vectors)
    result = np.empty((len(head) + count, head.shape[1]), head.dtype)
    _append_rows(head, to_array(extra), result)
    return to_tensor(result)


@kernel
def _append_rows(head: Array, extra: Array, out: Array) -> None:
    tail = np.atleast_2d(extra)
    for i in range(len(out)):
        source = head[i] if i < len(head) else tail[(i - len(head)) % len(tail)]
        for t in range(out.shape[1]):
            out[i, t] = source[t]


def mix(first: Tensor, a: float, second: Tensor, b: float) -> Tensor:
    """`a * first + b * second`, shaped like `first`; a `[d]` `second` serves every row."""
    if first.is_cpu:
        array = to_array(first)
        if array.size <= _SMALL:
            out = np.empty(array.shape, array.dtype)
            _mix(array, a, to_array(second), b, out)
            return to_tensor(out)
    result = empty(first, *first.shape)
    if a + b == 1:
        return torch.lerp(first, second, b, out=result)
    return torch.add(first if a == 1 else first * a, second, alpha=b, out=result)


@kernel
def _mix(first: Array, a: float, second: Array, b: float, out: Array) -> None:
    left, right, result = np.atleast_2d(first), np.atleast_2d(second), np.atleast_2d(out)
    for i in range(len(left)):
        other = i if len(right) > 1 else 0
        for t in range(left.shape[1]):
            result[i, t] = a * left[i, t] + b * right[other, t]
