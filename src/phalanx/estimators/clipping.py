"""Sums of per-row gradients, each clipped. No row can affect another row's term.

A row whose gradient is not finite adds nothing, since a NaN in the sum would betray it.
"""

import math
import secrets
import warnings
from abc import ABC, abstractmethod
from itertools import pairwise

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.func import functional_call

from phalanx.core.random import seeded
from phalanx.kernels import private
from phalanx.kernels.bridge import empty, to_array, to_tensor
from phalanx.kernels.jit import Indices
from phalanx.models.backprop import Looped, Pass
from phalanx.models.layered import Layer, Layered
from phalanx.objectives.linear import LinearOracle
from phalanx.objectives.network import NetworkOracle

_TINY = 1e-30
"""Added to squared norms, so that one that underflows cannot hide a large partner."""
_CHUNK_VALUES = 8_000_000


def clip_factors(squares: Tensor, clip: float) -> Tensor:
    """What brings vectors of these squared norms within `clip`; 0 for a non-finite one."""
    return (clip / squares.sqrt().clamp(min=clip)).nan_to_num_(0.0)


def clipped(vectors: Tensor, clip: float) -> Tensor:
    """`[k, d]` vectors, each shortened to norm `clip` if it is longer, or zero if not finite."""
    squares = torch.linalg.vector_norm(vectors, dim=1, dtype=torch.float64).square()
    return (vectors * clip_factors(squares, clip).to(vectors)[:, None]).nan_to_num_(0.0, 0.0, 0.0)


class Clipper(ABC):
    def __init__(self, oracle: NetworkOracle, clip: float) -> None:
        self.oracle, self.clip = oracle, clip

    @abstractmethod
    def sums(self, points: Tensor, rows: Indices, offsets: Indices) -> Tensor:
        """`[k, d]`: for party `i`, the sum over `rows[offsets[i] : offsets[i + 1]]`."""


class LinearClipper(Clipper):
    """A linear model's row gradient is as long as the row times the loss's slope."""

    def __init__(self, oracle: LinearOracle, clip: float) -> None:
        super().__init__(oracle, clip)
        shares = oracle.shares
        if sparse.issparse(shares.features):
            squares = shares.features.astype(np.float64).power(2).sum(axis=1)
        else:
            flat = shares.features.reshape(shares.stored, -1)
            squares = np.einsum("ij,ij->i", flat, flat, dtype=np.float64)
        squares += max(len(oracle.model.parameters) - 1, _TINY)
        self._problem = (
            shares.matrix,
            shares.labels,
            oracle.output_count,
            oracle.loss.kernel,
            squares,
        )

    def sums(self, points: Tensor, rows: Indices, offsets: Indices) -> Tensor:
        stack = np.atleast_2d(to_array(points))
        out = np.zeros((len(offsets) - 1, stack.shape[1]), stack.dtype)
        private.clipped_sums(self._problem, rows, offsets, stack, self.clip, out)
        return to_tensor(out)


class LayeredClipper(Clipper):
    """The same holds layer by layer, so no row's gradient is ever formed (Goodfellow, 2015)."""

    def sums(self, points: Tensor, rows: Indices, offsets: Indices) -> Tensor:
        oracle, sizes = self.oracle, np.diff(offsets)
        assert isinstance(oracle.engine, Layered)
        out = empty(points, len(sizes), points.shape[-1])
        if not len(rows):
            return out.zero_()
        real = np.arange(sizes.max()) < sizes[:, None]
        padded = np.full(real.shape, rows[0])
        padded[real] = rows
        counted = torch.from_numpy(real).to(points.device)
        work = Pass(
            len(sizes),
            lambda part: oracle.inputs(padded[part]),
            lambda outputs, part: oracle.loss.slopes(outputs, oracle.shares.targets(padded[part])),
            rows=real.shape[1],
        )
        layers = []
        for part, layer, inputs, slopes in oracle.engine.sweep(points, work):
            layers.append((layer, inputs, slopes))
            if layer.start == 0:
                self._write(layers, counted[part], out[part])
                layers = []
        return out

    def _write(self, layers: list[tuple[Layer, Tensor, Tensor]], real: Tensor, out: Tensor) -> None:
        squares = real.new_zeros(real.shape, dtype=out.dtype)
        for layer, inputs, slopes in layers:
            squares.addcmul_(row_squares(inputs) + layer.has_bias, row_squares(slopes))
        factors = clip_factors(squares, self.clip).mul_(real).unsqueeze(-1)
        finite = bool(squares.isfinite().all())
        for layer, inputs, slopes in layers:
            if not finite:
                inputs, slopes = inputs.nan_to_num(), slopes.nan_to_num()
            slopes = slopes * factors
            layer.weight(out).baddbmm_(slopes.mT, inputs, beta=0)
            if layer.has_bias:
                layer.bias(out).copy_(slopes.sum(dim=1))


