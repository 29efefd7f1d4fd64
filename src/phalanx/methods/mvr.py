"""Momentum with variance reduction."""

from phalanx.core.settings import Decay
from phalanx.estimators.recursive import Storm
from phalanx.objectives.base import Space
from phalanx.protocols.base import Protocol
from phalanx.protocols.central.rounds import Central
from phalanx.protocols.central.uplinks import Direct
from phalanx.protocols.method import Method
from phalanx.protocols.plan import Plan


class BrMvr(Method):
    """Each party sends a momentum that follows the model (Karimireddy, He and Jaggi, 2021).

    `v = gradient(x) + momentum * (v - gradient(previous x))`, with both gradients on one batch.
    It needs no full gradient, and some sampling noise remains.
    """

    name = "br-mvr"
    robust = True

    momentum: Decay = 0.9
    """The weight of the old vector."""

    def protocol(self, plan: Plan, space: Space) -> Protocol:
        estimator = Storm(self.batch_size, 1 - self.momentum)
        return Central(estimator, Direct(plan.compressor), self.step_size)
