"""Estimators that take one batch gradient per step."""

from dataclasses import dataclass

from torch import Tensor

from phalanx.core.random import Key
from phalanx.estimators.base import Estimator, Step
from phalanx.kernels.rows import mix


@dataclass(frozen=True)
class Minibatch(Estimator):
    """The gradient on a fresh batch; with no batch size, on all rows."""

    batch_size: int | None

    def estimate(self, step: Step, points: Tensor) -> Tensor:
        if self.batch_size is None:
            return step.full_gradients(points)
        return step.oracle.gradients(points, step.draw(self.batch_size))


@dataclass(frozen=True)
class Momentum(Estimator):
    """`v = decay * v + (1 - decay) * g`, where `g` comes from `inner`.

    `v` starts at the first `g`, or at zero.
    """

    inner: Estimator
    decay: float
    from_zero: bool = False

    def estimate(self, step: Step, points: Tensor) -> Tensor:
        fresh = self.inner.estimate(step, points)
        old = step.memory.get("estimate", lambda: fresh * (not self.from_zero))
        estimate = mix(fresh, 1 - self.decay, old, self.decay)
        step.memory.set("estimate", estimate)
        return estimate

    def refreshes(self, key: Key, round: int) -> bool:
        return self.inner.refreshes(key, round)
