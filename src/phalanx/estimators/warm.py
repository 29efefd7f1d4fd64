"""A better first estimate for recursive estimators."""

from dataclasses import dataclass

from torch import Tensor

from phalanx.estimators.base import Estimator, Step


@dataclass(frozen=True)
class WarmStart(Estimator):
    """`inner`, but the run's first estimate is the plain gradient on a larger batch."""

    inner: Estimator
    batch_size: int

    def estimate(self, step: Step, points: Tensor) -> Tensor:
        if step.round or step.index:
            return self.inner.estimate(step, points)
        step.previous(points)
        estimate = step.oracle.gradients(points, step.draw(self.batch_size))
        step.memory.set("estimate", estimate)
        return estimate
