"""Objectives that are a mean loss over rows."""

import copy
import math
import warnings
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from phalanx.core.errors import InputError
from phalanx.core.parts import Trait
from phalanx.data.schema import Schema
from phalanx.data.shares import Shares
from phalanx.models.flat import FlatModel
from phalanx.objectives import rowloss
from phalanx.objectives.base import Objective
from phalanx.objectives.linear import LinearOracle
from phalanx.objectives.network import NetworkOracle
from phalanx.objectives.oracle import Oracle
from phalanx.objectives.penalty import Penalty

LossFunction = Callable[[Tensor, Tensor], Tensor]


class FiniteSum(Objective):
    """The mean of a loss over each party's rows."""

    @abstractmethod
    def row_loss(self, model: FlatModel, shares: Shares) -> rowloss.RowLoss:
        """The loss; refuses a model whose output does not fit the labels."""

    def offers(self) -> frozenset[Trait]:
        return frozenset(
            {Trait.FULL_GRADIENTS, Trait.UNBIASED_BATCHES, Trait.PER_EXAMPLE_GRADIENTS}
        )

    def oracle(self, model: FlatModel, shares: Shares, schema: Schema) -> Oracle:
        loss = self.row_loss(model, shares)
        fits_kernels = loss.kernel is not None and shares.labels.ndim == 1
        fast = model.is_linear and model.device.type == "cpu" and fits_kernels
        kind = LinearOracle if fast else NetworkOracle
        return kind(model, shares, loss, Penalty(model, self.l2, self.nonconvex))


class CrossEntropy(FiniteSum):
    """Logistic loss on one output, or softmax cross-entropy on one output per class."""

    name = "cross-entropy"

    def row_loss(self, model: FlatModel, shares: Shares) -> rowloss.RowLoss:
        return rowloss.LOGISTIC if math.prod(model.output_shape) == 1 else rowloss.SOFTMAX


class SquaredError(FiniteSum):
    """Least squares: half the squared difference between output and label."""

    name = "squared-error"
    task = "numbers"

    def row_loss(self, model: FlatModel, shares: Shares) -> rowloss.RowLoss:
        wanted = math.prod(shares.labels.shape[1:])
        if math.prod(model.output_shape) != wanted:
            raise InputError(
                f"the model's output has shape {model.output_shape}, but each label has "
                f"{wanted} number(s)"
            )
        return rowloss.SQUARED


class CustomLoss(FiniteSum):
    """The user's `function(outputs, labels)`. It sees the labels as they were given."""

    task = "raw"

    function: LossFunction
    reference: str | None = None

    def row_loss(self, model: FlatModel, shares: Shares) -> rowloss.RowLoss:
        if getattr(self.function, "reduction", None) == "sum":
            raise InputError('the loss must average over rows: use reduction="mean"')
        # The smallest and largest labels expose a class that the model has no output for.
        ends = shares.labels.reshape(len(shares.labels), -1)[:, 0]
        labels = shares.targets(np.array([ends.argmin(), ends.argmax()]))
        outputs = torch.linspace(0.2, 0.7, 2 * math.prod(model.output_shape)).to(model.start)
        outputs = outputs.view(2, *model.output_shape)
        own = self.function
        if isinstance(own, nn.Module):  # it may hold class weights
            own = copy.deepcopy(own).to(model.device, model.dtype)
        candidates = [own]
        if math.prod(model.output_shape) == 1 and labels.ndim == 1:
            candidates += [partial(_on_float_labels, own), partial(_on_label_column, own)]
        usable, problem = [], None
        for function in candidates:
            try:
                with warnings.catch_warnings(action="ignore"):
                    values = [function(outputs, y).mean() for y in (labels, labels.flip(0))]
            except Exception as error:
                problem = problem or error
                continue
            # `[b, 1]` outputs broadcast against `[b]` labels, and then the labels' order is lost.
            if not torch.isclose(values[0], values[1]):
                return rowloss.from_function(function)
            usable.append(function)
        if not usable:
            raise InputError(
                f"the loss cannot compare outputs of shape {model.output_shape} with these "
                f"labels: {problem}"
            )
        return rowloss.from_function(usable[0])

    @property
    def label(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return self.reference or f"<Python object {name}>"

    def table(self) -> dict[str, Any]:
        return {k: v for k, v in super().table().items() if k not in ("function", "reference")}


def _on_float_labels(loss: LossFunction, outputs: Tensor, labels: Tensor) -> Tensor:
    return loss(outputs, labels.to(outputs.dtype))


def _on_label_column(loss: LossFunction, outputs: Tensor, labels: Tensor) -> Tensor:
    return _on_float_labels(loss, outputs, labels[:, None])
