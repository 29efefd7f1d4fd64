"""Noise and Poisson samples that no seed can reproduce."""

import math
import secrets
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from phalanx.kernels import private
from phalanx.kernels.bridge import to_array
from phalanx.kernels.jit import Array, Indices
from phalanx.privacy.keystream import BLOCK_BYTES, Keystream

_GRID_BITS = 20


class _Pool:
    """Numbers that are made a block at a time, and handed out once."""

    def __init__(self, transform: Callable[[Tensor], Tensor]) -> None:
        self._stream, self._transform = Keystream(secrets.token_bytes(32)), transform
        self._words = np.empty(BLOCK_BYTES // 8, np.int64)
        self._values = np.empty(len(self._words))
        self._used = len(self._values)

    def take(self, count: int) -> Array:
        """Between one and `count` numbers, valid until the next call."""
        if self._used == len(self._values):
            private.signed_fractions(self._stream.fill(self._words), self._values)
            self._transform(torch.from_numpy(self._values))
            self._used = 0
        values = self._values[self._used : self._used + count]
        self._used += len(values)
        return values


class Entropy:
    """Draws from a cipher that the operating system keys. Nothing about it is ever saved."""

    def __init__(self) -> None:
        self._normals = _Pool(lambda u: u.erfinv_().mul_(math.sqrt(2)))
        self._exponentials = _Pool(lambda u: u.abs_().log_().neg_())

    def add_noise(self, values: Array, deviation: float, scale: float = 1.0) -> None:
        """`values = scale * (values + N(0, deviation^2))`, in place on a contiguous array.

        The noisy value is rounded to a grid about a millionth of the deviation wide. Otherwise
        the gaps between floating-point samples could show what the noise was added to.
        """
        assert values.flags.c_contiguous
        grid = 2.0 ** (math.frexp(deviation)[1] - _GRID_BITS)
        flat, done = values.reshape(-1), 0
        while done < len(flat):
            normals = self._normals.take(len(flat) - done)
            private.add_rounded(flat[done : done + len(normals)], normals, deviation, grid, scale)
            done += len(normals)

    def noised(self, sums: Tensor, deviation: float, scale: float = 1.0) -> Tensor:
        """`add_noise` for a tensor on any device, which it may overwrite."""
        host = sums.cpu().contiguous()
        self.add_noise(to_array(host), deviation, scale)
        return host.to(sums.device)

    def sample(self, starts: Indices, counts: Indices, rate: float) -> tuple[Indices, Indices]:
        """Each row of each span with probability `rate`, and the `[k + 1]` offsets of the spans.

        The gaps between chosen rows are geometric, so the time follows the size of the sample.
        """
        decay = -math.log1p(-rate) if rate < 1 else math.inf
        expected = rate * int(counts.sum())
        wanted = int(expected + 3 * math.sqrt(expected)) + len(counts)
        waits, offsets = np.empty(0), np.empty(len(counts) + 1, np.int64)
        while True:
            while len(waits) < wanted:
                waits = np.concatenate([waits, self._exponentials.take(wanted - len(waits))])
            rows = np.empty(wanted, np.int64)
            if private.poisson_rows(waits, decay, starts, counts, rows, offsets):
                return rows[: offsets[-1]], offsets
            # Keeping the draws so far leaves large samples as likely as they should be.
            wanted *= 2
