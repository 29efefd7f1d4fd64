"""Federated minimax: descent on the model and ascent on the objective's maximised block."""

import math
from dataclasses import replace
from typing import Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from phalanx.core.errors import InputError
from phalanx.core.facts import Facts
from phalanx.core.parts import Trait
from phalanx.core.settings import Decay
from phalanx.estimators.base import Estimator
from phalanx.estimators.minibatch import Minibatch, Momentum
from phalanx.estimators.recursive import Storm
from phalanx.methods.conditional import RecursiveMethod
from phalanx.methods.fedavg import control_variates
from phalanx.methods.local import LocalMethod
from phalanx.objectives.base import Space
from phalanx.objectives.saddle import Saddle
from phalanx.protocols.base import Protocol
from phalanx.protocols.gossip.serverless import ServerlessMethod
from phalanx.protocols.local.corrections import Correction
from phalanx.protocols.local.descent import Descent
from phalanx.protocols.local.saddle import DualServerStep, Snapshot, Stages
from phalanx.protocols.method import Method
from phalanx.protocols.plan import Plan


class SaddleMethod(Method):
    """A method with a step size of its own for the maximised block."""

    default_objective = "auroc"

    dual_lr: PositiveFloat | Literal["auto"] = "auto"
    """The step size of the maximised block. `auto` is the objective's own multiple of `lr`."""

    def offers(self) -> frozenset[Trait]:
        return super().offers() | {Trait.DUAL_STEP}

    def needs(self) -> frozenset[Trait]:
        return super().needs() | {Trait.SADDLE}

    def check(self, plan: Plan) -> None:
        super().check(plan)
        if _saddle(plan).shares_dual:
            return
        for key in ("dual_lr", "dual_momentum", "dual_server_lr", "snapshot_every"):
            field = type(self).model_fields.get(key)
            if field is not None and getattr(self, key) != field.default:
                raise InputError(
                    f"method.{key} does not apply: {plan.objective.label} maximises within each "
                    "batch, and shares no variables"
                )

    def resolve(self, plan: Plan, facts: Facts) -> Self:
        resolved, objective = super().resolve(plan, facts), _saddle(plan)
        if self.dual_lr != "auto" or not objective.shares_dual:
            return resolved
        return resolved.replace(dual_lr=resolved.step_size * objective.dual_ratio)

    @property
    def dual_step_size(self) -> float | None:
        """`dual_lr` once resolved, if there is a block for it."""
        return None if self.dual_lr == "auto" else self.dual_lr


def _saddle(plan: Plan) -> Saddle:
    assert isinstance(plan.objective, Saddle)
    return plan.objective


class LocalSgda(SaddleMethod, LocalMethod):
    """Simultaneous descent and ascent steps, then an average (Deng and Mahdavi, 2021)."""

    name = "local-sgda"

    def descent(self, plan: Plan, space: Space) -> Descent:
        return replace(super().descent(plan, space), ascent_lr=self.dual_step_size)


class LocalSgdaPlus(LocalSgda):
    """Local SGDA whose ascent sees a snapshot of the model (Deng and Mahdavi, 2021).

    That gives the maximised block a fixed problem for a while, which it needs when the objective
    is only concave in it.
    """

    name = "local-sgda-plus"
    default_objective = "worst-class"

    snapshot_every: PositiveInt = 1
    """Rounds between snapshots."""

    def corrections(self, plan: Plan, space: Space) -> tuple[Correction, ...]:
        return () if space.ascending is None else (Snapshot(space.ascending, self.snapshot_every),)


class FedSgdaPlus(LocalSgdaPlus):
    """Local SGDA+ with step sizes at the coordinator too (Wu et al., 2023).

    `method.server.lr` multiplies the aggregate update. At 1, this is Local SGDA+.
    """

    name = "fedsgda-plus"

    dual_server_lr: PositiveFloat | None = None
    """A plain server step for the maximised block. Default: it follows `method.server`."""

    def protocol(self, plan: Plan, space: Space) -> Protocol:
        if self.dual_server_lr is None:
            return super().protocol(plan, space)
        return DualServerStep(**self.shared(plan, space), dual_server_lr=self.dual_server_lr)


class MomentumLocalSgda(RecursiveMethod, LocalSgda):
    """Local SGDA with momentum, which an exchange averages too (Sharma et al., 2022)."""

    name = "momentum-local-sgda"
    averages_estimate = True

    def estimator(self) -> Estimator:
        return self.started(Momentum(Minibatch(self.batch_size), self.momentum))


class FedSgdaM(RecursiveMethod, LocalSgda):
    """Local SGDA with variance reduction on both blocks (Wu et al., 2023).

    `u = gradient(z) + momentum * (u - gradient(previous z))`, with both gradients on one batch.
    An exchange averages `z` and `u`, but each party keeps its own previous `z`.
    """

    name = "fedsgda-m"
    averages_estimate = True

    dual_momentum: Decay | None = None
    """The same for the maximised block. Default: `momentum`."""

    def descent(self, plan: Plan, space: Space) -> Descent:
        weight: float | torch.Tensor = 1 - self.momentum
        if self.dual_momentum is not None:
            weight = torch.full_like(space.start, 1 - self.momentum)
            weight[space.ascending] = 1 - self.dual_momentum
        estimator = self.started(Storm(self.batch_size, weight))
        return replace(super().descent(plan, space), estimator=estimator)


class CodaPlus(LocalSgda):
    """Stages of Local SGDA, each pulled towards its starting model (Yuan et al., 2021)."""

    name = "coda-plus"

    proximal: NonNegativeFloat = 0.002
    """The model's gradient gains `proximal * (x - x at the stage's start)`."""
    stage_rounds: PositiveInt | None = None
    """Rounds in a stage. Default: a third of the run."""
    stage_decay: float = Field(3.0, ge=1)
    """What each new stage divides both step sizes by."""

    def corrections(self, plan: Plan, space: Space) -> tuple[Correction, ...]:
        descending = slice(None if space.ascending is None else space.ascending.start)
        rounds = self.stage_rounds or max(math.ceil(plan.rounds / 3), 1)
        return (Stages(descending, rounds, self.proximal, self.stage_decay),)


class Codasca(CodaPlus):
    """CODA+ with control variates on both blocks, which cancel local drift (Yuan et al., 2021)."""

    name = "codasca"

    def corrections(self, plan: Plan, space: Space) -> tuple[Correction, ...]:
        return (*super().corrections(plan, space), control_variates(plan))


class DCoda(SaddleMethod, ServerlessMethod):
    """Serverless descent and ascent: a step on both blocks, then mixing with the neighbours."""

    name = "d-coda"

    def protocol(self, plan: Plan, space: Space) -> Protocol:
        return self.gossip(plan, space, Minibatch(self.batch_size), dual_lr=self.dual_step_size)
