"""Stochastic gradient descent, with and without momentum at the parties."""

from typing import Literal

from phalanx.core.settings import Decay
from phalanx.estimators.minibatch import Minibatch, Momentum
from phalanx.objectives.base import Space
from phalanx.protocols.base import Protocol
from phalanx.protocols.central.rounds import Central
from phalanx.protocols.central.uplinks import Direct
from phalanx.protocols.method import Method
from phalanx.protocols.plan import Plan


class Sgd(Method):
    """Each party sends a batch gradient."""

    name = "sgd"

    def protocol(self, plan: Plan, space: Space) -> Protocol:
        return Central(Minibatch(self.batch_size), Direct(plan.compressor), self.step_size)


class BrSgdm(Method):
    """Each party sends its own momentum (Karimireddy, He and Jaggi, 2021).

    `v = momentum * v + (1 - momentum) * gradient`. Averaging over time shrinks the honest
    spread in which an attacker hides, but does not remove it.
    """

    name = "br-sgdm"
    robust = True

    momentum: Decay = 0.9
    """The weight of the old vector."""
    start: Literal["zero", "gradient"] = "zero"
    """Where the momentum starts. Starting at zero also warms the step size up."""

    def protocol(self, plan: Plan, space: Space) -> Protocol:
        estimator = Momentum(Minibatch(self.batch_size), self.momentum, self.start == "zero")
        return Central(estimator, Direct(plan.compressor), self.step_size)
