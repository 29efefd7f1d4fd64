"""Filtering along the direction of greatest variance."""

import numpy as np
from torch import Tensor

from phalanx.aggregators.base import CloudRule, Context
from phalanx.aggregators.cloud import Cloud
from phalanx.kernels.jit import Array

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
        best, least = weights / cloud.count, np.inf
        while (mass := weights.sum()) > cloud.count - 2 * byzantine:
            shares = weights / mass
            roots, means = np.sqrt(shares), gram @ shares
            centred = gram - means
            centred -= (means - means @ shares)[:, None]
            centred *= roots
            centred *= roots[:, None]
            variance, direction = _top_eigenpair(centred)
            if variance < least:
                best, least = shares, variance
            if variance <= 0:
                break
            # An input's offset along the widest direction is its entry over its root.
            live = weights > 0
            offsets = np.square(direction[live] / roots[live])
            weights[live] *= 1 - offsets / offsets.max()
        return cloud.blend(best)


def _top_eigenpair(matrix: Array) -> tuple[float, Array]:
    """Of a positive semi-definite matrix, which is overwritten."""
    scale = matrix.diagonal().max()
    if not scale > 0:
        return 0.0, matrix[0]
    matrix /= scale
    if len(matrix) <= _MOST_FOR_FULL_SOLVER:
        values, vectors = np.linalg.eigh(matrix)
    else:
        from scipy.sparse.linalg import eigsh

        start = np.random.default_rng(0).normal(size=len(matrix))
        values, vectors = eigsh(matrix, k=1, which="LA", v0=start, tol=1e-10)
    # One more product makes the entries of lightly weighted inputs accurate relative to their size.
    return float(values[-1] * scale), matrix @ vectors[:, -1]
