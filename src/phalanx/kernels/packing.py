"""Whole numbers of a fixed width, packed into bytes with the lowest bits first.

Packing runs on the CPU whatever the device, because that is where a message leaves from.
"""

import numpy as np
from torch import Tensor

from phalanx.kernels.bridge import to_array, to_tensor
from phalanx.kernels.jit import Array, kernel


def on_host(tensor: Tensor) -> Array:
    return to_array(tensor) if tensor.is_cpu else tensor.numpy(force=True)


def beside(array: Array, other: Tensor) -> Tensor:
    """`array` as a tensor on the device of `other`."""
    return to_tensor(array) if other.is_cpu else to_tensor(array).to(other.device)


def byte_count(count: int, width: int) -> int:
    return (count * width + 7) // 8


@kernel
def pack(codes: Array, width: int, out: Array) -> None:
    """Write uint32 `codes`, each below `2 ** width`, to their `byte_count` bytes in `out`."""
    buffer, held, at = 0, 0, np.uint64(0)
    for code in codes:
        buffer |= np.int64(code) << held  # type: ignore[assignment]
        held += width
        if held >= 32:
            for byte in range(4):
                out[at + np.uint64(byte)] = buffer >> 8 * byte & 255
            buffer, held, at = buffer >> 32, held - 32, at + np.uint64(4)
    for byte in range((held + 7) // 8):
        out[at + np.uint64(byte)] = buffer >> 8 * byte & 255


@kernel
def unpack(data: Array, width: int, codes: Array) -> None:
    """Fill uint32 `codes` from `data`. It reads nothing past the end, whatever the lengths."""
    buffer, held, at, end = 0, 0, np.uint64(0), np.uint64(len(data))
    for i in range(len(codes)):
        if held < width:
            word = 0
            for byte in range(4):
                if at + np.uint64(byte) < end:
                    word |= np.int64(data[at + np.uint64(byte)]) << 8 * byte  # type: ignore[assignment]
            buffer, held, at = buffer | word << held, held + 32, at + np.uint64(4)
        codes[i] = buffer & (1 << width) - 1
        buffer, held = buffer >> width, held - width
