"""Byz-DASHA-PAGE."""

from phalanx.core.errors import InputError
from phalanx.core.facts import Facts
from phalanx.core.settings import Fraction
from phalanx.methods.marina import PageMethod
from phalanx.objectives.base import Space
from phalanx.protocols.base import Protocol
from phalanx.protocols.central.rounds import Central
from phalanx.protocols.central.shifts import Dasha
from phalanx.protocols.plan import Plan
from phalanx.theory.theorems import dasha_lr


class ByzDashaPage(PageMethod):
    """PAGE gradients with every message after the first compressed (Rammal et al., 2024).

    A party with estimate `h` sends `Q(h - previous h - correction * (g - previous h))`, which
    both sides add to that party's vector `g`. By default `p = batch_size / rows`.
    """

    name = "byz-dasha-page"
    robust = analysed = True

    correction: Fraction | None = None
    """The share of the compression error sent each round. Default: `1 / (2 omega + 1)`."""

    def default_p(self, plan: Plan, facts: Facts) -> float:
        return min(self.batch_size / facts.typical("rows"), 1.0)

    def theory_lr(self, plan: Plan, facts: Facts) -> float:
        if self.correction is not None:
            raise InputError("the theorem is for the default method.correction")
        return dasha_lr(self.setting(plan, facts), self.chance, self.batch_size)

    def protocol(self, plan: Plan, space: Space) -> Protocol:
        correction = self.correction or 1 / (2 * plan.compressor.variance(len(space.start)) + 1)
        uplink = Dasha(plan.compressor, correction=correction)
        return Central(self.estimator(), uplink, self.step_size)
