"""Attacks built from the mean and spread of the honest vectors."""

from statistics import NormalDist
from typing import Self

from torch import Tensor

from phalanx.attacks.base import Attack, View
from phalanx.kernels.rows import mean_plus_deviations


class Alie(Attack):
    """A little is enough: the honest mean less `z` standard deviations (Baruch et al., 2019)."""

    name = "alie"

    z: float | None = None
    """Default: the paper's formula, but at least 1. With few parties the formula gives almost
    zero, which is no attack."""

    def resolve(self, parties: int, attackers: int) -> Self:
        needed = max(parties // 2 + 1 - attackers, 1)
        formula = NormalDist().inv_cdf(max(1 - needed / parties, 0.5))
        return self.replace(count=attackers, z=max(formula, 1.0) if self.z is None else self.z)

    def forge(self, view: View) -> Tensor:
        assert self.z is not None
        return mean_plus_deviations(view.honest, 1.0, -self.z)


class Ipm(Attack):
    """Inner-product manipulation: `-factor` times the honest mean (Xie et al., 2020)."""

    name = "ipm"

    factor: float = 2.0
    """Small factors hide among the honest vectors; large ones reverse a plain average."""

    def forge(self, view: View) -> Tensor:
        return mean_plus_deviations(view.honest, -self.factor, 0.0)


class SignFlip(Attack):
    """Minus the honest mean."""

    name = "sign-flip"

    def forge(self, view: View) -> Tensor:
        return mean_plus_deviations(view.honest, -1.0, 0.0)


class ZeroGradient(Attack):
    """Cancels the honest vectors, so that a plain average is zero (Zhu and Ling, 2021)."""

    name = "zero-gradient"

    def forge(self, view: View) -> Tensor:
        return mean_plus_deviations(view.honest, -len(view.honest) / len(view.attackers), 0.0)
