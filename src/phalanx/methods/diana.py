"""Compressed stochastic gradients: as they are, or against a learned shift."""

from typing import Literal

from pydantic import Field

from phalanx.core.parts import Trait
from phalanx.estimators.minibatch import Minibatch
from phalanx.methods.sgd import Sgd
from phalanx.objectives.base import Space
from phalanx.protocols.base import Protocol
from phalanx.protocols.central.rounds import Central
from phalanx.protocols.central.shifts import Shifted
from phalanx.protocols.method import Method
from phalanx.protocols.plan import Plan


class BrCsgd(Sgd):
    """Compressed batch gradients under a robust aggregator (Zhu and Ling, 2021)."""

    name = "br-csgd"
    robust = True

    def needs(self) -> frozenset[Trait]:
        return super().needs() | {Trait.UNBIASED_COMPRESSOR}


class ShiftMethod(Method):
    """The settings of methods that compress against a shift."""

    shift_rate: float | None = Field(None, ge=0, le=1)
    """The share of each message that is added to the shift. Default: `1 / (1 + omega)`, the
    largest that the theory allows."""
    start: Literal["zero", "gradient"] = "zero"
    """Where the shifts start. `gradient` costs one uncompressed round."""

    def needs(self) -> frozenset[Trait]:
        return super().needs() | {Trait.UNBIASED_COMPRESSOR}

    def uplink(self, plan: Plan, space: Space) -> Shifted:
        largest = 1 / (1 + plan.compressor.variance(len(space.start)))
        rate = largest if self.shift_rate is None else self.shift_rate
        return Shifted(plan.compressor, rate, dense_start=self.start == "gradient")


class BrDiana(ShiftMethod):
    """Batch gradients, compressed against a learned shift (Gorbunov et al., 2023).

    The shift removes the compression noise that unequal data causes. Sampling noise remains, so
    the error levels off.
    """

    name = "br-diana"
    robust = True

    def protocol(self, plan: Plan, space: Space) -> Protocol:
        return Central(Minibatch(self.batch_size), self.uplink(plan, space), self.step_size)
