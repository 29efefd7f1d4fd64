"""Adversarial training: a model that classifies well when its inputs are perturbed."""

import math
from typing import Literal, Self

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from phalanx.core.errors import InputError
from phalanx.data.schema import Schema
from phalanx.data.shares import Shares
from phalanx.kernels.jit import Indices
from phalanx.kernels.noise import uniforms
from phalanx.models.flat import FlatModel
from phalanx.objectives.autograd import AutogradOracle
from phalanx.objectives.base import Space
from phalanx.objectives.batched import SAMPLED_ROWS, predictions, spaced, streams_of
from phalanx.objectives.oracle import Batch, Oracle
from phalanx.objectives.saddle import Saddle

_TEST_STEPS = 20
_TEST_ROWS = 1000


class Adversarial(Saddle):
    """Cross-entropy under the worst change of up to `epsilon` to each input (Madry et al., 2018).

    Evaluation adds `test_adversarial_accuracy`, under 20 steps of projected gradient ascent on
    each of up to 1,000 rows of a test set.
    """

    name = "adversarial"

    epsilon: PositiveFloat = 0.1
    """The largest change to any one feature, after scaling."""
    bounds: tuple[float, float] | None = None
    """The range that perturbed features stay within, such as `[0, 1]` for images."""
    perturbation: Literal["per-row", "shared"] = "per-row"
    """`per-row` perturbations are found afresh for each batch, and never leave their party. A
    `shared` one is added to every row, and is maximised and averaged beside the model."""
    steps: PositiveInt = 5
    """For `per-row`: signed gradient steps of `2.5 * epsilon / steps`, from a random start."""
    cost: NonNegativeFloat = 0.0
    """For `shared`: subtracts `cost * |perturbation|^2`."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        unused = "steps" if self.shares_dual else "cost"
        if getattr(self, unused) != type(self).model_fields[unused].default:
            raise InputError(f"objective.{unused} does not apply to a {self.perturbation} change")
        if self.bounds is not None and not self.bounds[0] < self.bounds[1]:
            raise InputError("objective.bounds must be a lower and then a higher value")
        return self

    @property
    def shares_dual(self) -> bool:
        return self.perturbation == "shared"

    def oracle(self, model: FlatModel, shares: Shares, schema: Schema) -> Oracle:
        return AdversarialOracle(model, shares, self)

    def space(self, model: FlatModel, schema: Schema) -> Space:
        if not model.input_dtype.is_floating_point:
            raise InputError(f"{self.label} perturbs the inputs, so they cannot be tokens")
        if not self.shares_dual:
            return super().space(model, schema)
        return self.space_with(model, torch.zeros(math.prod(model.shape)))

    def project(self, dual: Tensor) -> Tensor:
        return dual.clamp(-self.epsilon, self.epsilon)


class AdversarialOracle(AutogradOracle):
    """Under a shared perturbation, the point ends with it."""

    def __init__(self, model: FlatModel, shares: Shares, objective: Adversarial) -> None:
        super().__init__(model, shares, objective)
        self.objective = objective
        if objective.shares_dual:
            self.ascending = slice(model.size, None)
        else:
            self.evaluated_rows = SAMPLED_ROWS
        if objective.bounds is not None:
            low, high = shares.features.min(), shares.features.max()
            if low < objective.bounds[0] - 1e-6 or high > objective.bounds[1] + 1e-6:
                raise InputError(
                    f"the scaled features run from {low:.6g} to {high:.6g}, outside "
                    f"objective.bounds = {list(objective.bounds)}"
                )

    def values(self, points: Tensor, inputs: Tensor, batch: Batch, part: slice) -> Tensor:
        objective, labels = self.objective, self.shares.targets(batch.rows[part])
        if self.ascending is None:
            streams = streams_of(batch)[part]
            inputs = self.worst_inputs(points.detach(), inputs, labels, streams, objective.steps)
            return self.loss.values(self.forward(points, inputs), labels).mean(dim=1)
        change = points[:, self.ascending]
        inputs = self._bounded(inputs + change.view(len(inputs), 1, *inputs.shape[2:]))
        losses = self.loss.values(self.forward(points, inputs), labels).mean(dim=1)
        return losses - objective.cost * change.square().sum(dim=1)

    def worst_inputs(
        self, points: Tensor, inputs: Tensor, labels: Tensor, streams: Indices, steps: int
    ) -> Tensor:
        """Projected gradient ascent on `[c, b, ...]` inputs. Buffers and dropout sit it out."""
        module, epsilon = self.model.module, self.objective.epsilon
        low, high = self._bounded(inputs - epsilon), self._bounded(inputs + epsilon)
        start = uniforms(streams, inputs.numel() // len(inputs)).reshape(inputs.shape)
        worst = low.lerp(high, torch.from_numpy(start).to(inputs))
        training = module.training
        module.eval()
        with torch.enable_grad():
            for _ in range(steps):
                outputs = self.forward(points, worst.requires_grad_())
                # In float32, a confident row's slope would round to zero and hide its weakness.
                slopes = self.loss.slopes(outputs.detach().double(), labels)
                (ascent,) = torch.autograd.grad(outputs, worst, slopes.to(outputs))
                worst = worst.detach().add_(ascent.sign_(), alpha=2.5 * epsilon / steps)
                worst.clamp_(low, high)
        self.model.in_mode(training)
        return worst

    def _bounded(self, inputs: Tensor) -> Tensor:
        return inputs if self.objective.bounds is None else inputs.clamp(*self.objective.bounds)

    def test_means(self, point: Tensor, party: int) -> dict[str, float]:
        rows, correct = spaced(self.shares.rows_of(party), _TEST_ROWS), 0
        self.outputs(point, rows[:1])  # loads the buffers, and leaves training mode
        for chunk in self.chunks(rows):
            inputs, labels = self.inputs(chunk[None]), self.shares.targets(chunk[None])
            worst = self.worst_inputs(point[None], inputs, labels, np.array([party]), _TEST_STEPS)
            with torch.no_grad():
                correct += int((predictions(self.forward(point[None], worst)) == labels).sum())
        return {"adversarial_accuracy": correct / len(rows)}
