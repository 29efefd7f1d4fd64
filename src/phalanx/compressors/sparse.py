"""Compressors that keep a few coordinates."""

import math

import torch
from torch import Tensor

from phalanx.compressors.base import Compressor
from phalanx.core.messages import Arrays, Field
from phalanx.core.parts import Trait
from phalanx.core.settings import Fraction
from phalanx.kernels import packing, sampling, sparsify
from phalanx.kernels.bridge import to_tensor
from phalanx.kernels.jit import Indices


class Sparsifier(Compressor):
    """Keeps K of the d coordinates."""

    fraction: Fraction = 0.1
    """The share of coordinates kept, rounded up to a whole number."""

    def kept(self, size: int) -> int:
        return max(math.ceil(self.fraction * size - 1e-9), 1)


class RandK(Sparsifier):
    """Keeps K random coordinates, scaled by d / K so that the mean is unchanged.

    A message is the K values and the 8-byte seed that selects their positions.

    >>> round(RandK(fraction=0.1).variance(123), 2)
    8.46
    """

    name = "rand-k"

    def compress(self, vectors: Tensor, seed: int, parties: Indices) -> Arrays:
        streams = sampling.party_streams(seed, parties)
        values = sparsify.gather_random(vectors, streams, self.kept(vectors.shape[1]))
        return {"values": values, "seed": to_tensor(streams)}

    def decompress(self, message: Arrays, size: int) -> Tensor:
        return sparsify.scatter_random(message["values"], packing.on_host(message["seed"]), size)

    def layout(self, size: int, dtype: torch.dtype) -> dict[str, Field]:
        return {"values": Field((self.kept(size),), dtype), "seed": Field((), torch.int64)}

    def variance(self, size: int) -> float:
        return size / self.kept(size) - 1


class TopK(Sparsifier):
    """Keeps the K coordinates of largest magnitude. It is biased, so it needs error feedback.

    A message is the K values, and their positions packed at `ceil(log2 d)` bits each.

    >>> top = TopK(fraction=0.5)
    >>> top.decompress(top.compress(torch.tensor([[1.0, -4.0, 3.0, 2.0]]), 0, None), 4)
    tensor([[ 0., -4.,  3.,  0.]])
    """

    name = "top-k"

    def compress(self, vectors: Tensor, seed: int, parties: Indices) -> Arrays:
        size = vectors.shape[1]
        values, positions = sparsify.gather_largest(vectors, self.kept(size), _bits(size))
        return {"values": values, "positions": positions}

    def decompress(self, message: Arrays, size: int) -> Tensor:
        return sparsify.scatter_packed(message["values"], message["positions"], _bits(size), size)

    def layout(self, size: int, dtype: torch.dtype) -> dict[str, Field]:
        kept = self.kept(size)
        packed = Field((packing.byte_count(kept, _bits(size)),), torch.uint8)
        return {"values": Field((kept,), dtype), "positions": packed}

    def variance(self, size: int) -> float:
        return 1 - self.kept(size) / size

    def offers(self) -> frozenset[Trait]:
        return frozenset()


def _bits(size: int) -> int:
    return max((size - 1).bit_length(), 1)
