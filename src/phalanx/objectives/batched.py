"""The oracle for objectives that are defined on a whole batch rather than row by row."""

import math
from abc import abstractmethod
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from phalanx.data.shares import Shares
from phalanx.kernels import sampling
from phalanx.kernels.bridge import empty
from phalanx.kernels.jit import Indices
from phalanx.models.backprop import Pass
from phalanx.models.flat import FlatModel
from phalanx.objectives import rowloss
from phalanx.objectives.base import Objective
from phalanx.objectives.network import NetworkOracle
from phalanx.objectives.oracle import Batch, Oracle
from phalanx.objectives.penalty import Penalty

SAMPLED_ROWS = 256
"""An objective with an inner sample or search is evaluated on this many of a party's rows."""


class BatchOracle(NetworkOracle):
    """A subclass says what a batch is worth; training and evaluation follow from that."""

    evaluated_rows: int | None = None

    def __init__(
        self,
        model: FlatModel,
        shares: Shares,
        objective: Objective,
        loss: rowloss.RowLoss | None = None,
    ) -> None:
        single = math.prod(model.output_shape) == 1
        loss = loss or (rowloss.LOGISTIC if single else rowloss.SOFTMAX)
        super().__init__(model, shares, loss, Penalty(model, objective.l2, objective.nonconvex))

    @abstractmethod
    def differentiate(self, points: Tensor, batch: Batch, work: Pass, out: Tensor) -> float:
        """Fill `[k, d]` `out` with gradients, penalty aside; return the sum of the values.

        `work` has the batch's plain inputs, the mode and the buffers.
        """

    def gradients(self, points: Tensor, batch: Batch) -> Tensor:
        result = empty(points, len(batch.parties), points.shape[-1])

        def fill(work: Pass) -> None:
            self.differentiate(points, batch, work, result)

        self._run(batch, fill)
        return self.penalty.add_gradient(points, result)

    def descend(self, points: Tensor, batch: Batch, lr: float) -> None:
        Oracle.descend(self, points, batch, lr)

    def evaluate(self, point: Tensor, parties: Indices) -> tuple[float, Tensor]:
        total, gradient = self.penalty.value(point), torch.zeros_like(point)
        for party, holders in self.shares.distinct(parties):
            for batch, share in self.covering(party):
                value, slope = self.assess(point, batch)
                weight = share * len(holders) / len(parties)
                total += weight * value
                gradient.add_(slope, alpha=weight)
        return total, self.penalty.add_gradient(point, gradient)

    def covering(self, party: int) -> Iterator[tuple[Batch, float]]:
        """Fixed batches and their weights, which together stand for the party's objective."""
        rows = spaced(self.shares.rows_of(party), self.evaluated_rows)
        for index, chunk in enumerate(self.chunks(rows)):
            yield Batch(np.array([party]), chunk[None], index), len(chunk) / len(rows)

    def assess(self, point: Tensor, batch: Batch) -> tuple[float, Tensor]:
        """One party's batch in evaluation mode: its value and `[d]` gradient, penalty aside."""
        work = Pass(
            1,
            lambda _: self.inputs(batch.rows),
            lambda outputs, part: self.slopes(outputs, batch, part),
            buffers=self.buffers,
            rows=batch.rows.shape[1],
        )
        gradient = empty(point, 1, len(point))
        return self.differentiate(point, batch, work, gradient), gradient[0]


def streams_of(batch: Batch, purpose: int = 1) -> Indices:
    """`[k]` random streams that go with the batch, apart from those that drew its rows."""
    return sampling.party_streams(batch.seed ^ (purpose << 48), batch.parties)


def spaced(rows: Indices, most: int | None) -> Indices:
    """At most `most` of `rows`, evenly spaced."""
    return rows if most is None or len(rows) <= most else rows[np.arange(most) * len(rows) // most]


def predictions(outputs: Tensor) -> Tensor:
    """`[c, b]` classes, from one logit or from an output for each class."""
    flat = outputs.reshape(*outputs.shape[:2], -1)
    return (flat[..., 0] > 0).long() if flat.shape[2] == 1 else flat.argmax(dim=2)
