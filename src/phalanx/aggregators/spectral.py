"""Filtering along the direction of greatest variance."""

import numpy as np
from torch import Tensor

from phalanx.aggregators.base import CloudRule, Context
from phalanx.aggregators.cloud import Cloud
from phalanx.kernels.gram import scatter
from phalanx.kernels.jit import Array, kernel

_MOST_FOR_FULL_SOLVER = 64


class Caf(CloudRule):
    """Covariance-bound agnostic filter: down-weights the widest direction (Allouah et al., 2025).

    Each pass shrinks the weights of the inputs that stick out along the top eigenvector of the
    weighted covariance. The result is the weighted mean of the pass with the least eigenvalue.
    It buckets only when asked, because its bound is already of the best order.
    """

    name = "caf"

    def default_bucket(self, largest: int, byzantine: int) -> int:
        return 1

    def combine(self, cloud: Cloud, byzantine: int, context: Context) -> Tensor:
        gram, weights = cloud.gram(), np.ones(cloud.count)
        best, least, mass = weights / cloud.count, np.inf, float(cloud.count)
        while mass > cloud.count - 2 * byzantine:
            shares = weights / mass
            matrix, trace = scatter(gram, shares)
            if not trace > 0:
                return cloud.blend(shares)
            value, vector = _top_eigenpair(matrix)
            if value * trace < least:
                best, least = shares, value * trace
            # One more product makes the entries of light inputs accurate relative to their size.
            mass = _shrink(weights, matrix @ vector)
        return cloud.blend(best)


@kernel
def _shrink(weights: Array, direction: Array) -> float:
    """Lower each weight by its input's squared offset over the largest; gives their sum."""
    offsets, largest, mass = np.zeros(len(weights)), 0.0, 0.0
    for i, weight in enumerate(weights):
        if weight > 0:
            offsets[i] = direction[i] * direction[i] / weight
            largest = max(largest, offsets[i])
    for i, offset in enumerate(offsets):
        weights[i] = weights[i] * (1 - offset / largest) if offset < largest else 0.0
        mass += weights[i]
    return mass


def _top_eigenpair(matrix: Array) -> tuple[float, Array]:
    if len(matrix) <= _MOST_FOR_FULL_SOLVER:
        values, vectors = np.linalg.eigh(matrix)
    else:
        from scipy.sparse.linalg import eigsh

        start = np.random.default_rng(0).normal(size=len(matrix))
        values, vectors = eigsh(matrix, k=1, which="LA", v0=start, tol=1e-10)
    return float(values[-1]), vectors[:, -1]
