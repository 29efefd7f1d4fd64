"""Average-precision maximisation as a conditional problem."""

from collections.abc import Iterator

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from phalanx.data.schema import Schema
from phalanx.data.shares import Shares
from phalanx.kernels import sampling
from phalanx.kernels.jit import Array, Indices
from phalanx.kernels.surrogates import hinge_precision
from phalanx.models.flat import FlatModel
from phalanx.objectives import outputs as scored
from phalanx.objectives.base import Objective, Space
from phalanx.objectives.oracle import Batch, Oracle


class Auprc(Objective):
    """Minus a smooth average precision, each party ranking its own rows (Wu et al., 2023).

    For each positive, the anchor, it is the share of positives among the rows that score above
    or near it. Every batch starts with anchors, so none lacks a positive. A party with no
    positives at all has nothing to rank, and its gradient is that of the penalty alone.
    """

    name = "auprc"

    margin: float = Field(0.1, ge=0.001, le=10)
    """How far below an anchor's score, in (0, 1), a row still counts."""
    positives: PositiveInt | None = None
    """Anchors in each batch; its other rows, at least one, come from all of the party's.
    Default: a tenth of the batch, and at least one."""
    rank_anchors: bool = True
    """Whether anchors are ranked among the whole batch, or only among its other rows. The latter
    gives no gradient when those hold no positive."""

    def oracle(self, model: FlatModel, shares: Shares, schema: Schema) -> Oracle:
        return AuprcOracle(model, shares, self)

    def space(self, model: FlatModel, schema: Schema) -> Space:
        scored.check_binary(self.label, schema)
        return super().space(model, schema)


class AuprcOracle(scored.OutputOracle):
    """A batch's `extra` is how many rows may be anchors, and the first row that is ranked."""

    def __init__(self, model: FlatModel, shares: Shares, objective: Auprc) -> None:
        super().__init__(model, shares, objective)
        self.objective = objective
        positives = np.flatnonzero(shares.labels)
        self._starts = np.searchsorted(positives, shares.starts)
        self._counts = np.searchsorted(positives, shares.starts + shares.counts) - self._starts
        # The spare entry is drawn, and then discarded, by parties that have no positives.
        self._positives = np.append(positives, 0)

    def draw(self, parties: Indices, size: int, seed: int, importance: bool = False) -> Batch:
        anchors = self.objective.positives or max(round(size / 10), 1)
        batch = super().draw(parties, max(size, anchors + 1), seed)
        picks = sampling.uniform_rows(seed, parties, self._starts, self._counts, anchors)
        found = self._counts[parties, None] > 0
        np.copyto(batch.rows[:, :anchors], self._positives[picks], where=found)
        batch.extra = anchors, 0 if self.objective.rank_anchors else anchors
        return batch

    def terms(self, outputs: Tensor, own: Tensor, batch: Batch, part: slice) -> scored.Terms:
        logits, labels = scored.logits_of(outputs), self.shares.labels[batch.rows[part]]
        anchors, first = batch.extra
        values, slopes = hinge_precision(
            logits, labels, logits.argsort(), anchors, first, self.objective.margin
        )
        return scored.Terms(float(values.sum()), scored.output_slopes(slopes, outputs))

    def covering(self, party: int) -> Iterator[tuple[Batch, float]]:
        rows = self.shares.rows_of(party)
        yield Batch(np.array([party]), rows[None], 0, extra=(len(rows), 0)), 1.0

    def assess(self, point: Tensor, batch: Batch) -> tuple[float, Tensor]:
        """All rows are ranked together, so a large share takes two passes, each in chunks."""
        chunks = self.chunks(batch.rows[0])
        if len(chunks) == 1 or (self.model.is_linear and point.is_cpu):
            return super().assess(point, batch)
        outputs = self.outputs(point, batch.rows[0])[None]
        value, slopes, _ = self.terms(outputs, point[None, :0], batch, slice(None))
        pieces = iter(slopes.split([len(rows) for rows in chunks], dim=1))
        gradient = torch.zeros_like(point)
        for rows in chunks:
            gradient += self._pull_back(point, rows, lambda *_: next(pieces))
        return value, gradient

    def smoothness(self, point: Tensor, parties: Indices) -> Array:
        """The hinge bends more as the margin narrows, and a score's slope is at most 1/4."""
        model = super().smoothness(point, parties) - self.penalty.smoothness
        return np.asarray(model / min(4 * self.objective.margin, 1) + self.penalty.smoothness)
