"""Centered clipping."""

from typing import Literal

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from phalanx.aggregators.base import CloudRule, Context
from phalanx.aggregators.cloud import Cloud
from phalanx.aggregators.pre import clipping_factors


class CenteredClipping(CloudRule):
    """Steps from the last aggregate by the mean clipped difference (Karimireddy et al., 2021).

    Each step is `z += mean(clip(v - z, radius))`.
    """

    name = "centered-clipping"
    remembers = True

    radius: PositiveFloat | None = None
    """Default: at each step, the distance to the farthest input once `f` are set aside. A fixed
    radius must be tuned, and protects less and less as the honest vectors converge."""
    iterations: PositiveInt = 3
    """The most steps to take."""
    tolerance: NonNegativeFloat = 0.0
    """Stop at a step this small, relative to the radius."""
    start: Literal["median", "zero"] = "median"
    """Where to begin when there is no last aggregate: the coordinate-wise `median`, or `zero`."""

    def combine(self, cloud: Cloud, byzantine: int, context: Context) -> Tensor:
        if context.previous is None and self.start == "zero":
            point, gaps = cloud.origin(), cloud.squared_lengths()
        else:
            point = cloud.median() if context.previous is None else context.previous
            gaps = cloud.squared_distances(point)
        for left in reversed(range(self.iterations)):
            reach = self.radius * self.radius if self.radius else np.sort(gaps)[-1 - byzantine]
            weights = clipping_factors(gaps, reach, 1 / cloud.count)
            if not left:
                return cloud.blend(weights, point)
            last, (point, gaps) = point, cloud.step(weights, point)
            if self.tolerance and float(point.dist(last)) <= self.tolerance * reach**0.5:
                break
        return point
