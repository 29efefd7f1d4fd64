"""FedAvg, and the synchronous methods that change its local or its server step."""

from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat

from phalanx.compressors.base import DENSE
from phalanx.core import limits
from phalanx.core.errors import InputError
from phalanx.core.facts import Facts
from phalanx.core.settings import Decay
from phalanx.methods.local import LocalSgdMethod
from phalanx.objectives.base import Space
from phalanx.protocols.base import Protocol
from phalanx.protocols.local.corrections import ControlVariates, Correction, Proximal
from phalanx.protocols.local.descent import Descent
from phalanx.protocols.local.nova import Normalised
from phalanx.protocols.plan import Plan


class FedAvg(LocalSgdMethod):
    """Local SGD, then an average (McMahan et al., 2017).

    Each party of the cohort walks from `x` to `y` and sends `x - y`. With the default server,
    the new model is the aggregate of the `y`.
    """

    name = "fedavg"

    local_momentum: Decay = 0.0
    """Heavy-ball momentum in the local steps, as in `torch.optim.SGD`. It restarts each round."""
    weights: Literal["equal", "rows"] = "equal"
    """`rows` weighs each party by the rows it claims. Only the plain mean allows that."""
    weight_cap: float = Field(10.0, ge=1)
    """No party's weight exceeds this multiple of the median party's."""

    def descent(self, plan: Plan, space: Space) -> Descent:
        return replace(super().descent(plan, space), momentum=self.local_momentum)

    def shared(self, plan: Plan, space: Space) -> dict[str, Any]:
        cap = self.weight_cap if self.weights == "rows" else None
        return super().shared(plan, space) | {"weight_cap": cap}

    def check(self, plan: Plan) -> None:
        super().check(plan)
        if self.weights == "rows" and plan.aggregator.robust:
            raise InputError(
                f'method.weights = "rows" would let a party outvote {plan.aggregator.label} by '
                'claiming more rows; set it to "equal"'
            )
        if self.weights == "equal" and self.weight_cap != FedAvg.model_fields["weight_cap"].default:
            raise InputError('method.weight_cap needs method.weights = "rows"')


class FedProx(FedAvg):
    """FedAvg with a pull back to the model received (Li et al., 2020)."""

    name = "fedprox"

    mu: NonNegativeFloat = 0.01
    """Each local gradient gains `mu * (y - x)`."""

    def corrections(self, plan: Plan, space: Space) -> tuple[Correction, ...]:
        return (Proximal(self.mu),) if self.mu else ()


class FedNova(FedProx):
    """Averages updates per step, so unequal work does not bias the model (Wang et al., 2020).

    It differs from FedAvg only with `local_epochs` or `fewest_steps`.
    """

    name = "fednova"

    mu: NonNegativeFloat = 0.0
    """Each local gradient gains `mu * (y - x)`."""

    def protocol(self, plan: Plan, space: Space) -> Protocol:
        return Normalised(**self.shared(plan, space), proximal=self.mu)

    def check(self, plan: Plan) -> None:
        super().check(plan)
        if self.mu and self.local_momentum:
            raise InputError("fednova takes either method.mu or method.local_momentum, not both")


class Scaffold(LocalSgdMethod):
    """Control variates cancel the drift of local steps (Karimireddy et al., 2020).

    Each local gradient gains `c - c_i`: everyone's mean gradient less the party's own, as of
    their last rounds. Each party stores one vector, and messages are twice as long.
    """

    name = "scaffold"

    def corrections(self, plan: Plan, space: Space) -> tuple[Correction, ...]:
        return (control_variates(plan),)

    def resolve(self, plan: Plan, facts: Facts) -> Self:
        stored = facts.count * facts.size * plan.torch_dtype.itemsize
        if stored > limits.ROUND_BYTES:
            raise InputError(
                f"scaffold keeps a vector for each party, {stored / 2**30:,.0f} GiB in all, above "
                f"the limit of {limits.ROUND_BYTES // 2**30} GiB; fedavg and fedprox keep none"
            )
        return super().resolve(plan, facts)


def control_variates(plan: Plan) -> ControlVariates:
    """The form of SCAFFOLD's correction that suits the plan's aggregator and compressor."""
    return ControlVariates(exact=plan.compressor is DENSE and not plan.aggregator.robust)


class FedAvgM(FedAvg):
    """FedAvg with momentum at the coordinator (Hsu, Qi and Brown, 2019)."""

    name = "fedavgm"
    default_server = "momentum"


class FedGm(FedAvg):
    """FedAvg with general momentum at the coordinator (Sun et al., 2024).

    `method.server = "multistage"` gives the paper's schedule.
    """

    name = "fedgm"
    default_server = "fedgm"


class FedAdagrad(FedAvg):
    """FedAvg with Adagrad at the coordinator (Reddi et al., 2021)."""

    name = "fedadagrad"
    default_server = "adagrad"


class FedAdam(FedAvg):
    """FedAvg with Adam at the coordinator (Reddi et al., 2021)."""

    name = "fedadam"
    default_server = "adam"


class FedAms(FedAvg):
    """FedAvg with AMSGrad at the coordinator (Wang, Lin and Chen, 2022)."""

    name = "fedams"
    default_server = "amsgrad"


class FedYogi(FedAvg):
    """FedAvg with Yogi at the coordinator (Reddi et al., 2021)."""

    name = "fedyogi"
    default_server = "yogi"
