"""The arithmetic of masking: vectors as whole numbers that wrap around."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from phalanx.core.errors import RunError
from phalanx.kernels import private
from phalanx.kernels.jit import Array
from phalanx.privacy.keystream import BLOCK_BYTES, Keystream

_CHECK_BYTES = 16


@dataclass(frozen=True)
class FixedPoint:
    """Words as wide as the floats they stand for, with room for the sum of `members` of them.

    Check words follow the vector. They are zero in an honest message, so a sum that garbage, a
    wrong share or a non-finite vector has spoiled is known for what it is.

    >>> code = FixedPoint(itemsize=4, limit=2.0, members=3)
    >>> words = code.encode(np.array([0.5, -7.0]), code.blank(1, 2)[0])
    >>> code.decode(words * 3).tolist()
    [1.5, -6.0]
    """

    itemsize: int
    limit: float
    members: int

    @property
    def resolution(self) -> float:
        """The value of one unit: a power of two, at which a sum fills at most half the range."""
        return 2.0 ** (math.ceil(math.log2(self.limit * self.members)) + 2 - 8 * self.itemsize)

    def length(self, size: int) -> int:
        """The words in a message for a vector of `size`."""
        return size + _CHECK_BYTES // self.itemsize

    def blank(self, count: int, size: int) -> Array:
        """`count` messages of zeros, for vectors of `size`."""
        return np.zeros((count, self.length(size)), f"i{self.itemsize}")

    def encode(self, vector: Array, words: Array) -> Array:
        """Write `vector` into a blank message."""
        if len(words) != self.length(len(vector)):
            raise RunError(f"a masked message of {len(words)} words cannot hold this vector")
        if not private.fixed_point(vector, self.limit, 1 / self.resolution, words):
            # Hide the rest as well: a spoiled sum should say nothing about the others' vectors.
            apply_masks(words, [(secrets.token_bytes(32), 1)])
        return words

    def decode(self, words: Array) -> Array:
        """The float64 sum that unmasked `words` stand for, or NaN throughout if it is spoiled."""
        size = len(words) - self.length(0)
        return words[:size] * (math.nan if words[size:].any() else self.resolution)


def apply_masks(words: Array, masks: Sequence[tuple[bytes, int]]) -> None:
    """Add (1) or subtract (-1) each secret's keystream, in place and in one pass over `words`."""
    streams = [(Keystream(secret), np.add if sign > 0 else np.subtract) for secret, sign in masks]
    block = np.empty(min(BLOCK_BYTES // words.itemsize, len(words)), words.dtype)
    for start in range(0, len(words), len(block)):
        part = words[start : start + len(block)]
        for stream, operation in streams:
            operation(part, stream.fill(block[: len(part)]), out=part)
