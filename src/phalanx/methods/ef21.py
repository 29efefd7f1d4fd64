"""Error feedback, which also works with biased compressors such as Top-K."""

from typing import Annotated

from pydantic import BeforeValidator

from phalanx.compressors.base import Compressor
from phalanx.core.errors import InputError
from phalanx.core.facts import Facts
from phalanx.core.parts import Trait
from phalanx.estimators.minibatch import Minibatch
from phalanx.objectives.base import Space
from phalanx.protocols.base import Protocol
from phalanx.protocols.central.downlink import CompressedDownlink
from phalanx.protocols.central.rounds import Central
from phalanx.protocols.central.shifts import Shifted
from phalanx.protocols.method import BatchSize, Method
from phalanx.protocols.plan import Plan
from phalanx.theory.theorems import ef21_lr


def contractive(compressor: Compressor, size: int) -> tuple[float, float]:
    """A gain, and the alpha for which `E|Q(gain * v) - v|^2 <= (1 - alpha) |v|^2`."""
    variance = compressor.variance(size)
    if Trait.UNBIASED_COMPRESSOR in compressor.offers():
        return 1 / (1 + variance), 1 / (1 + variance)
    return 1.0, 1 - variance


class ByzEf21(Method):
    """Each party sends the compressed error of its last vector (Rammal et al., 2024).

    Both sides set `g = g + C(gradient - g)`. An unbiased compressor is scaled down until it
    contracts.
    """

    name = "byz-ef21"
    robust = analysed = True

    batch_size: BatchSize | None = None  # type: ignore[assignment]
    """Default: all of a party's rows, as the theory assumes."""

    def needs(self) -> frozenset[Trait]:
        return frozenset(() if self.batch_size else {Trait.FULL_GRADIENTS})

    def alpha(self, plan: Plan, size: int) -> float:
        """About the share of an error that one round removes."""
        return contractive(plan.compressor, size)[1]

    def automatic_lr(self, plan: Plan, facts: Facts) -> float:
        return self.alpha(plan, facts.size) / (2 * facts.high("smoothness"))

    def theory_lr(self, plan: Plan, facts: Facts) -> float:
        if self.batch_size is not None:
            raise InputError("the theorem is for full gradients: remove method.batch_size")
        return ef21_lr(self.setting(plan, facts), self.alpha(plan, facts.size))

    def uplink(self, plan: Plan, space: Space) -> Shifted:
        return Shifted(plan.compressor, gain=contractive(plan.compressor, len(space.start))[0])

    def protocol(self, plan: Plan, space: Space) -> Protocol:
        return Central(Minibatch(self.batch_size), self.uplink(plan, space), self.step_size)


class ByzEf21Bc(ByzEf21):
    """Byz-EF21 with the model compressed on its way to the parties too (Rammal et al., 2024)."""

    name = "byz-ef21-bc"
    analysed = False

    downlink: Annotated[Compressor, BeforeValidator(Compressor.make)] | None = None
    """The coordinator's compressor, as a name or a table. Default: the parties'."""

    def alpha(self, plan: Plan, size: int) -> float:
        down = contractive(self.downlink or plan.compressor, size)[1]
        return 1 / (1 / super().alpha(plan, size) + 1 / down - 1)

    def protocol(self, plan: Plan, space: Space) -> Protocol:
        downlink = self.downlink or plan.compressor
        gain, _ = contractive(downlink, len(space.start))
        estimator, uplink = Minibatch(self.batch_size), self.uplink(plan, space)
        return CompressedDownlink(estimator, uplink, self.step_size, downlink, gain)
