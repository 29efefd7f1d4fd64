"""Passing CPU tensors to kernels and back, without copying.

In a small round, `Tensor.numpy()` would cost more than the kernels do. So a tensor made here
remembers the array that it shares its memory with. Such a tensor must not be resized in place.
"""

import numpy as np
import torch
from torch import Tensor, from_numpy

from phalanx.kernels.jit import Array


def to_tensor(array: Array) -> Tensor:
    tensor = from_numpy(array)
    tensor._array = array  # type: ignore[attr-defined]
    return tensor


def to_array(tensor: Tensor) -> Array:
    array: Array | None = getattr(tensor, "_array", None)
    return tensor.numpy() if array is None else array


def empty(like: Tensor, *shape: int) -> Tensor:
    """Like `like.new_empty`. NumPy asks for huge pages, so a large result faults far less."""
    if not like.is_cpu:
        return like.new_empty(shape)
    return to_tensor(np.empty(shape, np.float64 if like.dtype is torch.float64 else np.float32))
