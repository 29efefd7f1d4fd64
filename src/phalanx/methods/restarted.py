"""Methods that reduce variance by taking a full gradient now and then: SVRG, SARAH and PAGE."""

import math
from typing import Self

from pydantic import PositiveInt

from phalanx.core.errors import InputError
from phalanx.core.facts import Facts
from phalanx.core.parts import Trait
from phalanx.estimators import recursive, restarted
from phalanx.methods.marina import ByzVrMarina, PageMethod
from phalanx.objectives.base import Space
from phalanx.protocols.base import Protocol
from phalanx.protocols.central.rounds import Central
from phalanx.protocols.central.uplinks import Direct
from phalanx.protocols.method import Method
from phalanx.protocols.plan import Plan
from phalanx.theory.theorems import page_lr


class PeriodicMethod(Method):
    """The settings of methods that count the rounds between full gradients."""

    period: PositiveInt | None = None
    """Rounds from one full gradient to the next. Default: `rows / batch_size`."""

    def needs(self) -> frozenset[Trait]:
        return frozenset({Trait.FULL_GRADIENTS})

    def resolve(self, plan: Plan, facts: Facts) -> Self:
        period = self.period or math.ceil(facts.typical("rows") / self.batch_size)
        return super().resolve(plan, facts).replace(period=period)

    @property
    def interval(self) -> int:
        """`period`, once resolved."""
        assert self.period is not None
        return self.period


class ByrdSvrg(PeriodicMethod):
    """SVRG under a robust aggregator (Gorbunov et al., 2023).

    `v = gradient(x; batch) - gradient(anchor; batch) + full gradient(anchor)`.
    """

    name = "byrd-svrg"
    robust = True

    loopless: bool = False
    """Move the anchor by a coin, with `period` as the mean wait."""

    def protocol(self, plan: Plan, space: Space) -> Protocol:
        estimator = restarted.Svrg(self.batch_size, self.interval, self.loopless)
        return Central(estimator, Direct(plan.compressor), self.step_size)


class Sarah(PeriodicMethod):
    """Recursive gradients, restarted at a fixed period (Nguyen et al., 2017).

    `v = v + gradient(x; batch) - gradient(previous x; batch)`.
    """

    name = "sarah"

    def protocol(self, plan: Plan, space: Space) -> Protocol:
        estimator = restarted.Sarah(self.batch_size, 1 / self.interval)
        return Central(estimator, Direct(plan.compressor), self.step_size)


class GeomSarah(PeriodicMethod):
    """SARAH with geometrically distributed periods, of mean `period` (Horvath et al., 2022)."""

    name = "geom-sarah"

    def protocol(self, plan: Plan, space: Space) -> Protocol:
        estimator = recursive.Page(self.batch_size, 1 / self.interval)
        return Central(estimator, Direct(plan.compressor), self.step_size)


class Page(PageMethod):
    """Recursive gradients, restarted by a coin (Li et al., 2021).

    By default `p = batch_size / (rows + batch_size)`.
    """

    name = "page"
    analysed = True

    def default_p(self, plan: Plan, facts: Facts) -> float:
        return self.batch_size / (facts.typical("rows") + self.batch_size)

    def theory_lr(self, plan: Plan, facts: Facts) -> float:
        setting = self.setting(plan, facts)
        if setting.c_delta or setting.omega:
            raise InputError("the theorem is for the plain mean and no compressor")
        return page_lr(setting, self.chance, self.batch_size)

    def protocol(self, plan: Plan, space: Space) -> Protocol:
        return Central(self.estimator(), Direct(plan.compressor), self.step_size)


class VrMarina(ByzVrMarina):
    """Compressed gradient differences under the plain mean (Gorbunov et al., 2021)."""

    name = "vr-marina"
    robust = False
