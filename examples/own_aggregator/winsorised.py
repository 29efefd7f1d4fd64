"""A new aggregator in one file. `experiment.toml` uses it, and running this file checks it."""

from pydantic import NonNegativeInt
from torch import Tensor

from phalanx.aggregators import Aggregator
from phalanx.testing import check_aggregator


class WinsorisedMean(Aggregator):
    """Each coordinate's mean, once its most extreme values are pulled in to the nearest others."""

    margin: NonNegativeInt = 0
    """How many to pull in at each end, beyond the tolerated number."""

    def aggregate(self, vectors: Tensor, byzantine: int) -> Tensor:
        ranked, pulled = vectors.sort(dim=0).values, byzantine + self.margin
        return vectors.clamp(ranked[pulled], ranked[-1 - pulled]).mean(dim=0)

    def least_inputs(self, byzantine: int) -> int:
        return 2 * (byzantine + self.margin) + 1


if __name__ == "__main__":
    check_aggregator(WinsorisedMean(margin=1))
    print("WinsorisedMean conforms")
