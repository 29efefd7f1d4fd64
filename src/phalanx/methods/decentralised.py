"""Serverless gradient descent, plain and robust."""

from typing import Literal

from phalanx.core.settings import Decay
from phalanx.estimators.minibatch import Minibatch, Momentum
from phalanx.objectives.base import Space
from phalanx.protocols.base import Protocol
from phalanx.protocols.gossip.serverless import ServerlessMethod
from phalanx.protocols.plan import Plan


class DPsgd(ServerlessMethod):
    """Each party mixes with its neighbours and takes a gradient step (Lian et al., 2017).

    `x = W x - lr * gradient`. Where the parties' data differ, they stay a distance apart that is
    proportional to the step size.
    """

    name = "d-psgd"

    order: Literal["mix-first", "step-first"] = "mix-first"
    """`step-first` is `x = W (x - lr * gradient)`, which keeps the parties closer together."""

    def protocol(self, plan: Plan, space: Space) -> Protocol:
        mix_first = self.order == "mix-first"
        return self.gossip(plan, space, Minibatch(self.batch_size), mix_first=mix_first)


class RobustGossip(ServerlessMethod):
    """A momentum step, then a robust mix of the models."""

    robust = True

    momentum: Decay = 0.9
    """The weight of the old vector."""

    def protocol(self, plan: Plan, space: Space) -> Protocol:
        estimator = Momentum(Minibatch(self.batch_size), self.momentum, from_zero=True)
        return self.gossip(plan, space, estimator)


class ClippedGossip(RobustGossip):
    """A momentum step, then mixing with clipped differences (He, Karimireddy and Jaggi, 2022).

    However far off a neighbour's model is, it pulls no harder than an honest one could.
    """

    name = "clipped-gossip"

    mixing: Literal["clipped"] = "clipped"


class Monna(RobustGossip):
    """A momentum step, then nearest-neighbour averaging (Farhadkhani et al., 2023).

    Each party drops the models farthest from its own, and averages the rest with its own.
    """

    name = "monna"

    mixing: Literal["nearest"] = "nearest"
