"""Moving values between full vectors and random subsets of their coordinates."""

import numpy as np
import torch
from torch import Tensor

from phalanx.kernels.bridge import to_array, to_tensor
from phalanx.kernels.jit import Array, Indices, kernel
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
