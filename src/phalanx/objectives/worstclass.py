"""Fair classification: minimise the loss of the worst class."""

from typing import Self

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from phalanx.core.errors import InputError
from phalanx.core.facts import Facts
from phalanx.core.parts import Trait
from phalanx.data.schema import Schema
from phalanx.data.shares import Shares
from phalanx.kernels.jit import Array, Indices
from phalanx.models.flat import FlatModel
from phalanx.objectives import outputs as scored
from phalanx.objectives.base import Space
from phalanx.objectives.oracle import Batch, Oracle
from phalanx.objectives.saddle import Saddle, onto_simplex


class WorstClass(Saddle):
    """The classes' mean cross-entropies, under the worst weights that sum to one.

    A row counts in inverse proportion to its class's share of everyone's rows. So the gradient
    is unbiased even when a class is missing from most batches, or from most parties.
    """

    name = "worst-class"
    default_method = "fedsgda-plus"
    dual_ratio = 0.02

    priors: tuple[NonNegativeFloat, ...] | None = None
    """Each class's share of the rows, in sorted order of the labels. Default: a trimmed mean of
    the parties' shares."""

    def needs(self) -> frozenset[Trait]:
        return frozenset({Trait.DUAL_STEP})

    def oracle(self, model: FlatModel, shares: Shares, schema: Schema) -> Oracle:
        return WorstClassOracle(model, shares, self)

    def space(self, model: FlatModel, schema: Schema) -> Space:
        classes, priors = schema.class_count, self.priors
        if priors is not None and (len(priors) != classes or abs(sum(priors) - 1) > 0.01):
            raise InputError(f"objective.priors must be {classes} shares that sum to 1")
        return self.space_with(model, torch.zeros(classes))

    def project(self, dual: Tensor) -> Tensor:
        return onto_simplex(dual)

    def measure(self, oracle: Oracle, parties: Indices) -> dict[str, Array]:
        return scored.measure_classes(oracle, parties) if self.priors is None else {}

    def resolve(self, facts: Facts) -> Self:
        return self if self.priors else self.replace(priors=scored.class_priors(facts).tolist())


class WorstClassOracle(scored.OutputOracle):
    """The point ends with a weight for each class."""

    def __init__(self, model: FlatModel, shares: Shares, objective: WorstClass) -> None:
        super().__init__(model, shares, objective)
        rarities = [1 / prior if prior else 0.0 for prior in objective.priors or ()]
        self._rarities = model.start.new_tensor(rarities)

    def terms(self, outputs: Tensor, own: Tensor, batch: Batch, part: slice) -> scored.Terms:
        labels = self.shares.targets(batch.rows[part])
        rarities = self._rarities / labels.shape[1]
        losses = own.new_zeros(own.shape).scatter_add_(1, labels, self.loss.values(outputs, labels))
        losses *= rarities
        weights = (own * rarities).gather(1, labels)
        slopes = self.loss.slopes(outputs, labels)
        slopes *= weights if slopes.ndim == 2 else weights[..., None]
        return scored.Terms(float((own * losses).sum()), slopes, losses.neg_())
