"""Geometry through one small Gram matrix, so that iterations never touch the `[n, d]` data."""

import numpy as np
import torch
from torch import Tensor

from phalanx.kernels.bridge import to_array, to_tensor
from phalanx.kernels.jit import Array, kernel

_SMALL = 200_000  # multiplications below which calling BLAS costs more than it saves
_TILE_VALUES = 100_000


def centred_gram(vectors: Tensor, centre: Tensor) -> Array:
    """`[n, n]` float64 inner products of `vectors - centre`.

    Honest vectors become nearly equal as training converges; without centring, their distances
    would cancel to noise.
    """
    count, size = vectors.shape
    if vectors.is_cpu and count * count * size <= _SMALL:
        return _centred_gram(to_array(vectors), to_array(centre))
    width = max(256, _TILE_VALUES // count) if vectors.is_cpu else size
    gram = torch.zeros(count, count, dtype=torch.float64, device=vectors.device)
    for start in range(0, size, width):
        tile = vectors[:, start : start + width] - centre[start : start + width]
        gram += tile @ tile.T
    return gram.cpu().numpy()


@kernel
def _centred_gram(vectors: Array, centre: Array) -> Array:
    gram = np.empty((len(vectors), len(vectors)))
    for i in range(len(vectors)):
        for j in range(i + 1):
            total = 0.0
            for t in range(len(centre)):
                total += (vectors[i, t] - centre[t]) * (vectors[j, t] - centre[t])
            gram[i, j] = gram[j, i] = total
    return gram


def blend(vectors: Tensor, centre: Tensor, weights: Array) -> Tensor:
    """`[d]`: `centre + weights @ (vectors - centre)`."""
    if not vectors.is_cpu:
        return centre + torch.from_numpy(weights).to(vectors) @ (vectors - centre)
    return to_tensor(_blend(to_array(vectors), to_array(centre), weights))


@kernel
def _blend(vectors: Array, centre: Array, weights: Array) -> Array:
    result = np.zeros_like(centre)
    for i in range(len(vectors)):
        weight = vectors.dtype.type(weights[i])
        for t in range(len(centre)):
            result[t] += weight * (vectors[i, t] - centre[t])
    return result + centre


@kernel
def neighbour_sums(gram: Array, neighbours: int) -> Array:
    """`[n]`: each vector's summed squared distance to its `neighbours` nearest others."""
    sums = np.empty(len(gram))
    distances = np.empty(len(gram))
    for i in range(len(gram)):
        for j in range(len(gram)):
            distances[j] = max(gram[i, i] + gram[j, j] - 2 * gram[i, j], 0.0)
        sums[i] = np.sort(distances)[: neighbours + 1].sum()
    return sums


@kernel
def weiszfeld(gram: Array, iterations: int, tolerance: float) -> Array:
    """`[n]` weights that blend the centred vectors into their geometric median.

    The iteration starts at the centre. Smoothing and tolerance are relative to the median
    distance from it, so the rule stays robust however close the honest vectors come.
    """
    count = len(gram)
    weights, products, updated = np.zeros(count), np.zeros(count), np.empty(count)
    spread = np.sqrt(np.sort(np.diag(gram))[(count - 1) // 2])
    if spread == 0:
        return weights
    length = 0.0
    for _ in range(iterations):
        total = 0.0
        for i in range(count):
            distance = np.sqrt(max(gram[i, i] - 2 * products[i] + length, 0.0))
            updated[i] = spread / max(distance, 1e-8 * spread)
            total += updated[i]
        length = moved = 0.0
        for i in range(count):
            product = 0.0
            for j in range(count):
                product += gram[i, j] * updated[j]
            product /= total
            weight = updated[i] / total
            moved += (weight - weights[i]) * (product - products[i])
            length += weight * product
            weights[i], products[i] = weight, product
        if moved <= (tolerance * spread) ** 2:
            break
    return weights
