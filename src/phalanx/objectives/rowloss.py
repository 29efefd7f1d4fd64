"""Losses of a single row, as functions of the model's outputs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from phalanx.kernels import linear


@dataclass(frozen=True)
class RowLoss:
    """Both functions take `[c, b, ...]` outputs and `[c, b, ...]` labels."""

    values: Callable[[Tensor, Tensor], Tensor]
    """`[c, b]` losses."""
    slopes: Callable[[Tensor, Tensor], Tensor]
    """Each row's loss, differentiated in that row's outputs."""
    curvature: float
    """A bound on the loss's second derivative in the outputs."""
    kernel: int | None = None
    """The loss's number in the linear kernels, if they know it."""


def _logistic_values(outputs: Tensor, labels: Tensor) -> Tensor:
    return -functional.logsigmoid(outputs.view_as(labels) * (2 * labels - 1))


def _logistic_slopes(outputs: Tensor, labels: Tensor) -> Tensor:
    return outputs.sigmoid().sub_(labels.view_as(outputs))


def _softmax_values(outputs: Tensor, labels: Tensor) -> Tensor:
    return -outputs.log_softmax(dim=-1).gather(-1, labels[..., None])[..., 0]


def _softmax_slopes(outputs: Tensor, labels: Tensor) -> Tensor:
    minus_one = outputs.new_full((), -1).expand(*labels.shape, 1)
    return outputs.softmax(dim=-1).scatter_add_(-1, labels[..., None], minus_one)


def _squared_slopes(outputs: Tensor, labels: Tensor) -> Tensor:
    return outputs - labels.view_as(outputs)


def _squared_values(outputs: Tensor, labels: Tensor) -> Tensor:
    return _squared_slopes(outputs, labels).square().view(*labels.shape[:2], -1).sum(dim=-1) / 2


LOGISTIC = RowLoss(_logistic_values, _logistic_slopes, 0.25, linear.LOGISTIC)
SOFTMAX = RowLoss(_softmax_values, _softmax_slopes, 0.5, linear.SOFTMAX)
SQUARED = RowLoss(_squared_values, _squared_slopes, 1.0, linear.SQUARED)


def from_function(function: Callable[[Tensor, Tensor], Tensor]) -> RowLoss:
    """The user's `function(outputs, labels)`, which gives a batch's mean loss or one per row."""

    def values(outputs: Tensor, labels: Tensor) -> Tensor:
        means = [function(*pair).mean() for pair in zip(outputs, labels, strict=True)]
        return torch.stack(means)[:, None].expand(outputs.shape[:2])

    def slopes(outputs: Tensor, labels: Tensor) -> Tensor:
        with torch.enable_grad():
            outputs = outputs.detach().requires_grad_()
            return torch.autograd.grad(values(outputs, labels).sum(), outputs)[0]

    # The curvature of the mean squared error, the sharpest of the usual losses.
    return RowLoss(values, slopes, 2.0)
