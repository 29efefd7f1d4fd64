"""Rules that average the `n - f` inputs that lie closest together."""

import math

import numpy as np
from pydantic import NonNegativeInt
from torch import Tensor

from phalanx.aggregators.base import CloudRule, Context
from phalanx.aggregators.cloud import Cloud, nearest
from phalanx.core.errors import InputError
from phalanx.kernels import selection
from phalanx.kernels.gram import scatter
from phalanx.kernels.jit import Array, Indices

_MOST_MDA_WORK = 2**27
_MOST_SMEA_WORK = 10**10


class Monna(CloudRule):
    """The mean of the `n - f` inputs nearest to a trusted party's (Farhadkhani et al., 2023).

    When that party is absent or rejected, the coordinate-wise median takes its place.
    """

    name = "monna"

    trusted: NonNegativeInt = 0
    """The party that is known to be honest. The rule is not robust if it lies."""

    def default_bucket(self, largest: int, byzantine: int) -> int:
        return 1

    def check(self, inputs: int, byzantine: int) -> None:
        if self.bucket_size != 1:
            raise InputError("monna cannot follow bucketing, which hides the trusted vector")
        if self.trusted >= inputs:
            raise InputError(
                f"aggregator.trusted = {self.trusted}, but the parties are 0 to {inputs - 1}"
            )

    def combine(self, cloud: Cloud, byzantine: int, context: Context) -> Tensor:
        parties = range(cloud.count) if context.parties is None else context.parties.tolist()
        if self.trusted in parties:
            gaps = cloud.squared_distances_to_row(parties.index(self.trusted))
        else:
            gaps = cloud.squared_distances(cloud.median())
        return cloud.mean_of(nearest(gaps, cloud.count - byzantine))


class Mda(CloudRule):
    """The mean of the `n - f` inputs with the least diameter (El Mhamdi et al., 2018)."""

    name = "mda"

    def check(self, inputs: int, byzantine: int) -> None:
        if inputs << byzantine > _MOST_MDA_WORK:
            most = (_MOST_MDA_WORK // inputs).bit_length() - 1
            raise InputError(
                f"mda would search 2^{byzantine} subsets of {inputs} inputs, which is too many to "
                f"finish; it tolerates at most {most} of them, so use multi-krum or caf"
            )

    def combine(self, cloud: Cloud, byzantine: int, context: Context) -> Tensor:
        distances = cloud.pairwise()
        # Dropping f inputs removes fewer than 2fn pairs, so the search gets no further.
        pairs = np.argsort(-distances, axis=None)[: 2 * byzantine * cloud.count + 1]
        return cloud.mean_of(selection.least_diameter(distances, pairs, byzantine).nonzero()[0])


class Smea(CloudRule):
    """The mean of the `n - f` inputs whose largest variance is least (Allouah et al., 2023)."""

    name = "smea"

    def check(self, inputs: int, byzantine: int) -> None:
        # The binomial is at least 2^f, and slow to compute for a large f.
        if byzantine > 40 or math.comb(inputs, byzantine) * inputs**2 > _MOST_SMEA_WORK:
            raise InputError(
                f"smea would search every way to drop {byzantine} of {inputs} inputs, which is too "
                "many to finish; use caf, which has a like guarantee"
            )

    def combine(self, cloud: Cloud, byzantine: int, context: Context) -> Tensor:
        gram, keep = cloud.gram(), cloud.count - byzantine
        # A good first guess lets the search skip most subsets.
        best = np.sort(nearest(cloud.pairwise()[gram.diagonal().argmin()], keep))
        subset = np.arange(keep)
        least, first = _top_scatter(gram, best), _top_scatter(gram, subset)
        if first <= least:
            best, least = subset.copy(), first
        while least > 0 and selection.next_tighter(gram, subset, least * (1 - 1e-12)):
            if (found := _top_scatter(gram, subset)) < least:
                best, least = subset.copy(), found
        return cloud.mean_of(best)


def _top_scatter(gram: Array, rows: Indices) -> float:
    """The largest eigenvalue of some rows' scatter about their own mean."""
    matrix, trace = scatter(gram[rows[:, None], rows], np.full(len(rows), 1 / len(rows)))
    return float(np.linalg.eigvalsh(matrix)[-1] * trace * len(rows))
