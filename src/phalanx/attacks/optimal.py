"""Attacks that try their strength on a copy of the defence before each exchange."""

from abc import abstractmethod

from pydantic import NonNegativeInt
from torch import Tensor

from phalanx.aggregators.defence import screen
from phalanx.attacks.base import Attack, View
from phalanx.kernels.rows import append_rows, mean_plus_deviations, mix


class LineSearch(Attack):
    """Sends `mean - t * u` for the `t` that moves the aggregate farthest from the honest mean."""

    refinements: NonNegativeInt = 8
    """Trials that narrow in on the best of the first twelve. Each costs one aggregation."""

    @abstractmethod
    def line(self, mean: Tensor, deviation: Tensor) -> tuple[Tensor, list[float]]:
        """`u`, and the values of `t` to try first."""

    def forge(self, view: View) -> Tensor:
        mean = mean_plus_deviations(view.honest, 1.0, 0.0)
        away, grid = self.line(mean, mean_plus_deviations(view.honest, 0.0, 1.0))
        damage = {t: self._damage(view, mix(mean, 1.0, away, -t), mean) for t in grid}
        for _ in range(self.refinements):
            best = max(damage, key=damage.__getitem__)
            below = max((t for t in damage if t < best), default=best - 2 * abs(best))
            above = min((t for t in damage if t > best), default=best + 2 * abs(best))
            t = (best + (above if above - best >= best - below else below)) / 2
            damage[t] = self._damage(view, mix(mean, 1.0, away, -t), mean)
        return mix(mean, 1.0, away, -max(damage, key=damage.__getitem__))

    def _damage(self, view: View, forged: Tensor, mean: Tensor) -> float:
        """How far `forged` moves the aggregate; -1 if it would be rejected."""
        delivered = self.deliver(view, forged)
        vectors = append_rows(view.honest, delivered, len(view.attackers))
        defence, count = view.defence.rehearsal(), len(vectors)
        # A small cohort tolerates fewer attackers than the whole run does.
        excused = defence.byzantine - defence.aggregator.most_tolerated(count, defence.byzantine)
        if excused > defence.byzantine or len(screen(vectors[len(view.honest) :])):
            return -1.0
        return float(defence.aggregate(vectors, view.request.round, excused).dist(mean))


class OptimalAlie(LineSearch):
    """ALIE with the `z`, of either sign, that does the configured defence most harm."""

    name = "optimal-alie"

    def line(self, mean: Tensor, deviation: Tensor) -> tuple[Tensor, list[float]]:
        return deviation, [sign * z for z in (0.5, 1, 1.5, 2.5, 5, 10) for sign in (1.0, -1.0)]


class OptimalIpm(LineSearch):
    """Inner-product manipulation with the factor that does the configured defence most harm."""

    name = "optimal-ipm"

    def line(self, mean: Tensor, deviation: Tensor) -> tuple[Tensor, list[float]]:
        # The usual factors, 0.1 to 10, and steps that stay within the honest vectors' spread.
        spread = float(deviation.norm()) / (float(mean.norm()) or 1.0)
        near = [sign * z * spread for z in (0.5, 1, 2, 4) for sign in (1.0, -1.0)]
        return mean, [1.1, 2.0, 3.0, 11.0, *near]
