"""Order statistics of each column, by a sorting network run over cache-sized tiles."""

from functools import lru_cache

import numpy as np
from torch import Tensor

from phalanx.kernels.bridge import to_array, to_tensor
from phalanx.kernels.jit import Array, inline, kernel

_TILE_BYTES = 24 * 1024


def middle_mean(vectors: Tensor, drop: int) -> Tensor:
    """`[d]`: each column's mean without its `drop` smallest and `drop` largest values."""
    if not vectors.is_cpu:
        return vectors.sort(dim=0).values[drop : len(vectors) - drop].mean(dim=0)
    array = to_array(vectors)
    out = np.zeros(array.shape[1], array.dtype)
    _middle_mean(array, _network(len(array), drop), drop, out)
    return to_tensor(out)


def median(vectors: Tensor) -> Tensor:
    """`[d]`: each column's median; the mean of the two middle values for an even count."""
    return middle_mean(vectors, (vectors.shape[0] - 1) // 2)


@lru_cache(maxsize=64)
def _network(count: int, drop: int) -> Array:
    """Batcher's odd-even merge sort, less the comparisons that the kept ranks do not need."""
    pairs = []
    run = 1
    while run < count:
        gap = run
        while gap:
            for first in range(gap % run, count - gap, 2 * gap):
                pairs += [
                    (i, i + gap)
                    for i in range(first, min(first + gap, count - gap))
                    if i // (2 * run) == (i + gap) // (2 * run)
                ]
            gap //= 2
        run *= 2
    needed, kept = set(range(drop, count - drop)), []
    for pair in reversed(pairs):
        if not needed.isdisjoint(pair):
            needed.update(pair)
            kept.append(pair)
    return np.array(kept[::-1], np.uint32).reshape(-1, 2)


@inline
def _compare(low: Array, high: Array) -> None:
    for t in range(len(low)):
        a, b = low[t], high[t]
        low[t] = a if a < b else b
        high[t] = b if a < b else a


@kernel
def _middle_mean(vectors: Array, network: Array, drop: int, result: Array) -> None:
    count, size = vectors.shape
    width = min(size, max(64, _TILE_BYTES // (count * vectors.itemsize) // 32 * 32))
    tile = np.zeros((count, width), vectors.dtype)
    for start in range(0, size, width):
        out = result[start : start + width]
        for i in range(count):
            source, row = vectors[i, start : start + width], tile[i]
            for t in range(len(source)):
                row[t] = source[t]
        for pair in range(len(network)):
            _compare(tile[network[pair, 0]], tile[network[pair, 1]])
        for i in range(drop, count - drop):
            row = tile[i]
            for t in range(len(out)):
                out[t] += row[t]
        for t in range(len(out)):
            out[t] /= count - 2 * drop
