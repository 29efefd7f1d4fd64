"""The geometric median."""

from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from phalanx.aggregators.base import Aggregator
from phalanx.kernels import gram, order


class GeometricMedian(Aggregator):
    """The point with the least total distance to the inputs (Pillutla et al., 2022).

    Weiszfeld's iteration starts at the coordinate-wise median, with smoothing that shrinks with
    the inputs' spread. Fixed smoothing would turn the rule into the mean as training converges.
    """

    name = "geometric-median"

    iterations: PositiveInt = 200
    """The most Weiszfeld steps to take."""
    tolerance: PositiveFloat = 1e-8
    """Stop at a step this small, relative to the inputs' spread."""

    def aggregate(self, vectors: Tensor, byzantine: int) -> Tensor:
        centre = order.median(vectors)
        weights = gram.weiszfeld(
            gram.centred_gram(vectors, centre), self.iterations, self.tolerance
        )
        return gram.blend(vectors, centre, weights)
