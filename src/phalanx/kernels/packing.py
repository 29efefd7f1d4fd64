"""Whole numbers of a fixed width, packed into bytes with the lowest bits first.

Packing runs on the CPU whatever the device, because that is where a message leaves from.
"""

import numpy as np
from torch import Tensor

from phalanx.kernels.bridge import to_array, to_tensor
from phalanx.kernels.jit import Array, kernel, leaf

_NARROW = 14
"""Four codes this wide, and the bits left over from a byte, fit in one word."""


def on_host(tensor: Tensor) -> Array:
    return to_array(tensor) if tensor.is_cpu else tensor.numpy(force=True)


def beside(array: Array, other: Tensor) -> Tensor:
    """`array` as a tensor on the device of `other`."""
    return to_tensor(array) if other.is_cpu else to_tensor(array).to(other.device)


def byte_count(count: int, width: int) -> int:
    return (count * width + 7) // 8


@leaf
def _write(out: Array, at: int, word: int, count: int) -> None:
    for byte in range(count):
        out[np.uint64(at + byte)] = word >> 8 * byte & 255


@leaf
def _read(data: Array, at: int, count: int) -> int:
    word = 0
    for byte in range(count):
        word |= np.int64(data[np.uint64(at + byte)]) << 8 * byte  # type: ignore[assignment]
    return word


@leaf
def _pack(codes: Array, width: int, out: Array, group: int) -> None:
    """`group` codes at a time, each time by one eight-byte store, which the next overlaps."""
    buffer = held = at = done = 0
    while done + group <= len(codes) and at + 8 <= len(out):
        word = 0
        for j in range(group):
            word |= np.int64(codes[np.uint64(done + j)]) << j * width  # type: ignore[assignment]
        buffer, held, done = buffer | word << held, held + group * width, done + group
        _write(out, at, buffer, 8)
        buffer, held, at = buffer >> (held & ~7), held & 7, at + (held >> 3)
    for i in range(done, len(codes)):
        buffer, held = buffer | np.int64(codes[i]) << held, held + width  # type: ignore[assignment]
        _write(out, at, buffer, held >> 3)
        buffer, held, at = buffer >> (held & ~7), held & 7, at + (held >> 3)
    _write(out, at, buffer, held > 0)


@kernel
def pack(codes: Array, width: int, out: Array) -> None:
    """Write uint32 `codes`, each below `2 ** width`, to their `byte_count` bytes in `out`."""
    if width <= _NARROW:
        _pack(codes, width, out, 4)
    else:
        _pack(codes, width, out, 1)


@leaf
def _unpack(data: Array, width: int, codes: Array, group: int) -> None:
    done, mask = 0, (1 << width) - 1
    while done + group <= len(codes) and (done * width >> 3) + 8 <= len(data):
        word = _read(data, done * width >> 3, 8) >> (done * width & 7)
        for j in range(group):
            codes[np.uint64(done + j)] = word >> j * width & mask
        done += group
    for i in range(done, len(codes)):
        at = i * width >> 3
        codes[i] = _read(data, at, min(len(data) - at, 5)) >> (i * width & 7) & mask


@kernel
def unpack(data: Array, width: int, codes: Array) -> None:
    """Fill uint32 `codes` from `data`. It reads nothing past the end, whatever the lengths."""
    if width <= _NARROW:
        _unpack(data, width, codes, 4)
    else:
        _unpack(data, width, codes, 1)
