"""Krum."""

from torch import Tensor

from phalanx.aggregators.base import Aggregator
from phalanx.kernels import gram, order


class Krum(Aggregator):
    """The input closest to its `n - f - 2` nearest neighbours (Blanchard et al., 2017)."""

    name = "krum"

    def aggregate(self, vectors: Tensor, byzantine: int) -> Tensor:
        products = gram.centred_gram(vectors, order.median(vectors))
        scores = gram.neighbour_sums(products, len(products) - byzantine - 2)
        return vectors[int(scores.argmin())].clone()

    def least_inputs(self, byzantine: int) -> int:
        return 2 * byzantine + 3
