"""Asynchronous methods: any party, at any time, with any amount of work."""

from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, NonNegativeFloat, PositiveInt

from phalanx.compressors.base import DENSE
from phalanx.core.errors import InputError
from phalanx.core.facts import Facts
from phalanx.core.settings import Fraction
from phalanx.methods.local import LocalSgdMethod
from phalanx.objectives.base import Space
from phalanx.protocols.base import Protocol
from phalanx.protocols.local.asynchronous import Buffered, Mixing, PerStep
from phalanx.protocols.local.corrections import Correction, Proximal
from phalanx.protocols.local.discounts import Discount, Polynomial
from phalanx.protocols.local.servers import PlainServer
from phalanx.protocols.plan import Plan

_BUFFER = 10
_PLACES_PER_ATTACKER = 3
"""Fast attackers can be in every buffer, where a bare majority would leave a rule no margin."""


class AsynchronousMethod(LocalSgdMethod):
    """A method whose coordinator steps as soon as it holds `cohort` updates, however stale."""

    asynchronous = True

    cohort: PositiveInt | None = None
    """The buffer: how many parties' updates make a round. Default: half the parties, up to 10,
    but at least three for each one that `parties.byzantine` tolerates."""

    def cohort_size(self, parties: int) -> int:
        return self.cohort or min(-(-parties // 2), _BUFFER)

    def inputs(self, plan: Plan) -> int:
        count, byzantine = plan.parties.count, plan.parties.byzantine
        safe = max(_PLACES_PER_ATTACKER * byzantine, plan.aggregator.least_inputs(byzantine))
        return self.cohort or max(self.cohort_size(count), min(safe, count))

    def resolve(self, plan: Plan, facts: Facts) -> Self:
        server, buffer = self.server, self.inputs(plan)
        if not server.adaptive and "lr" not in server.model_fields_set:
            # On a network there is no clock, and everyone works at once.
            clock = getattr(plan, "clock", None)
            at_work = plan.parties.count if clock is None else clock.concurrency
            server = server.replace(lr=self.automatic_server_lr(at_work / buffer - 1, facts))
        return super().resolve(plan, facts).replace(cohort=buffer, server=server)

    def automatic_server_lr(self, staleness: float, facts: Facts) -> float:
        """The step at which all the updates in flight together move the model by one.

        They all correct the same error, so a much longer step overshoots and oscillates.
        """
        return 1 / (1 + staleness)

    @classmethod
    def _unknown(cls, key: str) -> str:
        if key in ("buffer", "buffer_size"):
            return f"unknown key method.{key}: the buffer's size is method.cohort"
        return super()._unknown(key)


class ClientCentric(AsynchronousMethod):
    """Parties send their update divided by their own number of steps."""

    def protocol(self, plan: Plan, space: Space) -> Protocol:
        return PerStep(**self.shared(plan, space))

    def automatic_server_lr(self, staleness: float, facts: Facts) -> float:
        steps = self.workload().typical(facts.typical("rows"))
        return steps * super().automatic_server_lr(staleness, facts)


class AutonomousFedGm(ClientCentric):
    """FedGM for parties that come and go as they like (Sun et al., 2024).

    Updates are divided by their `K` steps, so `server.lr = K` matches FedGM's `server.lr = 1`.
    """

    name = "autonomous-fedgm"
    default_server = "fedgm"


class CcFedAdagrad(ClientCentric):
    """Client-centric updates, with Adagrad at the coordinator (Sun et al., 2025)."""

    name = "cc-fedadagrad"
    default_server = "adagrad"


class CcFedAdam(ClientCentric):
    """Client-centric updates, with Adam at the coordinator (Sun et al., 2025)."""

    name = "cc-fedadam"
    default_server = "adam"


class CcFedAms(ClientCentric):
    """Client-centric updates, with AMSGrad at the coordinator (Sun et al., 2025)."""

    name = "cc-fedams"
    default_server = "amsgrad"


class FedBuff(AsynchronousMethod):
    """Buffered updates, discounted for staleness but not normalised (Nguyen et al., 2022)."""

    name = "fedbuff"

    discount: Annotated[Discount, BeforeValidator(Discount.make)] = Polynomial()
    """The weight of a stale update: `polynomial`, `hinge` or `none`."""

    def protocol(self, plan: Plan, space: Space) -> Protocol:
        return Buffered(**self.shared(plan, space), discount=self.discount)

    def automatic_server_lr(self, staleness: float, facts: Facts) -> float:
        weight = float(self.discount.weights(np.array([staleness]))[0])
        return min(super().automatic_server_lr(staleness, facts) / weight, 1.0)


class FedAsync(FedBuff):
    """Each arriving model is mixed in at once (Xie, Koyejo and Gupta, 2019).

    `x = (1 - w) x + w y`, where `w` is `alpha` times the discount.
    """

    name = "fedasync"

    cohort: PositiveInt | None = None
    """How many models are mixed in together. Default: 1, or three for each party that
    `parties.byzantine` tolerates."""
    alpha: Fraction = 0.6
    """The weight of a fresh model."""
    mu: NonNegativeFloat = 0.0
    """Each local gradient gains `mu * (y - x)`."""

    def cohort_size(self, parties: int) -> int:
        return self.cohort or 1

    def corrections(self, plan: Plan, space: Space) -> tuple[Correction, ...]:
        return (Proximal(self.mu),) if self.mu else ()

    def protocol(self, plan: Plan, space: Space) -> Protocol:
        shared: dict[str, Any] = self.shared(plan, space) | {"server": PlainServer(lr=self.alpha)}
        return Mixing(**shared, discount=self.discount)

    def automatic_server_lr(self, staleness: float, facts: Facts) -> float:
        """Mixing models cannot overshoot."""
        return 1.0

    def check(self, plan: Plan) -> None:
        super().check(plan)
        if self.server.table() != PlainServer().table():
            raise InputError("fedasync has no server optimiser; set method.alpha, or use fedbuff")
        if plan.compressor is not DENSE:
            raise InputError(
                "fedasync sends whole models, which compression would ruin; fedbuff with "
                "method.cohort = 1 sends differences"
            )
