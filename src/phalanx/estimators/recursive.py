"""Estimators that correct their last result by a gradient difference on one batch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from phalanx.core.random import Key
from phalanx.estimators.base import Estimator, Step


@dataclass(frozen=True)
class Page(Estimator):
    """The full gradient with probability `p`; otherwise the last estimate plus an increment.

    With no batch size, the increment uses all rows (Li et al., 2021).
    """

    batch_size: int | None
    p: float
    importance: bool = False

    def refreshes(self, key: Key, round: int) -> bool:
        return round == 0 or key.uniform("coin", round) < self.p

    def increment(self, step: Step, points: Tensor, previous: Tensor) -> Tensor:
        """An unbiased estimate of how each party's gradient changed from `previous`."""
        if self.batch_size is None:
            return step.full_gradients(points).sub_(step.full_gradients(previous))
        return step.oracle.differences(
            points, previous, step.draw(self.batch_size, self.importance)
        )

    def estimate(self, step: Step, points: Tensor) -> Tensor:
        previous = step.previous(points)
        if step.refresh:
            estimate = step.full_gradients(points)
        else:
            old = step.memory.get("estimate", lambda: step.full_gradients(previous))
            estimate = self.increment(step, points, previous).add_(old)
        step.memory.set("estimate", estimate)
        return estimate


@dataclass(frozen=True)
class Storm(Estimator):
    """`v = g(x) + (1 - weight) * (v - g(previous x))`, both gradients on one batch.

    `v` starts at the first gradient (Cutkosky and Orabona, 2019). With no batch size, gradients
    use all rows.
    """

    batch_size: int | None
    weight: float | Tensor
    """A number, or `[d]` numbers."""

    def estimate(self, step: Step, points: Tensor) -> Tensor:
        previous = step.previous(points)
        if self.batch_size is None:
            fresh, before = step.full_gradients(points), step.full_gradients(previous)
        else:
            fresh, before = step.oracle.gradient_pair(points, previous, step.draw(self.batch_size))
        old = step.memory.get("estimate", lambda: before)
        if isinstance(self.weight, Tensor):
            estimate = fresh.addcmul_(torch.sub(old, before), 1 - self.weight)
        else:
            estimate = fresh.add_(torch.sub(old, before), alpha=1 - self.weight)
        step.memory.set("estimate", estimate)
        return estimate
