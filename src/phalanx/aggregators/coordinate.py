"""Rules that treat each coordinate on its own."""

from torch import Tensor

from phalanx.aggregators.base import Aggregator
from phalanx.kernels import order, rows


class Mean(Aggregator):
    """The plain average. A single attacker can move it anywhere."""

    name = "mean"
    robust = False

    def aggregate(self, vectors: Tensor, byzantine: int) -> Tensor:
        return rows.mean_plus_deviations(vectors, 1.0, 0.0)

    def least_inputs(self, byzantine: int) -> int:
        return 1


class Median(Aggregator):
    """The median of each coordinate (Yin et al., 2018).

    >>> import torch
    >>> Median().aggregate(torch.tensor([[1.0, 5.0], [2.0, 4.0], [90.0, -90.0]]), byzantine=1)
    tensor([2., 4.])
    """

    name = "median"

    def aggregate(self, vectors: Tensor, byzantine: int) -> Tensor:
        return order.median(vectors)
