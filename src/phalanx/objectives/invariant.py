"""Invariant logistic regression: a loss on the mean output over noisy copies of a row."""

import math

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from phalanx.core.errors import InputError
from phalanx.data.schema import Schema
from phalanx.data.shares import Shares
from phalanx.kernels import linear
from phalanx.kernels.bridge import empty, to_array
from phalanx.kernels.jit import Array, Indices
from phalanx.kernels.matrix import as_rows, densify
from phalanx.kernels.noise import normals
from phalanx.models.backprop import Pass
from phalanx.models.flat import FlatModel
from phalanx.objectives.base import Objective, Space
from phalanx.objectives.batched import SAMPLED_ROWS, streams_of
from phalanx.objectives.oracle import Batch, Oracle
from phalanx.objectives.outputs import OutputOracle, Terms
from phalanx.objectives.penalty import Penalty


class InvariantLogistic(Objective):
    """Cross-entropy of the model's mean output over Gaussian copies of a row (Hu et al., 2020).

    The mean goes inside the loss, so a finite sample of copies biases the gradient. The bias
    falls as `1 / inner_samples`.
    """

    name = "invariant-logistic"

    noise: NonNegativeFloat = 1.0
    """The standard deviation of a copy about its row, after scaling."""
    inner_samples: int = Field(10, gt=0, le=10_000)
    """Copies of each row."""
    nonconvex: NonNegativeFloat = 0.001
    """Adds `nonconvex * sum g x^2 / (1 + g x^2)` over the weights, where `g` is `sharpness`."""
    sharpness: PositiveFloat = 10.0
    """How soon the `nonconvex` penalty levels off."""

    def oracle(self, model: FlatModel, shares: Shares, schema: Schema) -> Oracle:
        return InvariantOracle(model, shares, self)

    def space(self, model: FlatModel, schema: Schema) -> Space:
        if not model.input_dtype.is_floating_point:
            raise InputError(f"{self.label} adds noise to the inputs, so they cannot be tokens")
        return super().space(model, schema)


class InvariantOracle(OutputOracle):
    """For a linear model, one copy with the noise of the mean has the same distribution."""

    reads_stored_rows = False
    evaluated_rows = SAMPLED_ROWS

    def __init__(self, model: FlatModel, shares: Shares, objective: InvariantLogistic) -> None:
        super().__init__(model, shares, objective)
        self.penalty = Penalty(model, objective.l2, objective.nonconvex, objective.sharpness)
        self.copies = 1 if model.is_linear else objective.inner_samples
        self.deviation: float = objective.noise * (self.copies / objective.inner_samples) ** 0.5

    def gradients(self, points: Tensor, batch: Batch) -> Tensor:
        """With a linear model, this is plain cross-entropy on the noisy rows, in one kernel."""
        if not (self.model.is_linear and points.is_cpu):
            return super().gradients(points, batch)
        rows, shares = batch.rows.reshape(-1), self.shares
        self.samples += len(rows)
        inputs = densify(shares.matrix, rows)
        inputs += self._noise(streams_of(batch), inputs.shape)
        outputs = math.prod(self.model.output_shape)
        problem = as_rows(inputs), shares.labels[rows], outputs, self.loss.kernel, 0.0, 0.0
        places = np.arange(len(rows)).reshape(batch.rows.shape)
        result = empty(points, len(places), points.shape[-1])
        linear.gradients(problem, places, None, to_array(points), None, to_array(result))
        return self.penalty.add_gradient(points, result)

    def _noise(self, streams: Indices, shape: tuple[int, ...]) -> Array:
        return self.deviation * normals(streams, math.prod(shape) // len(streams)).reshape(shape)

    def differentiate(self, points: Tensor, batch: Batch, work: Pass, out: Tensor) -> float:
        plain, streams = work.inputs, streams_of(batch)

        def noisy(part: slice) -> Tensor:
            inputs = plain(part)
            if self.copies > 1:
                inputs = inputs.repeat_interleave(self.copies, dim=1)
            return inputs + torch.from_numpy(self._noise(streams[part], inputs.shape)).to(inputs)

        work.inputs, work.rows = noisy, work.rows * self.copies
        return super().differentiate(points, batch, work, out)

    def terms(self, outputs: Tensor, own: Tensor, batch: Batch, part: slice) -> Terms:
        labels, copies = self.shares.targets(batch.rows[part]), self.copies
        means = outputs if copies == 1 else outputs.unflatten(1, (-1, copies)).mean(dim=2)
        slopes = self.loss.slopes(means, labels).div_(outputs.shape[1])
        total = float(self.loss.values(means, labels).sum()) / labels.shape[1]
        return Terms(total, slopes if copies == 1 else slopes.repeat_interleave(copies, dim=1))

    def chunks(self, rows: Indices) -> list[Indices]:
        size = max(len(super().chunks(rows)[0]) // self.copies, 1)
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def smoothness(self, point: Tensor, parties: Indices) -> Array:
        noise = self.deviation**2 * self.model.shape[0] if self.model.is_linear else 0
        return super().smoothness(point, parties) + self.loss.curvature * noise
