"""Compressors that round every coordinate at random, so that the mean is unchanged."""

import math

import numpy as np
import torch
from pydantic import Field as Bounds
from torch import Tensor

from phalanx.compressors.base import Compressor
from phalanx.core.messages import Arrays, Field
from phalanx.kernels import rounding
from phalanx.kernels.jit import Indices
from phalanx.kernels.packing import beside, byte_count, on_host
from phalanx.kernels.sampling import party_streams
from phalanx.kernels.threads import over_rows


class Qsgd(Compressor):
    """Rounds each coordinate to a multiple of the norm over `levels` (Alistarh et al., 2017).

    A message is the norm, and a sign and a level for each coordinate, packed.

    >>> Qsgd(levels=7).layout(1000, torch.float32)["codes"].shape
    (500,)
    """

    name = "qsgd"

    levels: int = Bounds(127, gt=0, lt=2**23)
    """Steps between zero and the norm. One less than a power of two wastes no bits."""

    @property
    def width(self) -> int:
        return self.levels.bit_length() + 1

    def compress(self, vectors: Tensor, seed: int, parties: Indices) -> Arrays:
        array = on_host(vectors)
        norms = np.empty(len(array), array.dtype)
        codes = np.empty((len(array), byte_count(array.shape[1], self.width)), np.uint8)
        streams = party_streams(seed, parties)
        stacks = array, streams, norms, codes
        over_rows(rounding.to_levels, array.shape[1], stacks, self.levels, self.width)
        return {"norm": beside(norms, vectors), "codes": beside(codes, vectors)}

    def decompress(self, message: Arrays, size: int) -> Tensor:
        norms = on_host(message["norm"])
        out = np.empty((len(norms), size), norms.dtype)
        stacks = norms, on_host(message["codes"]), out
        over_rows(rounding.from_levels, size, stacks, self.levels, self.width)
        return beside(out, message["norm"])

    def layout(self, size: int, dtype: torch.dtype) -> dict[str, Field]:
        codes = Field((byte_count(size, self.width),), torch.uint8)
        return {"norm": Field((), dtype), "codes": codes}

    def variance(self, size: int) -> float:
        return min(size / self.levels**2, math.sqrt(size) / self.levels)


class Natural(Compressor):
    """Rounds each coordinate to one of the two nearest powers of two (Horvath et al., 2022).

    A message is each float's sign and exponent, packed: 9 bits in float32 and 12 in float64.
    """

    name = "natural"

    def compress(self, vectors: Tensor, seed: int, parties: Indices) -> Arrays:
        array = on_host(vectors)
        width = rounding.EXPONENT_WIDTHS[array.itemsize]
        codes = np.empty((len(array), byte_count(array.shape[1], width)), np.uint8)
        stacks = array.view(f"i{array.itemsize}"), party_streams(seed, parties), codes
        over_rows(rounding.to_exponents, array.shape[1], stacks)
        return {f"codes{width}": beside(codes, vectors)}

    def decompress(self, message: Arrays, size: int) -> Tensor:
        itemsize = 4 if "codes9" in message else 8
        codes = message[f"codes{rounding.EXPONENT_WIDTHS[itemsize]}"]
        bits = np.empty((len(codes), size), f"i{itemsize}")
        over_rows(rounding.from_exponents, size, (on_host(codes), bits))
        return beside(bits.view(f"f{itemsize}"), codes)

    def layout(self, size: int, dtype: torch.dtype) -> dict[str, Field]:
        width = rounding.EXPONENT_WIDTHS[dtype.itemsize]
        return {f"codes{width}": Field((byte_count(size, width),), torch.uint8)}

    def variance(self, size: int) -> float:
        return 1 / 8
