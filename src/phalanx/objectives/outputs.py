"""Objectives that are a function of the model's outputs on a batch, and of a few variables."""

import math
from abc import abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from phalanx.core.errors import InputError
from phalanx.core.facts import Facts
from phalanx.data.schema import Schema
from phalanx.kernels import linear
from phalanx.kernels.bridge import to_array, to_tensor
from phalanx.kernels.jit import Array, Indices
from phalanx.models.backprop import Pass
from phalanx.objectives.batched import BatchOracle
from phalanx.objectives.oracle import Batch, Oracle


class Terms(NamedTuple):
    """What the batches of `c` parties are worth."""

    total: float
    """The sum of their values."""
    slopes: Tensor
    """Each party's value, differentiated in its outputs."""
    own: Tensor | None = None
    """`[c, e]`: likewise in the objective's own variables, negated where they ascend."""


class OutputOracle(BatchOracle):
    """Runs on the batched engines, and on the sparse kernels for a linear model."""

    reads_stored_rows = True
    """Whether the model's inputs are the batch's rows as they are stored."""

    @abstractmethod
    def terms(self, outputs: Tensor, own: Tensor, batch: Batch, part: slice) -> Terms:
        """For a slice of the parties, with `[c, b, ...]` outputs and `[c, e]` own variables."""

    def differentiate(self, points: Tensor, batch: Batch, work: Pass, out: Tensor) -> float:
        size, total = self.model.size, 0.0
        own = points[..., size:].expand(work.count, -1)

        def slopes(outputs: Tensor, part: slice) -> Tensor:
            nonlocal total
            terms = self.terms(outputs, own[part], batch, part)
            total += terms.total
            if terms.own is not None:
                out[part, size:] = terms.own
            return terms.slopes

        if self.reads_stored_rows and self.model.is_linear and points.is_cpu:
            # The kernels take whatever follows the weight matrix for biases.
            width = None if len(self.model.parameters) == 2 else size
            weights = np.ascontiguousarray(np.atleast_2d(to_array(points))[:, :width])
            matrix, rows = self.shares.matrix, batch.rows
            outputs = linear.margins(matrix, math.prod(self.model.output_shape), rows, weights)
            coefficients = to_array(slopes(to_tensor(outputs), slice(None))) * rows.shape[1]
            target = to_array(out)[:, :width]
            target[:, :size] = 0
            gradients = np.ascontiguousarray(target)
            linear.add_row_means(matrix, rows, coefficients, gradients)
            if gradients is not target:
                target[:] = gradients
        else:
            work.slopes = slopes
            self.engine.gradients(points, work, out)
        return total


def check_binary(objective: str, schema: Schema) -> None:
    if schema.class_count > 2:
        raise InputError(
            f"{objective} ranks one class against another, but there are {schema.class_count} "
            "classes; name the positive ones in data.positive"
        )


def logits_of(outputs: Tensor) -> Array:
    """`[c, b]` float64 log-odds of the positive class, from one output or two."""
    array = outputs.numpy(force=True).reshape(*outputs.shape[:2], -1).astype(np.float64)
    return array[..., 0] if array.shape[2] == 1 else array[..., 1] - array[..., 0]


def output_slopes(slopes: Array, outputs: Tensor) -> Tensor:
    """Derivatives in `logits_of(outputs)`, as derivatives in the outputs."""
    if slopes.size != outputs.numel():
        slopes = np.stack([-slopes, slopes], axis=-1)
    return torch.from_numpy(slopes.reshape(outputs.shape)).to(outputs)


def measure_classes(oracle: Oracle, parties: Indices) -> dict[str, Array]:
    """`[k, classes]`: each class's share of each party's rows."""
    shares, classes = oracle.shares, max(math.prod(oracle.model.output_shape), 2)
    columns = [shares.party_means(shares.labels == c, parties) for c in range(classes)]
    return {"class_shares": np.stack(columns, axis=1)}


def class_priors(facts: Facts) -> Array:
    """Each class's mean share over the parties, less the tolerated number of extremes each side.

    A class that so few hold that nothing is left of it keeps its plain mean.
    """
    shares = np.sort(np.nan_to_num(facts.measured["class_shares"]).clip(0, 1), axis=0)
    cut = min(facts.byzantine, (len(shares) - 1) // 2)
    trimmed = shares[cut : len(shares) - cut].mean(axis=0)
    priors = np.where(trimmed > 0, trimmed, shares.mean(axis=0))
    return np.asarray(priors / priors.sum())
