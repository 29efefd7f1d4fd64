"""Counter-based noise for stacked parties. It is repeatable, so it gives no privacy."""

import numpy as np

from phalanx.kernels.jit import Array, Indices, kernel
from phalanx.kernels.sampling import uniform


@kernel
def uniforms(streams: Indices, size: int) -> Array:
    """`[k, size]` numbers in [0, 1), a row from each stream."""
    result = np.empty((len(streams), size))
    for i, stream in enumerate(streams):
        for t in range(size):
            result[i, t] = uniform(stream, t)
    return result


@kernel
def normals(streams: Indices, size: int) -> Array:
    """`[k, size]` standard normal numbers, a row from each stream, by the Box-Muller method."""
    result = np.empty((len(streams), size))
    for i, stream in enumerate(streams):
        for t in range(0, size, 2):
            radius = np.sqrt(-2 * np.log(1 - uniform(stream, t)))
            angle = 2 * np.pi * uniform(stream, t + 1)
            result[i, t] = radius * np.cos(angle)
            if t + 1 < size:
                result[i, t + 1] = radius * np.sin(angle)
    return result