def row_squares(values: Tensor) -> Tensor:
    squares: Tensor = torch.linalg.vector_norm(values, dim=-1).square_().add_(_TINY)
    return squares


class ChunkedClipper(Clipper):
    """Takes the parties in turn, and their rows in chunks of bounded memory."""

    def sums(self, points: Tensor, rows: Indices, offsets: Indices) -> Tensor:
        oracle, model = self.oracle, self.oracle.model
        size = max(_CHUNK_VALUES // (self.row_values + 100 * math.prod(model.shape)), 1)
        out = points.new_zeros(len(offsets) - 1, points.shape[-1])
        for i, (first, stop) in enumerate(pairwise(offsets)):
            point = points if points.ndim == 1 else points[i]
            for start in range(first, stop, size):
                chunk = rows[start : min(start + size, stop)]
                inputs, labels = oracle.inputs(chunk), oracle.shares.targets(chunk)
                out[i] += self.clipped_sum(point, inputs, labels)
        return out

    @property
    def row_values(self) -> int:
        """How much of each row's gradient is formed."""
        return self.oracle.model.size

    @abstractmethod
    def clipped_sum(self, point: Tensor, inputs: Tensor, labels: Tensor) -> Tensor:
        """`[d]`, for one chunk."""


class GeneralClipper(ChunkedClipper):
    """Runs any module and loss on each row alone: mapped over the rows, or else in a loop."""

    def __init__(self, oracle: NetworkOracle, clip: float) -> None:
        super().__init__(oracle, clip)
        model = oracle.model
        # The trial uses no real row, so the choice says nothing about the data.
        inputs = torch.zeros(2, *model.shape, dtype=model.input_dtype, device=model.device)
        labels = torch.zeros_like(oracle.shares.targets(np.zeros(2, np.int64)))
        self._gradients = self._mapped
        try:
            with warnings.catch_warnings(action="error"):
                self._mapped(model.start, inputs, labels)
        except Exception:  # such as a recurrent layer, or control flow that depends on the data
            self._gradients = self._looped

    def clipped_sum(self, point: Tensor, inputs: Tensor, labels: Tensor) -> Tensor:
        pieces = self._gradients(point, inputs, labels)
        squares = torch.stack([row_squares(piece) for piece in pieces]).sum(dim=0)
        if not squares.isfinite().all():
            pieces = [piece.nan_to_num() for piece in pieces]
        factors = clip_factors(squares, self.clip)
        return torch.cat([factors @ piece for piece in pieces])

    def _mapped(self, point: Tensor, inputs: Tensor, labels: Tensor) -> list[Tensor]:
        """`[b, size]` pieces of the rows' gradients, in the order of a point."""
        model = self.oracle.model
        module = model.in_mode(True)

        def loss(weights: dict[str, Tensor], row: Tensor, label: Tensor) -> Tensor:
            outputs = functional_call(module, weights, row[None])
            return self.oracle.loss.values(outputs[None], label[None, None]).sum()

        per_row = torch.vmap(torch.func.grad(loss), (None, 0, 0), randomness="different")
        with seeded(secrets.randbits(63), model.device):
            gradients = per_row(model.split(point), inputs, labels)
        return [gradient.reshape(len(inputs), -1) for gradient in gradients.values()]

    def _looped(self, point: Tensor, inputs: Tensor, labels: Tensor) -> list[Tensor]:
        out = empty(point, len(inputs), len(point))
        work = Pass(
            len(inputs),
            lambda part: inputs[part, None],
            lambda outputs, part: self.oracle.loss.slopes(outputs, labels[part, None]),
            np.array([secrets.randbits(63) for _ in inputs]),
        )
        # A module may change its weights as it reads a row, so each row gets a copy of its own.
        Looped(self.oracle.model).gradients(point.repeat(len(inputs), 1), work, out)
        return [out]
