"""The `[compressor]` table."""

from abc import abstractmethod

import torch
from torch import Tensor

from phalanx.core.messages import Arrays, Field
from phalanx.core.parts import Part, Trait
from phalanx.kernels.jit import Indices


class Compressor(Part):
    """Turns each party's vector into a message of fixed-shape arrays, and back."""

    section = "compressor"
    package = "phalanx.compressors"

    @abstractmethod
    def compress(self, vectors: Tensor, seed: int, parties: Indices) -> Arrays:
        """The stacked messages for `[k, d]` vectors. Draws depend on `seed` and the party alone."""

    @abstractmethod
    def decompress(self, message: Arrays, size: int) -> Tensor:
        """`[k, size]`. It must survive any content that fits the layout; a row that is not a
        valid message may come out as NaN, which the screen rejects."""

    @abstractmethod
    def layout(self, size: int, dtype: torch.dtype) -> dict[str, Field]:
        """The arrays of one party's message."""

    @abstractmethod
    def variance(self, size: int) -> float:
        """The constant in `E|Q(v) - v|^2 <= variance * |v|^2`.

        It is omega for an unbiased compressor, and `1 - alpha` for a contractive one.
        """

    def offers(self) -> frozenset[Trait]:
        return frozenset({Trait.UNBIASED_COMPRESSOR})


class Dense(Compressor):
    """No compression."""

    name = "none"

    def compress(self, vectors: Tensor, seed: int, parties: Indices) -> Arrays:
        return {"values": vectors}

    def decompress(self, message: Arrays, size: int) -> Tensor:
        return message["values"]

    def layout(self, size: int, dtype: torch.dtype) -> dict[str, Field]:
        return {"values": Field((size,), dtype)}

    def variance(self, size: int) -> float:
        return 0.0


DENSE = Dense()
