"""Estimators that start again from a full gradient after a set number of steps."""

from dataclasses import dataclass

from torch import Tensor

from phalanx.core.random import Key
from phalanx.estimators.base import Estimator, Step
from phalanx.estimators.recursive import Page
from phalanx.kernels.rows import mix


@dataclass(frozen=True)
class Sarah(Page):
    """PAGE's recursion, restarted every `1 / p` rounds exactly (Nguyen et al., 2017)."""

    def refreshes(self, key: Key, round: int) -> bool:
        return round % int(1 / self.p + 0.5) == 0


@dataclass(frozen=True)
class Svrg(Estimator):
    """The full gradient at an anchor, plus a batch's difference between the point and the anchor.

    The anchor moves to the point every `period` rounds (Johnson and Zhang, 2013), or, if
    `loopless`, by a coin that comes up as often.
    """

    batch_size: int
    period: int
    loopless: bool = False

    def refreshes(self, key: Key, round: int) -> bool:
        if self.loopless:
            return round == 0 or key.uniform("coin", round) < 1 / self.period
        return round % self.period == 0

    def estimate(self, step: Step, points: Tensor) -> Tensor:
        memory = step.memory
        if step.refresh:
            anchor, exact = points, step.full_gradients(points)
        else:
            anchor = memory.get("anchor", lambda: points)
            exact = memory.get("anchor_gradient", lambda: step.full_gradients(points))
        if step.refresh or len(memory.lacking("anchor")):
            memory.set("anchor", anchor)
            memory.set("anchor_gradient", exact)
        if step.refresh:
            return exact
        difference = step.oracle.differences(points, anchor, step.draw(self.batch_size))
        return mix(difference, 1.0, exact, 1.0)
