"""Attacks that go as far from the honest mean as they can while looking like an honest vector."""

from abc import abstractmethod
from typing import Literal

import numpy as np
from torch import Tensor

from phalanx.aggregators.cloud import cloud_of
from phalanx.attacks.base import Attack, View
from phalanx.kernels.jit import Array
from phalanx.kernels.rows import mean_plus_deviations


class Camouflage(Attack):
    """Sends `mean - t * u` for a unit vector `u`, with `t` in closed form."""

    direction: Literal["std", "mean", "sign"] = "std"
    """Move against the honest vectors' standard deviation, their mean, or the mean's sign."""

    @abstractmethod
    def reach(self, distances: Array, squares: Array, along: Array) -> float:
        """`t`, from the honest vectors' squared distances to each other and to their mean, and
        their offsets from the mean along `u`."""

    def forge(self, view: View) -> Tensor:
        honest = view.honest
        away = mean = mean_plus_deviations(honest, 1.0, 0.0)
        if self.direction != "mean":
            away = (
                mean.sign() if self.direction == "sign" else mean_plus_deviations(honest, 0.0, 1.0)
            )
        if not (length := float(away.norm())):
            return mean
        cloud, unit = cloud_of(honest), away / length
        along = ((honest - mean) @ unit).double().numpy(force=True)
        return mean - self.reach(cloud.pairwise(), cloud.squared_distances(mean), along) * unit


class MinMax(Camouflage):
    """No farther from any honest vector than two of those are (Shejwalkar and Houmansadr, 2021)."""

    name = "min-max"

    def reach(self, distances: Array, squares: Array, along: Array) -> float:
        return float((np.sqrt(along**2 + np.maximum(distances.max() - squares, 0)) - along).min())


class MinSum(Camouflage):
    """As close to all honest vectors as the most central is (Shejwalkar and Houmansadr, 2021)."""

    name = "min-sum"

    def reach(self, distances: Array, squares: Array, along: Array) -> float:
        # A point's summed squared distance is the mean's, plus `g` times that to the mean.
        return float(np.sqrt(squares.min()))
