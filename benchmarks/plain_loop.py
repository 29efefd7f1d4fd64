"""SLATE, SLATE-M, Acc-FCSG-M and FedSGDA-M as one would first write them: a loop over parties."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

Rows = tuple[Tensor, Tensor]
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Of a batch's scores and labels, and of the objective's own variables."""


def precision_loss(anchors: int, margin: float) -> Loss:
    def loss(scores: Tensor, labels: Tensor, _: Tensor) -> Tensor:
        hinge = (margin - scores[:anchors, None] + scores).relu().square()
        return -(hinge @ labels / hinge.sum(dim=1)).mean()

    return loss


def auroc_loss(prior: float) -> Loss:
    def loss(scores: Tensor, labels: Tensor, own: Tensor) -> Tensor:
        a, b, w = own
        positive = (1 - prior) * ((scores - a).square() - 2 * (1 + w) * scores)
        negative = prior * ((scores - b).square() + 2 * (1 + w) * scores)
        return torch.lerp(negative, positive, labels).mean() - prior * (1 - prior) * w * w

    return loss


class Loop:
    """Each party holds a flat vector: a ReLU network's weights, then the objective's variables.

    With `local_steps`, the parties average that often. Otherwise they gossip on a ring, with
    tracking. With `momentum`, they use the STORM estimator.
    """

    def __init__(
        self,
        start: Tensor,
        widths: Sequence[int],
        parties: int,
        loss: Loss,
        lr: float,
        momentum: float | None = None,
        local_steps: int | None = None,
    ) -> None:
        self.loss, self.lr, self.momentum, self.local_steps = loss, lr, momentum, local_steps
        sizes = [n for before, after in pairwise(widths) for n in (before * after, after)]
        self.sizes = [*sizes, len(start) - sum(sizes)]
        self.points = self.previous = [start] * parties
        self.estimates = self.trackers = [torch.zeros_like(start)] * parties
        self.steps = 0

    def gradient(self, point: Tensor, batch: Rows) -> Tensor:
        *layers, own = leaves = [piece.requires_grad_() for piece in point.split(self.sizes)]
        values = batch[0]
        for index, (weight, bias) in enumerate(zip(layers[::2], layers[1::2], strict=True)):
            inputs = values.relu() if index else values
            values = functional.linear(inputs, weight.view(len(bias), -1), bias)
        loss = self.loss(values.squeeze(1).sigmoid(), batch[1], own)
        gradient = torch.cat(torch.autograd.grad(loss, leaves, materialize_grads=True))
        if len(own):
            gradient[-1] *= -1
        return gradient

    def step(self, batches: Sequence[Rows]) -> None:
        fresh = [self.gradient(*pair) for pair in zip(self.points, batches, strict=True)]
        if self.momentum is not None and self.steps:
            for i, batch in enumerate(batches):
                gap = self.estimates[i] - self.gradient(self.previous[i], batch)
                fresh[i].add_(gap, alpha=self.momentum)
        directions = fresh
        if self.local_steps is None:
            changes = zip(self.trackers, fresh, self.estimates, strict=True)
            directions = self.trackers = _ring([v + new - old for v, new, old in changes])
        moved = [x.sub(v, alpha=self.lr) for x, v in zip(self.points, directions, strict=True)]
        self.steps += 1
        if self.local_steps is None:
            moved = _ring(moved)
        elif self.steps % self.local_steps == 0:
            moved, fresh = _average(moved), _average(fresh)
        self.previous, self.points, self.estimates = self.points, moved, fresh


def _ring(vectors: list[Tensor]) -> list[Tensor]:
    count = len(vectors)
    return [(vectors[i - 1] + vectors[i] + vectors[(i + 1) % count]) / 3 for i in range(count)]


def _average(vectors: list[Tensor]) -> list[Tensor]:
    return [torch.stack(vectors).mean(dim=0)] * len(vectors)
