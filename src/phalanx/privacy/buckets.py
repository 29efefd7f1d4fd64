"""Who is masked with whom. It follows from the settings, so nobody can regroup the parties."""

from collections.abc import Iterable
from dataclasses import dataclass

from phalanx.privacy.settings import SMALLEST_SUM


def threshold(members: int) -> int:
    """How many shares rebuild a secret: a majority."""
    return members // 2 + 1


def quorum(members: int) -> int:
    """How many of a bucket's vectors must arrive for their sum to be unmasked."""
    return max(threshold(members), SMALLEST_SUM)


def spare(margins: Iterable[int], needed: int) -> int:
    """How many losses surely leave `needed` buckets, given how many each bucket can bear."""
    costs = sorted(margin + 1 for margin in margins)
    return max(sum(costs[: max(len(costs) - needed + 1, 0)]) - 1, 0)


@dataclass(frozen=True)
class Buckets:
    """Party `i` is in bucket `i mod count`, for the whole run.

    >>> [list(bucket) for bucket in Buckets(parties=7, size=3).all()]
    [[0, 2, 4, 6], [1, 3, 5]]
    """

    parties: int
    size: int
    """The fewest members of a bucket."""

    @property
    def count(self) -> int:
        return self.parties // self.size

    @property
    def largest(self) -> int:
        return len(self.of(0))

    def of(self, party: int) -> range:
        return range(party % self.count, self.parties, self.count)

    def all(self) -> list[range]:
        return [self.of(first) for first in range(self.count)]

    def spare(self, needed: int) -> int:
        """How many parties may be absent, whichever they are, with `needed` buckets left."""
        return spare((len(bucket) - quorum(len(bucket)) for bucket in self.all()), needed)
