"""Attacks that send no information: the faults of broken hardware and software."""

from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import BeforeValidator, NonNegativeFloat
from torch import Tensor

from phalanx.attacks.base import Attack, View
from phalanx.kernels.rows import mean_plus_deviations


class Gaussian(Attack):
    """Independent normal noise from each attacker."""

    name = "gaussian"

    mean: float | Literal["honest"] = 0.0
    """A number for every coordinate, or `honest` for the honest vectors' mean."""
    std: NonNegativeFloat = 1.0
    """The standard deviation of each coordinate."""

    def forge(self, view: View) -> Tensor:
        request, honest = view.request, view.honest
        noise = np.empty((len(view.attackers), honest.shape[1]), np.float32)
        for party, row in zip(view.attackers.tolist(), noise, strict=True):
            generator = view.key.generator(f"gaussian:{request.name}", request.round, party)
            generator.standard_normal(dtype=np.float32, out=row)
        mean = mean_plus_deviations(honest, 1.0, 0.0) if self.mean == "honest" else self.mean
        return torch.from_numpy(noise).to(honest).mul_(self.std).add_(mean)


class NonFinite(Attack):
    """NaN, infinity or a number whose square overflows, in every coordinate."""

    name = "non-finite"

    # TOML reads a bare `nan` or `inf` as a number.
    value: Annotated[Literal["nan", "inf", "-inf", "largest"], BeforeValidator(str)] = "nan"
    """`nan`, `inf`, `-inf`, or the `largest` finite number."""

    def forge(self, view: View) -> Tensor:
        largest = torch.finfo(view.honest.dtype).max
        return torch.full_like(
            view.honest[0], largest if self.value == "largest" else float(self.value)
        )
