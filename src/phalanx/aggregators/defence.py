"""An aggregator at work: the screen, the steps before the rule, and the rule."""

import torch
from torch import Tensor

from phalanx.aggregators.base import NO_CONTEXT, Aggregator, CloudRule, Context
from phalanx.aggregators.cloud import Cloud, cloud_of
from phalanx.core.errors import RunError
from phalanx.core.messages import Arrays
from phalanx.core.random import Key
from phalanx.kernels import rows
from phalanx.kernels.jit import Indices

# A squared norm this far below the type's maximum leaves room for sums of squared distances.
_LIMITS = {dtype: torch.finfo(dtype).max * 1e-6 for dtype in (torch.float32, torch.float64)}


def screen(vectors: Tensor) -> Indices:
    """The rows of `[n, d]` vectors that are non-finite, or so large that sums would overflow."""
    return rows.oversized_rows(vectors, _LIMITS[vectors.dtype])


class Defence:
    """Applies an aggregator round after round, to however many vectors are present."""

    def __init__(self, aggregator: Aggregator, byzantine: int, key: Key) -> None:
        self.aggregator, self.byzantine, self.key = aggregator, byzantine, key
        self.least = aggregator.least_inputs(byzantine)
        """The fewest vectors that a round needs."""
        self.state: Arrays = {}
        """What a rule remembers between rounds; it is checkpointed."""
        self._bucket_sizes: dict[tuple[int, int], int] = {}
        self._steps = [step.apply for step in aggregator.steps()]
        # A subclass of a built-in rule may replace `aggregate`, which must then be called.
        shares_cloud = type(aggregator).aggregate is CloudRule.aggregate
        self._rule = aggregator if shares_cloud and isinstance(aggregator, CloudRule) else None
        self._remembers = self._rule is not None and self._rule.remembers

    def aggregate(
        self,
        vectors: Tensor,
        round: int,
        faulty: int = 0,
        slot: str = "",
        parties: Indices | None = None,
    ) -> Tensor:
        """Combine screened `[k, d]` vectors, which are those of `parties` if some are missing.

        Each of the `faulty` parties already rejected counts as one of the tolerated. A protocol
        that aggregates several quantities in a round gives each its own `slot`.
        """
        if self._rule is None and not self._steps:
            byzantine = max(self.byzantine - faulty, 0)
            self._bucket_size(vectors.shape[0], byzantine)
            return self.aggregator.aggregate(vectors, byzantine)
        return self.combine(cloud_of(vectors), round, faulty, slot, parties)

    def combine(
        self, cloud: Cloud, round: int, faulty: int, slot: str, parties: Indices | None
    ) -> Tensor:
        """`aggregate`, for vectors that are already a cloud."""
        byzantine = self.byzantine - faulty if faulty < self.byzantine else 0
        count = cloud.count
        size = self._bucket_sizes.get((count, byzantine)) or self._bucket_size(count, byzantine)
        seed = self.key.seed("buckets", round) if size > 1 else 0
        for apply in self._steps:
            cloud = apply(cloud, byzantine, size, seed)
        if self._rule is None:
            return self.aggregator.aggregate(cloud.vectors(), byzantine)
        if self._remembers:
            name = f"previous:{slot}"
            context = Context(self.state.get(name), parties)
            result = self.state[name] = self._rule.combine(cloud, byzantine, context)
            return result
        whole = parties is None or parties[-1] < count
        return self._rule.combine(cloud, byzantine, NO_CONTEXT if whole else Context(None, parties))

    def _bucket_size(self, count: int, byzantine: int) -> int:
        """The configured size, or a smaller one if that would leave the rule too few inputs."""
        rule = self.aggregator
        size = min(rule.bucket_size or 1, rule.largest_bucket(count, byzantine))
        if size == 0:
            least = rule.least_inputs(byzantine)
            raise RunError(f"{rule.label} needs {least} usable vectors, but a round had {count}")
        self._bucket_sizes[count, byzantine] = size
        return size

    def rehearsal(self) -> "Defence":
        """A copy for an attacker to probe: the same rule and state, but other buckets."""
        twin = Defence(self.aggregator, self.byzantine, Key.from_seed(self.key.seed("rehearsal")))
        twin.state = dict(self.state)
        return twin
