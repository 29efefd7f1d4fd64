"""Byz-VR-MARINA and its second version."""

from typing import Literal, Self

from phalanx.core.facts import Facts
from phalanx.core.parts import Trait
from phalanx.core.settings import Fraction
from phalanx.estimators.recursive import Page
from phalanx.objectives.base import Space
from phalanx.protocols.base import Protocol
from phalanx.protocols.central.rounds import Central
from phalanx.protocols.central.uplinks import OnAggregate, OnOwnVector
from phalanx.protocols.method import Method
from phalanx.protocols.plan import Plan
from phalanx.theory.theorems import MarinaBounds, Setting, marina_2_lr


class PageMethod(Method):
    """The settings of methods built on the PAGE estimator."""

    p: Fraction | None = None
    """The chance of a round of full gradients. Default: `min(batch_size / rows, 1 / (1 + omega))`,
    at which those rounds cost about as much as all the others."""
    sampling: Literal["uniform", "importance"] = "uniform"
    """`importance` draws rows in proportion to their smoothness."""

    def needs(self) -> frozenset[Trait]:
        sampling = {Trait.IMPORTANCE_SAMPLING} if self.sampling == "importance" else set()
        return frozenset({Trait.FULL_GRADIENTS, Trait.UNBIASED_COMPRESSOR, *sampling})

    def resolve(self, plan: Plan, facts: Facts) -> Self:
        return Method.resolve(self.replace(p=self.p or self.default_p(plan, facts)), plan, facts)

    def default_p(self, plan: Plan, facts: Facts) -> float:
        omega = plan.compressor.variance(facts.size)
        return min(self.batch_size / facts.typical("rows"), 1 / (1 + omega))

    def setting(self, plan: Plan, facts: Facts, importance: bool = False) -> Setting:
        return super().setting(plan, facts, self.sampling == "importance")

    @property
    def chance(self) -> float:
        """`p`, once resolved."""
        assert self.p is not None
        return self.p

    def estimator(self) -> Page:
        return Page(self.batch_size, self.chance, self.sampling == "importance")


class ByzVrMarina(PageMethod):
    """Variance reduction and compression under attack (Gorbunov et al., 2023).

    With probability `p` every party sends its full gradient. Otherwise it sends a compressed
    gradient difference, and the coordinator aggregates `g + difference`, where `g` is its own
    last aggregate. The honest vectors close up as the steps shrink, and leave no room to hide.
    """

    name = "byz-vr-marina"
    robust = analysed = True

    def theory_lr(self, plan: Plan, facts: Facts) -> float:
        bounds = MarinaBounds(self.setting(plan, facts), self.chance, self.batch_size)
        return bounds.pl_lr or bounds.nonconvex_lr

    def protocol(self, plan: Plan, space: Space) -> Protocol:
        return Central(self.estimator(), OnAggregate(plan.compressor), self.step_size)


class ByzVrMarina2(PageMethod):
    """Byz-VR-MARINA with each difference added to the party's own vector (Rammal et al., 2024).

    Aggregation errors no longer pile up between full rounds. The price is one stored vector
    for each party at the coordinator.
    """

    name = "byz-vr-marina-2"
    robust = analysed = True

    def theory_lr(self, plan: Plan, facts: Facts) -> float:
        return marina_2_lr(self.setting(plan, facts), self.chance, self.batch_size)

    def protocol(self, plan: Plan, space: Space) -> Protocol:
        return Central(self.estimator(), OnOwnVector(plan.compressor), self.step_size)
