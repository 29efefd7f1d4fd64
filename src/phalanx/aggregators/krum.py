"""Rules that rank the inputs by their distance to their neighbours."""

import numpy as np
from pydantic import PositiveInt
from torch import Tensor

from phalanx.aggregators.base import CloudRule, Context
from phalanx.aggregators.cloud import Cloud, nearest
from phalanx.core.errors import InputError
from phalanx.kernels.jit import Array
from phalanx.kernels.selection import repeated_krum


class Krum(CloudRule):
    """The input closest to its `n - f - 2` nearest neighbours (Blanchard et al., 2017)."""

    name = "krum"

    extra_neighbour: bool = False
    """Count `n - f - 1` neighbours, as ByzFL and the usual robustness bound do."""

    def scores(self, cloud: Cloud, byzantine: int) -> Array:
        """`[n]`: each input's summed squared distance to its nearest others."""
        distances = cloud.pairwise()
        distances.sort()
        summed: Array = distances[:, : cloud.count - byzantine - 1 + self.extra_neighbour].sum(1)
        return summed

    def combine(self, cloud: Cloud, byzantine: int, context: Context) -> Tensor:
        return cloud.row(int(self.scores(cloud, byzantine).argmin()))

    def least_inputs(self, byzantine: int) -> int:
        return 2 * byzantine + 3


class MultiKrum(Krum):
    """The mean of the inputs that Krum ranks best (Blanchard et al., 2017)."""

    name = "multi-krum"

    keep: PositiveInt | None = None
    """How many to average. The default and the most is `n - f`."""

    def check(self, inputs: int, byzantine: int) -> None:
        if self.keep and self.keep > inputs - byzantine:
            raise InputError(
                f"aggregator.keep = {self.keep} would average in an attacker: of {inputs} inputs, "
                f"only {inputs - byzantine} are sure to be honest"
            )

    def combine(self, cloud: Cloud, byzantine: int, context: Context) -> Tensor:
        keep = min(self.keep or cloud.count, cloud.count - byzantine)
        return cloud.mean_of(nearest(self.scores(cloud, byzantine), keep))


class Bulyan(CloudRule):
    """Krum picks `n - 2f` inputs in turn; MeaMed keeps `n - 4f` (El Mhamdi et al., 2018)."""

    name = "bulyan"

    def combine(self, cloud: Cloud, byzantine: int, context: Context) -> Tensor:
        distances = cloud.pairwise()
        picked = repeated_krum(distances, distances.argsort(), byzantine)
        return cloud.subset(np.sort(picked)).mean_around_median(2 * byzantine)

    def least_inputs(self, byzantine: int) -> int:
        return 4 * byzantine + 3
