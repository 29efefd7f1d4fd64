"""Step sizes, round counts and error floors. docs/byzantine.md states the theorems."""

import math
from dataclasses import dataclass
from typing import Self

from phalanx.aggregators.base import Aggregator
from phalanx.core.errors import InputError
from phalanx.theory.constants import Constants
from phalanx.theory.robustness import COVERED, c_delta


@dataclass(frozen=True)
class Setting:
    """Everything but the method on which a theorem depends."""

    constants: Constants
    honest: int
    c_delta: float
    omega: float
    """The compressor's variance."""

    @classmethod
    def of(
        cls, constants: Constants, rule: Aggregator, count: int, byzantine: int, omega: float
    ) -> Self:
        """Refuses a problem or a rule of which the theorems do not speak."""
        factor = c_delta(rule, count, byzantine)
        if factor is None:
            raise InputError(
                f"the theorems need a rule with a known robustness constant: {COVERED}"
            )
        if not constants.smoothness > 0:
            raise InputError("the objective has no curvature, so the theorems give no step size")
        return cls(constants, count - byzantine, factor, omega)

    @property
    def amplification(self) -> float:
        """What aggregation does to the variance of a party's own vector."""
        return (1 / math.sqrt(self.honest) + math.sqrt(8 * self.c_delta)) ** 2

    def step(self, eta: float) -> float:
        return 1 / (self.constants.smoothness + math.sqrt(eta))


@dataclass(frozen=True)
class MarinaBounds:
    """Byz-VR-MARINA's two theorems (Gorbunov et al., 2023).

    `gap` is `f - f*` at the start, `spread` the heterogeneity there, and `zeta2` that anywhere.
    """

    setting: Setting
    p: float
    batch_size: int

    @property
    def variance(self) -> float:
        """The paper's A."""
        setting, known, p = self.setting, self.setting.constants, self.p
        omega, attack, mean = setting.omega, 4 * setting.c_delta / p, 1 / (2 * setting.honest)
        own = omega * known.smoothness**2 + (1 + omega) * known.local_variance / self.batch_size
        between = (attack * (1 + omega) + omega * mean) * known.global_variance
        return 6 * (1 - p) / p * ((attack + mean) * own + between)

    @property
    def nonconvex_lr(self) -> float:
        return self.setting.step(self.variance)

    @property
    def pl_lr(self) -> float | None:
        """The step size of the linear rate, if the Polyak-Lojasiewicz condition is known."""
        mu = self.setting.constants.convexity
        return min(self.setting.step(2 * self.variance), self.p / (4 * mu)) if mu else None

    def nonconvex_floor(self, zeta2: float) -> float:
        return 24 * self.setting.c_delta * zeta2 / self.p

    def pl_floor(self, zeta2: float) -> float:
        return self.nonconvex_floor(zeta2) / self.setting.constants.convexity

    def nonconvex_excess(self, rounds: int, gap: float, spread: float) -> float:
        """Bounds `E|gradient|^2` at the drawn iterate, above the floor."""
        lr = self.nonconvex_lr
        return 2 * (gap + lr / self.p * self._first_error(spread)) / (lr * (rounds + 1))

    def pl_excess(self, rounds: int, gap: float, spread: float) -> float:
        """Bounds `E[f - f*]` at the last iterate, above the floor."""
        assert self.pl_lr is not None
        potential = gap + 2 * self.pl_lr / self.p * self._first_error(spread)
        return math.exp(rounds * self._log_rate()) * potential

    def nonconvex_rounds(self, target: float, gap: float, spread: float) -> int:
        return max(math.ceil(self.nonconvex_excess(0, gap, spread) / target) - 1, 0)

    def pl_rounds(self, target: float, gap: float, spread: float) -> int:
        shrink = target / max(self.pl_excess(0, gap, spread), target)
        return math.ceil(math.log(shrink) / self._log_rate())

    def _log_rate(self) -> float:
        assert self.pl_lr is not None
        return math.log1p(-self.pl_lr * self.setting.constants.convexity)

    def _first_error(self, spread: float) -> float:
        """Bounds the first aggregate's squared error."""
        honest = self.setting.honest
        return self.setting.c_delta * 2 * honest / max(honest - 1, 1) * spread


def marina_2_lr(setting: Setting, p: float, batch_size: int) -> float:
    known = setting.constants
    sampling = known.local_variance / batch_size
    total = known.smoothness**2 + known.global_variance + sampling
    return setting.step((1 - p) / p * (setting.omega * total + sampling) * setting.amplification)


def dasha_lr(setting: Setting, p: float, batch_size: int) -> float:
    known, omega = setting.constants, setting.omega
    sampling = known.largest_smoothness**2 / batch_size
    compression = 12 * omega * (2 * omega + 1) * (known.party_smoothness**2 + sampling)
    return setting.step((compression + 2 * sampling / p) * setting.amplification)


def ef21_lr(setting: Setting, alpha: float) -> float:
    root = 2 / alpha * (1 + math.sqrt(8 * setting.c_delta)) * setting.constants.party_smoothness
    return setting.step(root**2)


def page_lr(setting: Setting, p: float, batch_size: int) -> float:
    return 1 / (setting.constants.row_smoothness * (1 + math.sqrt((1 - p) / (p * batch_size))))


def byrd_saga_lr(setting: Setting, delta: float) -> float:
    """`delta` is the attackers' share of the parties."""
    known, robustness = setting.constants, (2 - 2 * delta) / (1 - 2 * delta)
    return known.convexity / (8 * known.rows**2 * robustness * known.largest_smoothness**2)


def cohorts_lr(
    setting: Setting, p: float, least_honest: int, safe: tuple[float, float], stretch: float
) -> float:
    """Byz-VR-MARINA-PP, clipping at twice the largest smoothness.

    A cohort is safe with `least_honest` honest parties; `safe` is from `honest_cohorts`. The
    rule's result is at most `stretch` times as long as its longest input.
    """
    (chance, share), known = safe, setting.constants
    noise = (30 * setting.omega + 11) * (1 + 2 * setting.c_delta) / least_honest
    lost = 16 * (1 - chance) * (1 + 4 * stretch**2)
    variance = (32 * chance * setting.honest * share * noise + lost) / p**2
    return 1 / (
        known.largest_smoothness * (1 + math.sqrt(variance * (2 if known.convexity else 1)))
    )
