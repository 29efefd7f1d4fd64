"""Addressed randomness: a draw depends on what it is for, never on what was drawn before."""

import hashlib
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import numpy as np
import torch

_BLOCK = 64
"""One hash yields the seeds of this many rounds."""
_CACHED_BLOCKS = 1024
_NO_BLOCK: tuple[int | None, list[int]] = (None, [])


class Key:
    """A secret from which a member derives all its draws.

    Seeds come from a keyed hash, so seeing some of them reveals nothing about the others.
    Kernels split a seed further by party and position.

    >>> Key.from_seed(0).seed("batch", 7) == Key.from_seed(0).seed("batch", 7)
    True
    """

    def __init__(self, secret: bytes) -> None:
        self.secret = secret
        self._blocks: dict[tuple[str, int], tuple[int | None, list[int]]] = {}

    def __reduce__(self) -> tuple[type[Self], tuple[bytes]]:
        return type(self), (self.secret,)

    @classmethod
    def from_seed(cls, seed: int) -> Self:
        """The key of a repeatable simulation."""
        return cls(str(seed).encode())

    @classmethod
    def from_system(cls) -> Self:
        """A key that nobody can foresee."""
        return cls(secrets.token_bytes(32))

    def seed(self, purpose: str, round: int = 0, step: int = 0) -> int:
        """63 random bits."""
        number, seeds = self._blocks.get((purpose, step), _NO_BLOCK)
        if number != round // _BLOCK:
            number = round // _BLOCK
            address = f"{len(self.secret)}:{purpose}:{step}:{number}:".encode()
            digest = hashlib.shake_256(address + self.secret).digest(8 * _BLOCK)
            seeds = (np.frombuffer(digest, "<u8") >> 1).tolist()
            if len(self._blocks) >= _CACHED_BLOCKS:
                self._blocks.clear()
            self._blocks[purpose, step] = number, seeds
        return seeds[round % _BLOCK]

    def uniform(self, purpose: str, round: int = 0, step: int = 0) -> float:
        """A number in [0, 1)."""
        return (self.seed(purpose, round, step) >> 10) * 2.0**-53

    def generator(self, purpose: str, round: int = 0, step: int = 0) -> np.random.Generator:
        """A NumPy generator, for draws off the hot path."""
        return np.random.default_rng(self.seed(purpose, round, step))


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[torch.Generator]:
    """Seed PyTorch's global generator for code that insists on it, and restore it afterwards."""
    generator = torch.default_generator
    if device is not None and device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        generator = torch.cuda.default_generators[index]
    saved = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield generator
    finally:
        generator.set_state(saved)
