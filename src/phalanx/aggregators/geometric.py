"""The geometric median."""

from typing import Literal

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from phalanx.aggregators.base import CloudRule, Context
from phalanx.aggregators.cloud import Cloud
from phalanx.kernels import fused, gram

_MOST_FOR_GRAM = 256
"""With more inputs, a few passes over them cost less than their Gram matrix."""


class GeometricMedian(CloudRule):
    """The point with the least total distance to the inputs (Pillutla et al., 2022).

    Weiszfeld's iteration starts amid the majority, with smoothing that shrinks with the inputs'
    spread. Fixed smoothing would turn the rule into the mean as training converges.
    """

    name = "geometric-median"

    iterations: PositiveInt = 200
    """The most Weiszfeld steps to take."""
    tolerance: PositiveFloat = 1e-8
    """Stop at a step this small, relative to the inputs' spread."""
    smoothing: PositiveFloat | None = None
    """Count shorter distances as this long, to repeat published runs. Default: 1e-8 of the spread.
    A fixed value gives no protection once the inputs are closer together than it."""
    start: Literal["majority", "zero"] = "majority"
    """Where the iteration begins. Published runs use `zero`."""

    def default_bucket(self, largest: int, byzantine: int) -> int:
        # Five or six parties would make three buckets, and hand one attacker a third of them.
        three = byzantine == 1 and largest == 2
        return 1 if three else super().default_bucket(largest, byzantine)

    def combine(self, cloud: Cloud, byzantine: int, context: Context) -> Tensor:
        if cloud.count > _MOST_FOR_GRAM or self.smoothing or self.start == "zero":
            return self._by_passes(cloud)
        return cloud.blend(gram.weiszfeld(cloud.gram(), self.iterations, self.tolerance))

    def fuse(self, count: int, bucket_size: int, byzantine: int) -> fused.Fused | None:
        if self.smoothing or self.start == "zero":
            return None
        return fused.geometric_median(count, bucket_size, self.iterations, self.tolerance)

    def _by_passes(self, cloud: Cloud) -> Tensor:
        point = cloud.origin() if self.start == "zero" else cloud.median()
        squares = cloud.squared_distances(point)
        spread = np.sqrt(np.sort(squares)[cloud.count // 2])
        smoothing = self.smoothing or 1e-8 * spread
        # Steps below the resolution of the point, or of the distances to it, are rounding noise.
        noise = torch.finfo(point.dtype).eps * (float(point.norm()) + spread)
        least = max(self.tolerance * spread, noise)
        for _ in range(self.iterations if smoothing else 0):
            weights = smoothing / np.maximum(np.sqrt(squares), smoothing)
            last, (point, squares) = point, cloud.step(weights / weights.sum(), point)
            if float(point.dist(last)) <= least:
                break
        return point
