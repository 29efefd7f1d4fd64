"""Unbiased random rounding of `[k, d]` vectors to packed codes, and back."""

import numpy as np

from phalanx.kernels.jit import Array, Indices, kernel
from phalanx.kernels.packing import pack, unpack
from phalanx.kernels.sampling import bits, uniform


@kernel
def to_levels(
    vectors: Array, streams: Indices, levels: int, width: int, norms: Array, packed: Array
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
        scale, stream = levels / np.float64(norms[i]), streams[i]
        for t in range(len(codes)):
            level = int(abs(vectors[i, t]) * scale + uniform(stream, t))
            codes[t] = 2 * min(level, levels) + (vectors[i, t] < 0)
        pack(codes, width, packed[i])


@kernel
def from_levels(norms: Array, packed: Array, levels: int, width: int, out: Array) -> None:
    """A row with a negative norm or a level out of range comes out as NaN."""
    codes = np.empty(out.shape[1], np.uint32)
    for i in range(len(out)):
        unpack(packed[i], width, codes)
        step, invalid = norms[i] / levels, 0
        for t in range(len(codes)):
            level = np.int32(codes[t] >> 1)
            invalid |= level > levels  # type: ignore[assignment]
            out[i, t] = np.int32(-level if codes[t] & 1 else level) * step
        if invalid or step < 0:
            out[i] = np.nan


@kernel
def to_exponents(floats: Array, streams: Indices, width: int, packed: Array) -> None:
    """Keep the top `width` bits of floats that are given as integers.

    A random mantissa is added first. It carries into the exponent with just the probability that
    keeps the mean. NaN becomes infinity.
    """
    codes = np.empty(floats.shape[1], np.uint32)
    dropped, exponent = 8 * floats.itemsize - width, (1 << width - 1) - 1
    for i in range(len(floats)):
        stream = streams[i]
        for t in range(len(codes)):
            value = floats[i, t]
            finite = (value >> dropped & exponent) != exponent
            noise = (bits(stream, t) >> 63 - dropped) * finite
            codes[t] = (value + noise) >> dropped & 2 * exponent + 1
        pack(codes, width, packed[i])


@kernel
def from_exponents(packed: Array, width: int, floats: Array) -> None:
    codes = np.empty(floats.shape[1], np.uint32)
    for i in range(len(floats)):
        unpack(packed[i], width, codes)
        for t in range(len(codes)):
            floats[i, t] = np.int64(codes[t]) << 8 * floats.itemsize - width
