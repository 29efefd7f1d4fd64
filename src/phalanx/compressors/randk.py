"""Random sparsification."""

import math

import torch
from torch import Tensor

from phalanx.compressors.base import Compressor
from phalanx.core.messages import Arrays, Field
from phalanx.core.settings import Fraction
from phalanx.kernels import sampling, sparsify
from phalanx.kernels.bridge import to_array, to_tensor
from phalanx.kernels.jit import Indices


class RandK(Compressor):
    """Keeps K random coordinates, scaled by d / K so that the mean is unchanged.

    A message is the K values and the 8-byte seed that selects their positions.

    >>> round(RandK(fraction=0.1).variance(123), 2)
    8.46
    """

    name = "rand-k"

    fraction: Fraction = 0.1
    """The share of coordinates kept, rounded up to a whole number."""

    def kept(self, size: int) -> int:
        return max(math.ceil(self.fraction * size - 1e-9), 1)

    def compress(self, vectors: Tensor, seed: int, parties: Indices) -> Arrays:
        streams = sampling.party_streams(seed, parties)
        values = sparsify.gather_random(vectors, streams, self.kept(vectors.shape[1]))
        return {"values": values, "seed": to_tensor(streams)}

    def decompress(self, message: Arrays, size: int) -> Tensor:
        return sparsify.scatter_random(message["values"], to_array(message["seed"]), size)

    def layout(self, size: int, dtype: torch.dtype) -> dict[str, Field]:
        return {"values": Field((self.kept(size),), dtype), "seed": Field((), torch.int64)}

    def variance(self, size: int) -> float:
        return size / self.kept(size) - 1
