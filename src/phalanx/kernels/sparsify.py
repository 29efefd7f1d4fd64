"""Moving values between full vectors and subsets of their coordinates."""

import numpy as np
import torch
from torch import Tensor

from phalanx.kernels.bridge import to_array, to_tensor
from phalanx.kernels.jit import Array, Indices, threaded
from phalanx.kernels.packing import beside, byte_count, on_host, pack, unpack
from phalanx.kernels.sampling import subsets
from phalanx.kernels.threads import over_rows


def gather_random(vectors: Tensor, streams: Indices, kept: int) -> Tensor:
    """`[k, kept]`: each row's values at the subset that its stream selects."""
    if not vectors.is_cpu:
        positions = torch.from_numpy(subsets(streams, vectors.shape[1], kept))
        return vectors.gather(1, positions.to(vectors.device))
    array = to_array(vectors)
    values = np.empty((len(array), kept), array.dtype)
    over_rows(_gather_random, array.shape[1], (array, streams, values))
    return to_tensor(values)


@threaded
def _gather_random(vectors: Array, streams: Indices, values: Array) -> None:
    positions = subsets(streams, vectors.shape[1], values.shape[1])
    for i in range(len(values)):
        for j in range(values.shape[1]):
            values[i, j] = vectors[i, positions[i, j]]


def scatter_random(values: Tensor, streams: Indices, size: int) -> Tensor:
    """`[k, size]`: the values put back at their subsets, times `size / kept`."""
    if not values.is_cpu:
        positions = torch.from_numpy(subsets(streams, size, values.shape[1])).to(values.device)
        scaled = values * (size / values.shape[1])
        return values.new_zeros(len(values), size).scatter_(1, positions, scaled)
    array = to_array(values)
    out = np.zeros((len(array), size), array.dtype)
    over_rows(_scatter_random, size, (array, streams, out))
    return to_tensor(out)


@threaded
def _scatter_random(values: Array, streams: Indices, out: Array) -> None:
    size, kept = out.shape[1], values.shape[1]
    positions, scale = subsets(streams, size, kept), size / kept
    for i in range(len(values)):
        for j in range(kept):
            out[i, positions[i, j]] = values[i, j] * scale


def gather_largest(vectors: Tensor, kept: int, width: int) -> tuple[Tensor, Tensor]:
    """Each row's `kept` values of largest magnitude, and their packed positions, in order.

    Ties go to the lowest position. NaN counts as largest, so that it is not lost on the way.
    """
    array = on_host(vectors)
    values = np.empty((len(array), kept), array.dtype)
    positions = np.empty((len(array), byte_count(kept, width)), np.uint8)
    over_rows(_select_largest, array.shape[1], (array, values, positions), width)
    return beside(values, vectors), beside(positions, vectors)


def _select_largest(vectors: Array, values: Array, packed: Array, width: int) -> None:
    # Without their signs, floats are ordered like their bits, and NaN comes last.
    magnitudes = np.abs(vectors).view(f"i{vectors.itemsize}")
    magnitudes.partition(-values.shape[1])
    _gather_largest(vectors, vectors.view(magnitudes.dtype), magnitudes, width, values, packed)


@threaded
def _gather_largest(
    vectors: Array, bits: Array, partitioned: Array, width: int, values: Array, packed: Array
) -> None:
    size, kept, unsigned = vectors.shape[1], values.shape[1], np.iinfo(bits.dtype).max
    positions = np.empty(kept + 1, np.uint32)
    for i in range(len(vectors)):
        least, ties, found = partitioned[i, size - kept], 0, 0
        for t in range(size - kept, size):
            ties += partitioned[i, t] == least
        for t in range(size):
            magnitude = bits[i, t] & unsigned
            positions[found] = t
            found += magnitude > least
            if magnitude == least and ties:
                found, ties = found + 1, ties - 1
        for j in range(kept):
            values[i, j] = vectors[i, positions[j]]
        pack(positions[:kept], width, packed[i])


def scatter_packed(values: Tensor, positions: Tensor, width: int, size: int) -> Tensor:
    """`[k, size]`: the values at their positions; NaN if those do not rise or do not fit."""
    array = on_host(values)
    out = np.zeros((len(array), size), array.dtype)
    over_rows(_scatter_packed, size, (array, on_host(positions), out), width)
    return beside(out, values)


@threaded
def _scatter_packed(values: Array, packed: Array, out: Array, width: int) -> None:
    positions = np.empty(values.shape[1], np.uint32)
    for i in range(len(values)):
        unpack(packed[i], width, positions)
        for j in range(len(positions)):
            if positions[j] >= out.shape[1] or (j and positions[j] <= positions[j - 1]):
                out[i] = np.nan
                break
            out[i, positions[j]] = values[i, j]
