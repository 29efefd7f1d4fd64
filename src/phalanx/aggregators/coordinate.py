"""Rules that treat each coordinate on its own."""

from torch import Tensor

from phalanx.aggregators.base import Aggregator, CloudRule, Context
from phalanx.aggregators.cloud import Cloud
from phalanx.kernels import fused, rows


class Mean(Aggregator):
    """The plain average. A single attacker can move it anywhere."""

    name = "mean"
    robust = False

    def aggregate(self, vectors: Tensor, byzantine: int) -> Tensor:
        return rows.mean_plus_deviations(vectors, 1.0, 0.0)

    def least_inputs(self, byzantine: int) -> int:
        return 1


class Median(CloudRule):
    """The median of each coordinate (Yin et al., 2018).

    >>> import torch
    >>> Median().aggregate(torch.tensor([[1.0, 5.0], [2.0, 4.0], [90.0, -90.0]]), byzantine=1)
    tensor([2., 4.])
    """

    name = "median"

    def combine(self, cloud: Cloud, byzantine: int, context: Context) -> Tensor:
        return cloud.median()

    def fuse(self, count: int, bucket_size: int, byzantine: int) -> fused.Fused:
        return fused.middle_mean(count, bucket_size, (count - 1) // bucket_size // 2)


class TrimmedMean(CloudRule):
    """Each coordinate's mean without its `f` smallest and `f` largest values (Yin et al., 2018)."""

    name = "trimmed-mean"

    def combine(self, cloud: Cloud, byzantine: int, context: Context) -> Tensor:
        return cloud.middle_mean(byzantine)

    def fuse(self, count: int, bucket_size: int, byzantine: int) -> fused.Fused:
        return fused.middle_mean(count, bucket_size, byzantine)


class MeaMed(CloudRule):
    """Each coordinate's mean over the `n - f` values nearest its median (Xie et al., 2018)."""

    name = "meamed"

    def combine(self, cloud: Cloud, byzantine: int, context: Context) -> Tensor:
        return cloud.mean_around_median(byzantine)
