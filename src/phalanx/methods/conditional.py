"""Methods for objectives with an expectation inside a function, with and without a server."""

from phalanx.core.settings import Decay
from phalanx.estimators.base import Estimator
from phalanx.estimators.minibatch import Minibatch, Momentum
from phalanx.estimators.recursive import Storm
from phalanx.estimators.warm import WarmStart
from phalanx.methods.local import LocalMethod
from phalanx.objectives.base import Space
from phalanx.protocols.base import Protocol
from phalanx.protocols.gossip.serverless import ServerlessMethod
from phalanx.protocols.method import BatchSize, Method
from phalanx.protocols.plan import Plan


class RecursiveMethod(Method):
    """A method whose estimate carries over from step to step."""

    momentum: Decay = 0.9
    """The weight of the old estimate. The papers' alpha and beta are `1 - momentum`."""
    first_batch_size: BatchSize | None = None
    """Rows behind the first estimate. Default: `batch_size`."""

    def started(self, estimator: Estimator) -> Estimator:
        size = self.first_batch_size
        return estimator if size is None else WarmStart(estimator, size)


class Fcsg(LocalMethod):
    """Local steps on a conditional objective's gradient, then an average (Wu et al., 2023)."""

    name = "fcsg"
    default_objective = "invariant-logistic"


class FcsgM(RecursiveMethod, Fcsg):
    """FCSG on a moving average of the gradients, which is averaged too (Wu et al., 2023)."""

    name = "fcsg-m"
    averages_estimate = True

    def estimator(self) -> Estimator:
        return self.started(Momentum(Minibatch(self.batch_size), self.momentum))


class AccFcsgM(FcsgM):
    """FCSG with variance reduction (Wu et al., 2023).

    `u = gradient(x) + momentum * (u - gradient(previous x))`, with both gradients on the same
    rows and the same inner samples.
    """

    name = "acc-fcsg-m"

    def estimator(self) -> Estimator:
        return self.started(Storm(self.batch_size, 1 - self.momentum))


class Slate(ServerlessMethod):
    """Serverless maximisation of average precision, with gradient tracking (Wu et al., 2023).

    `v = W (v + gradient - previous gradient)`, then `x = W (x - lr * v)`.
    """

    name = "slate"
    default_objective = "auprc"
    tracks = True

    def protocol(self, plan: Plan, space: Space) -> Protocol:
        return self.gossip(plan, space, Minibatch(self.batch_size))


class SlateM(RecursiveMethod, Slate):
    """SLATE with variance reduction at each party (Wu et al., 2023).

    It tracks `u = gradient(x) + momentum * (u - gradient(previous x))` in place of the gradient.
    """

    name = "slate-m"

    def protocol(self, plan: Plan, space: Space) -> Protocol:
        return self.gossip(plan, space, self.started(Storm(self.batch_size, 1 - self.momentum)))
