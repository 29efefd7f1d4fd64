"""Moving values between full vectors and subsets of their coordinates."""

import numpy as np
import torch
from torch import Tensor

from phalanx.kernels.bridge import to_array, to_tensor
from phalanx.kernels.jit import Array, Indices, kernel
from phalanx.kernels.packing import beside, byte_count, on_host, pack, unpack
from phalanx.kernels.sampling import subsets


def gather_random(vectors: Tensor, streams: Indices, kept: int) -> Tensor:
    """`[k, kept]`: each row's values at the subset that its stream selects."""
    if not vectors.is_cpu:
        positions = torch.from_numpy(subsets(streams, vectors.shape[1], kept))
        return vectors.gather(1, positions.to(vectors.device))
    return to_tensor(_gather_random(to_array(vectors), streams, kept))


@kernel
def _gather_random(vectors: Array, streams: Indices, kept: int) -> Array:
    positions = subsets(streams, vectors.shape[1], kept)
    values = np.empty(positions.shape, vectors.dtype)
    for i in range(len(values)):
        for j in range(kept):
            values[i, j] = vectors[i, positions[i, j]]
    return values


def scatter_random(values: Tensor, streams: Indices, size: int) -> Tensor:
    """`[k, size]`: the values put back at their subsets, times `size / kept`."""
    if not values.is_cpu:
        positions = torch.from_numpy(subsets(streams, size, values.shape[1])).to(values.device)
        scaled = values * (size / values.shape[1])
        return values.new_zeros(len(values), size).scatter_(1, positions, scaled)
    return to_tensor(_scatter_random(to_array(values), streams, size))


@kernel
def _scatter_random(values: Array, streams: Indices, size: int) -> Array:
    kept = values.shape[1]
    positions = subsets(streams, size, kept)
    vectors = np.zeros((len(values), size), values.dtype)
    scale = size / kept
    for i in range(len(values)):
        for j in range(kept):
            vectors[i, positions[i, j]] = values[i, j] * scale
    return vectors


def gather_largest(vectors: Tensor, kept: int, width: int) -> tuple[Tensor, Tensor]:
    """Each row's `kept` values of largest magnitude, and their packed positions, in order.

    Ties go to the lowest position. NaN counts as largest, so that it is not lost on the way.
    """
    array = on_host(vectors)
    # Without their signs, floats are ordered like their bits, and NaN comes last.
    magnitudes = np.abs(array).view(f"i{array.itemsize}")
    magnitudes.partition(-kept)
    values = np.empty((len(array), kept), array.dtype)
    positions = np.empty((len(array), byte_count(kept, width)), np.uint8)
    _gather_largest(array, array.view(magnitudes.dtype), magnitudes, width, values, positions)
    return beside(values, vectors), beside(positions, vectors)


@kernel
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
    _scatter_packed(array, on_host(positions), width, out)
    return beside(out, values)


@kernel
def _scatter_packed(values: Array, packed: Array, width: int, out: Array) -> None:
    positions = np.empty(values.shape[1], np.uint32)
    for i in range(len(values)):
        unpack(packed[i], width, positions)
        for j in range(len(positions)):
            if positions[j] >= out.shape[1] or (j and positions[j] <= positions[j - 1]):
                out[i] = np.nan
                break
            out[i, positions[j]] = values[i, j]
