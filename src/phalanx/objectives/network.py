"""A mean loss over rows, for any module on any device."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from phalanx.data.shares import Shares
from phalanx.kernels import sampling
from phalanx.kernels.bridge import empty
from phalanx.kernels.jit import Array, Indices
from phalanx.models.backprop import Pass, engine_for
from phalanx.models.flat import FlatModel
from phalanx.objectives.oracle import Batch, Oracle
from phalanx.objectives.penalty import Penalty
from phalanx.objectives.rowloss import RowLoss

_PROBED_PARTIES = 64
_PROBED_ROWS = 32
# A network sharpens as it trains, so a flat start must not buy a long step.
_LEAST_NETWORK_SMOOTHNESS = 2.5
# It sharpens further, in proportion, if its outputs have more than this far to go.
_USUAL_RESIDUAL = 5.0


class NetworkOracle(Oracle):
    """Backpropagates a row loss through the model."""

    def __init__(self, model: FlatModel, shares: Shares, loss: RowLoss, penalty: Penalty) -> None:
        super().__init__(model, shares)
        self.loss, self.penalty = loss, penalty
        self.engine = engine_for(model)

    def draw(self, parties: Indices, size: int, seed: int, importance: bool = False) -> Batch:
        if not importance:
            return super().draw(parties, size, seed)
        shares = self.shares
        rows, factors = sampling.weighted_rows(
            seed, parties, shares.starts, shares.counts, size, self._cumulative_smoothness
        )
        return Batch(parties, rows, seed, factors)

    def gradients(self, points: Tensor, batch: Batch) -> Tensor:
        result = empty(points, len(batch.parties), points.shape[-1])
        self._run(batch, lambda work: self.engine.gradients(points, work, result))
        return self.penalty.add_gradient(points, result)

    def descend(self, points: Tensor, batch: Batch, lr: float) -> None:
        if self.penalty.smoothness:
            super().descend(points, batch, lr)
        else:
            self._run(batch, lambda work: self.engine.descend(points, work, lr))

    def slopes(self, outputs: Tensor, batch: Batch, part: slice) -> Tensor:
        """The batch losses of a slice of the parties, differentiated in their outputs."""
        slopes = self.loss.slopes(outputs, self.shares.targets(batch.rows[part]))
        if batch.factors is not None:
            slopes = _weighted(slopes, batch.factors[part])
        return slopes.div(batch.rows.shape[1])

    def _run(self, batch: Batch, action: Callable[[Pass], None]) -> None:
        """Hand `action` the training pass on `batch`, and keep what it does to the buffers."""
        self.samples += batch.rows.size
        work = Pass(
            len(batch.parties),
            lambda part: self.inputs(batch.rows[part]),
            lambda outputs, part: self.slopes(outputs, batch, part),
            sampling.party_streams(batch.seed, batch.parties),
            rows=batch.rows.shape[1],
        )
        if self.buffers is None:
            action(work)
        else:
            rows = self.buffer_rows(batch.parties)
            work.buffers = self.buffers[rows]
            action(work)
            self.buffers[rows] = work.buffers

    def evaluate(self, point: Tensor, parties: Indices) -> tuple[float, Tensor]:
        rows, weights = self.row_weights(parties)
        value, gradient = self.penalty.value(point), torch.zeros_like(point)
        # Equal weights within a piece suit a user's loss, which reports only a batch's mean.
        order = np.argsort(weights, kind="stable")
        for group in np.split(order, np.flatnonzero(np.diff(weights[order])) + 1):
            for piece in self.chunks(group):
                total, slope = self.totals(point, rows[piece])
                value += weights[piece[0]] * total
                gradient.add_(slope, alpha=weights[piece[0]])
        return float(value), self.penalty.add_gradient(point, gradient)

    def totals(self, point: Tensor, rows: Indices) -> tuple[float, Tensor]:
        """The loss summed over `rows` in evaluation mode, and its `[d]` gradient."""
        labels, total = self.shares.targets(rows[None]), 0.0

        def slopes(outputs: Tensor, _: slice) -> Tensor:
            nonlocal total
            total = float(self.loss.values(outputs, labels).detach().double().sum())
            return self.loss.slopes(outputs, labels)

        gradient = self._pull_back(point, rows, slopes)
        return total, gradient

    def _pull_back(
        self, point: Tensor, rows: Indices, slopes: Callable[[Tensor, slice], Tensor]
    ) -> Tensor:
        gradient = point.new_zeros(1, len(point))
        work = Pass(1, lambda _: self.inputs(rows[None]), slopes, buffers=self.buffers)
        self.engine.gradients(point, work, gradient)
        return gradient[0]

    def smoothness(self, point: Tensor, parties: Indices) -> Array:
        """Exact for a linear model; for a network, an estimate at `point`."""
        if self.model.is_linear:
            return self.shares.party_means(self.row_smoothness, parties)
        probed = [self._sharpness(point, party) for party in parties[:_PROBED_PARTIES]]
        return np.asarray(np.resize(probed, len(parties)) + self.penalty.smoothness)

    def _sharpness(self, point: Tensor, party: int) -> float:
        """The Gauss-Newton curvature of a mean row, from random directions in the outputs."""
        rng = np.random.default_rng(party)
        rows = rng.choice(self.shares.rows_of(party), _PROBED_ROWS)

        labels, residual = self.shares.targets(rows[None]), 0.0

        def signs(outputs: Tensor, _: slice) -> Tensor:
            nonlocal residual
            if labels.is_floating_point():
                slopes = self.loss.slopes(outputs, labels)
                residual = float(slopes.square().mean().sqrt()) / self.loss.curvature
            directions = torch.from_numpy(rng.choice([-1.0, 1.0], outputs.shape)).to(outputs)
            return directions.div_(outputs.numel() ** 0.5)

        squares = [float(self._pull_back(point, rows, signs).square().sum()) for _ in range(4)]
        now = max(self.loss.curvature * float(np.mean(squares)), _LEAST_NETWORK_SMOOTHNESS)
        return now * max(residual / _USUAL_RESIDUAL, 1)

    @cached_property
    def row_smoothness(self) -> Array:
        """For a linear model, the Lipschitz constant of each stored row's gradient."""
        features = self.shares.features
        if sparse.issparse(features):
            squares = features.multiply(features).sum(axis=1)
        else:
            flat = features.reshape(len(features), -1)
            squares = np.einsum("ij,ij->i", flat, flat)
        has_bias = len(self.model.parameters) == 2
        return np.asarray(
            self.loss.curvature * (squares + has_bias) + self.penalty.smoothness, float
        )

    @cached_property
    def _cumulative_smoothness(self) -> Array:
        weights = np.resize(self.row_smoothness, len(self.shares.labels))
        # Every row keeps some chance, so that no share has zero total weight.
        return np.concatenate([[0.0], np.cumsum(weights.clip(1e-6 * weights.mean() or 1.0))])


def _weighted(slopes: Tensor, factors: Array) -> Tensor:
    shape = (*factors.shape, *[1] * (slopes.ndim - 2))
    return slopes * torch.from_numpy(factors).to(slopes).view(shape)
