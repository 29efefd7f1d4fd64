"""Passes along the edges of a graph.

Edge `e` brings `pool[sources[e]]` to `own[targets[e]]`. Edges are sorted by target.
"""

import numpy as np
import torch
from torch import Tensor

from phalanx.kernels.bridge import to_array, to_tensor
from phalanx.kernels.jit import Array, Indices, kernel


def pull(own: Tensor, pool: Tensor, sources: Indices, targets: Indices, weights: Array) -> Tensor:
    """`[k, d]`: each row of `own`, plus the weighted differences along its edges."""
    if not own.is_cpu:
        where = torch.from_numpy(targets).to(own.device)
        factors = torch.from_numpy(weights).to(own)[:, None]
        return own.index_add(0, where, (pool[sources] - own[targets]).mul_(factors))
    array = to_array(own)
    out = np.empty(array.shape, array.dtype)
    _pull(array, to_array(pool), sources, targets, weights, out)
    return to_tensor(out)


@kernel
def _pull(
    own: Array, pool: Array, sources: Indices, targets: Indices, weights: Array, out: Array
) -> None:
    number, edge = own.dtype.type, 0
    for i in range(len(own)):
        mine, row, first = own[i], out[i], edge
        while edge < len(targets) and targets[edge] == i:
            edge += 1
        if edge == first:
            row[:] = mine
        # Two edges a turn, so that a ring writes each row once.
        for e in range(first, edge, 2):
            other = min(e + 1, edge - 1)
            a, b = number(weights[e]), number(weights[other] if other > e else 0)
            left, right = pool[sources[e]], pool[sources[other]]
            if e == first:
                for t in range(len(row)):
                    row[t] = mine[t] + a * (left[t] - mine[t]) + b * (right[t] - mine[t])
            else:
                for t in range(len(row)):
                    row[t] += a * (left[t] - mine[t]) + b * (right[t] - mine[t])


def lengths(own: Tensor, pool: Tensor, sources: Indices, targets: Indices) -> Array:
    """The distance between the two ends of each edge."""
    if not own.is_cpu:
        return np.asarray((pool[sources] - own[targets]).norm(dim=1).double().cpu())
    return _lengths(to_array(own), to_array(pool), sources, targets)


@kernel
def _lengths(own: Array, pool: Array, sources: Indices, targets: Indices) -> Array:
    result = np.empty(len(sources))
    for e in range(len(sources)):
        mine, theirs, total = own[targets[e]], pool[sources[e]], own.dtype.type(0)
        for t in range(len(mine)):
            total += (theirs[t] - mine[t]) * (theirs[t] - mine[t])
        result[e] = np.sqrt(total)
    return result
