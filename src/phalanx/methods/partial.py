"""Byz-VR-MARINA with partial participation."""

import math
from dataclasses import replace
from typing import Self

from pydantic import PositiveFloat, PositiveInt

from phalanx.core.errors import InputError
from phalanx.core.facts import Facts
from phalanx.kernels.jit import Array, Indices
from phalanx.methods.marina import PageMethod
from phalanx.objectives.base import Space
from phalanx.objectives.oracle import Oracle
from phalanx.protocols.base import Protocol
from phalanx.protocols.central.sampled import ClippedCohorts
from phalanx.protocols.central.uplinks import OnAggregate
from phalanx.protocols.plan import Plan
from phalanx.theory.cohorts import honest_cohorts
from phalanx.theory.constants import Constants
from phalanx.theory.robustness import c_delta
from phalanx.theory.theorems import cohorts_lr


class ByzVrMarinaPp(PageMethod):
    """Byz-VR-MARINA on sampled cohorts, with clipped increments (Malinovsky et al., 2024).

    It converges even though attackers sometimes make up a whole cohort. By default `p` is also
    at most `cohort / parties.count`.
    """

    name = "byz-vr-marina-pp"
    robust = analysed = True

    cohort: PositiveInt | None = None
    """Parties asked for an increment. Default: a fifth, but enough to outvote the tolerated."""
    full_cohort: PositiveInt | None = None
    """Parties asked for a full gradient; they must outvote the tolerated. Default: everyone."""
    clip: PositiveFloat | None = None
    """Increments are clipped at this multiple of the last step's length. Default: twice the
    data's smoothness."""

    def cohort_size(self, parties: int) -> int:
        return self.full_cohort or parties

    def small_cohort(self, plan: Plan) -> int:
        enough = plan.aggregator.least_inputs(plan.parties.byzantine)
        return self.cohort or min(max(math.ceil(plan.parties.count / 5), enough), self.inputs(plan))

    def check(self, plan: Plan) -> None:
        if not self.small_cohort(plan) <= self.inputs(plan) <= plan.parties.count:
            raise InputError(
                "expected method.cohort <= method.full_cohort <= parties.count, got "
                f"{self.small_cohort(plan)}, {self.inputs(plan)} and {plan.parties.count}"
            )

    def measure(self, oracle: Oracle, space: Space, parties: Indices) -> dict[str, Array]:
        measured = super().measure(oracle, space, parties)
        if self.clip is None and "smoothness" not in measured:
            measured["smoothness"] = oracle.smoothness(space.start, parties)
        return measured

    def default_p(self, plan: Plan, facts: Facts) -> float:
        return min(super().default_p(plan, facts), self.small_cohort(plan) / facts.count)

    def resolve(self, plan: Plan, facts: Facts) -> Self:
        clip = self.clip or 2 * facts.high("smoothness") or 1.0
        if self.lr == "theory":
            clip = self.clip or 2 * Constants.of(facts).largest_smoothness
        filled = self.replace(cohort=self.small_cohort(plan), clip=clip)
        return PageMethod.resolve(filled, plan, facts)

    def safe_cohorts(self, plan: Plan) -> tuple[float, float]:
        """The chance that the rule outvotes a cohort's attackers, and the share of all honest
        parties that such a cohort holds."""
        cohort, parties = self.small_cohort(plan), plan.parties
        most = max(plan.aggregator.most_tolerated(cohort, parties.byzantine), 0)
        return honest_cohorts(parties.count, parties.byzantine, cohort, most)

    def automatic_lr(self, plan: Plan, facts: Facts) -> float:
        """Each lost cohort can stretch the aggregate by `1 + clip * lr`, until a full round."""
        assert self.clip is not None
        lost, lr = 1 - self.safe_cohorts(plan)[0], super().automatic_lr(plan, facts)
        return min(lr, self.chance / (2 * lost * self.clip)) if lost and self.chance < 1 else lr

    def theory_lr(self, plan: Plan, facts: Facts) -> float:
        setting, rule = self.setting(plan, facts), plan.aggregator
        if self.clip != 2 * setting.constants.largest_smoothness:
            raise InputError("the theorem sets its own method.clip")
        cohort = self.small_cohort(plan)
        most = max(rule.most_tolerated(cohort, facts.byzantine), 0)
        factor = max(setting.c_delta, c_delta(rule, cohort, most) or 0.0)
        setting = replace(setting, c_delta=factor, honest=facts.count - facts.byzantine)
        stretch = math.sqrt(facts.size) if rule.label in ("median", "trimmed-mean") else 1.0
        return cohorts_lr(setting, self.chance, cohort - most, self.safe_cohorts(plan), stretch)

    def protocol(self, plan: Plan, space: Space) -> Protocol:
        assert self.clip is not None
        uplink, cohorts = OnAggregate(plan.compressor), (self.small_cohort(plan), self.inputs(plan))
        return ClippedCohorts(self.estimator(), uplink, self.step_size, *cohorts, self.clip)
