"""AUROC maximisation as a saddle problem."""

from typing import Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from phalanx.core.facts import Facts
from phalanx.data.schema import Schema
from phalanx.data.shares import Shares
from phalanx.kernels.jit import Array, Indices
from phalanx.kernels.surrogates import square_auroc
from phalanx.models.flat import FlatModel
from phalanx.objectives import outputs as scored
from phalanx.objectives.base import Space
from phalanx.objectives.oracle import Batch, Oracle
from phalanx.objectives.saddle import Saddle

_RAREST = 1e-9


class Auroc(Saddle):
    """The mean of `(1 - positive's score + negative's score)^2` over all pairs (Ying et al., 2016).

    Three more variables stand in for the pairs, so that a party needs neither the others' rows
    nor both classes. A score is the sigmoid of the model's output.
    """

    name = "auroc"

    prior: float | None = Field(None, gt=0, lt=1)
    """The share of positives over all parties. Default: a trimmed mean of the parties' shares."""

    def oracle(self, model: FlatModel, shares: Shares, schema: Schema) -> Oracle:
        return AurocOracle(model, shares, self)

    def space(self, model: FlatModel, schema: Schema) -> Space:
        scored.check_binary(self.label, schema)
        return self.space_with(model, torch.zeros(1), torch.full((2,), 0.5))

    def measure(self, oracle: Oracle, parties: Indices) -> dict[str, Array]:
        return scored.measure_classes(oracle, parties) if self.prior is None else {}

    def resolve(self, facts: Facts) -> Self:
        if self.prior is not None:
            return self
        return self.replace(prior=float(scored.class_priors(facts)[1].clip(_RAREST, 1 - _RAREST)))


class AurocOracle(scored.OutputOracle):
    """The point ends with the mean positive score a, the mean negative score b, and the dual w."""

    def __init__(self, model: FlatModel, shares: Shares, objective: Auroc) -> None:
        super().__init__(model, shares, objective)
        self.prior = objective.prior

    def terms(self, outputs: Tensor, own: Tensor, batch: Batch, part: slice) -> scored.Terms:
        assert self.prior is not None
        labels = self.shares.labels[batch.rows[part]]
        variables = np.array(own.numpy(force=True), np.float64, order="C")
        values, slopes, pulls = square_auroc(
            scored.logits_of(outputs), labels, variables, self.prior
        )
        pulls[:, 2] *= -1
        slopes_in_outputs = scored.output_slopes(slopes, outputs)
        return scored.Terms(float(values.sum()), slopes_in_outputs, torch.from_numpy(pulls))

    def smoothness(self, point: Tensor, parties: Indices) -> Array:
        """The model's part shrinks with the rarer class. A step on a or b may not exceed 1."""
        share = self.shares.party_means(self.shares.labels, parties)
        balance = np.maximum(4 * share * (1 - share), 0.1)
        model = super().smoothness(point, parties) - self.penalty.smoothness
        return np.asarray(np.maximum(balance * model / 2, 0.5) + self.penalty.smoothness)
