"""Unbiased random rounding of `[k, d]` vectors to packed codes, and back."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from phalanx.kernels.jit import Array, Indices, inline, threaded
from phalanx.kernels.packing import pack, unpack

_SINGLE, _DOUBLE = 9, 12
EXPONENT_WIDTHS = {4: _SINGLE, 8: _DOUBLE}
"""The bits of sign and exponent, by the bytes of a float."""


def _hash(typing_context: Any, stream: Any, position: Any) -> Any:
    # Numba would widen each step to 64 bits, which halves the lanes and triples each product.
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = cgutils.int32_t
        low, x = (builder.trunc(argument, word) for argument in arguments)
        high = builder.trunc(builder.lshr(arguments[0], arguments[0].type(31)), word)
        for key, shift, factor in (low, 16, 0x7FEB352D), (high, 15, 0x846CA68B):
            x = builder.add(x, key)
            x = builder.mul(builder.xor(x, builder.lshr(x, word(shift))), word(factor))
        return builder.lshr(builder.xor(x, builder.lshr(x, word(16))), word(1))

    return types.int32(types.int64, types.int64), generate


_draw: Callable[[int, int], int] = intrinsic(_hash)
"""`_draw(stream, position)`: 31 random bits, from a keyed 32-bit hash that vectorises.

Each step is a bijection, so a draw is exactly uniform over the streams.
"""


@threaded
def to_levels(
    vectors: Array, streams: Indices, norms: Array, packed: Array, levels: int, width: int
) -> None:
    """A code is twice the level, plus 1 if the value is negative."""
    codes = np.empty(vectors.shape[1], np.uint32)
    for i in range(len(vectors)):
        squares = 0.0
        for t in range(len(codes)):
            squares += np.float64(vectors[i, t]) * np.float64(vectors[i, t])
        norms[i] = np.sqrt(squares)
        if not 0 < norms[i] < np.inf:
            packed[i] = 0
            continue
        scale, stream, top = levels / np.float64(norms[i]), streams[i], float(levels)
        for t in range(len(codes)):
            level = abs(vectors[i, t]) * scale + _draw(stream, t) * 2.0**-31
            codes[t] = 2 * np.int32(level if level < top else top) + (vectors[i, t] < 0)
        pack(codes, width, packed[i])


@threaded
def from_levels(norms: Array, packed: Array, out: Array, levels: int, width: int) -> None:
    """A row with a negative norm or a level out of range comes out as NaN."""
    codes = np.empty(out.shape[1], np.uint32)
    for i in range(len(out)):
        unpack(packed[i], width, codes)
        step, highest = out.dtype.type(norms[i] / levels), np.uint32(0)
        for t in range(len(codes)):
            highest = max(highest, codes[t])
            size = out.dtype.type(np.int32(codes[t] >> 1)) * step
            out[i, t] = -size if codes[t] & 1 else size
        if highest >> 1 > levels or step < 0:
            out[i] = np.nan


@threaded
def to_exponents(floats: Array, streams: Indices, packed: Array) -> None:
    """Keep the sign and exponent of floats that are given as integers.

    A random mantissa is added first. It carries into the exponent with just the probability that
    keeps the mean. NaN becomes infinity.
    """
    codes, width = np.empty(floats.shape[1], np.uint32), _exponent_width(floats)
    dropped, exponent = 8 * floats.itemsize - width, (1 << width - 1) - 1
    up, down = max(dropped - 31, 0), max(31 - dropped, 0)
    for i in range(len(floats)):
        stream = streams[i]
        for t in range(len(codes)):
            value = floats[i, t]
            if (value >> dropped & exponent) != exponent:
                value += np.int64(_draw(stream, t)) << up >> down
            codes[t] = value >> dropped & 2 * exponent + 1
        pack(codes, width, packed[i])


@threaded
def from_exponents(packed: Array, floats: Array) -> None:
    codes, width = np.empty(floats.shape[1], np.uint32), _exponent_width(floats)
    for i in range(len(floats)):
        unpack(packed[i], width, codes)
        for t in range(len(codes)):
            floats[i, t] = np.int64(codes[t]) << 8 * floats.itemsize - width


@inline
def _exponent_width(floats: Array) -> int:
    return _SINGLE if floats.itemsize == 4 else _DOUBLE
