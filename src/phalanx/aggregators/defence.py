"""An aggregator at work: the screen, the steps before the rule, and the rule."""

import numpy as np
import torch
from torch import Tensor

from phalanx.aggregators.base import Aggregator, CloudRule, Context
from phalanx.aggregators.cloud import Cloud, cloud_of
from phalanx.core.errors import RunError
from phalanx.core.messages import Arrays
from phalanx.core.random import Key
from phalanx.core.shapes import mismatch
from phalanx.kernels import fused, rows
from phalanx.kernels.bridge import to_array, to_tensor
from phalanx.kernels.jit import Indices

# A squared norm this far below the type's maximum leaves room for sums of squared distances.
LIMITS = {dtype: torch.finfo(dtype).max * 1e-6 for dtype in (torch.float32, torch.float64)}


def screen(vectors: Tensor) -> Indices:
    """The rows of `[n, d]` vectors that are non-finite, or so large that sums would overflow."""
    return rows.oversized_rows(vectors, LIMITS[vectors.dtype])


class Defence:
    """Applies an aggregator round after round, to however many vectors are present."""

    def __init__(self, aggregator: Aggregator, byzantine: int, key: Key) -> None:
        self.aggregator, self.byzantine, self.key = aggregator, byzantine, key
        self.least = aggregator.least_inputs(byzantine)
        """The fewest vectors that a round needs."""
        self.state: Arrays = {}
        """What a rule remembers between rounds; it is checkpointed."""
        self.buckets = (aggregator.bucket_size or 1) > 1
        self._bucket_sizes: dict[tuple[int, int], int] = {}
        self._steps = [step.apply for step in aggregator.steps()]
        # A subclass of a built-in rule may replace `aggregate`, which must then be called.
        self.shares_cloud = type(aggregator).aggregate is CloudRule.aggregate
        self._rule = aggregator if self.shares_cloud and isinstance(aggregator, CloudRule) else None
        self._built_in = aggregator.is_built_in()
        self._fused: dict[tuple[tuple[int, ...], int], fused.Fused | None] = {}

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
        byzantine = self.byzantine - faulty if faulty < self.byzantine else 0
        if self._rule is None:
            if not self._steps and vectors.shape[0] >= self.least:
                return self._plain(vectors, byzantine)
        elif vectors.is_cpu:
            array = to_array(vectors)
            if (shape := (array.shape, byzantine)) not in self._fused:
                self._fused[shape] = self._fuse(self._rule, len(array), array.size, byzantine)
            if shortcut := self._fused[shape]:
                out = np.empty(array.shape[1], array.dtype)
                if shortcut(np.ascontiguousarray(array), self._seed(round), out):
                    return to_tensor(out)
        return self.combine(cloud_of(vectors), round, faulty, slot, parties)

    def combine(
        self, cloud: Cloud, round: int, faulty: int, slot: str, parties: Indices | None
    ) -> Tensor:
        """`aggregate`, for inputs that may not have been formed yet."""
        context = Context(self.state.get(f"previous:{slot}"), parties)
        result = self.apply(cloud, max(self.byzantine - faulty, 0), self._seed(round), context)
        if self.aggregator.remembers:
            self.state[f"previous:{slot}"] = result
        return result

    def apply(self, cloud: Cloud, byzantine: int, seed: int, context: Context) -> Tensor:
        """The steps and the rule, for a caller that keeps the key and the state itself."""
        count = cloud.count
        size = self._bucket_sizes.get((count, byzantine)) or self._bucket_size(count, byzantine)
        for step in self._steps:
            cloud = step(cloud, byzantine, size, seed)
        if self._rule is None:
            return self._plain(cloud.vectors(), byzantine)
        return self._rule.combine(cloud, byzantine, context)

    def _plain(self, vectors: Tensor, byzantine: int) -> Tensor:
        rule = self.aggregator
        result = rule.aggregate(vectors, byzantine)
        if not self._built_in and (problem := mismatch(result, [vectors.shape[1:]], vectors.dtype)):
            raise RunError(f"the aggregator {rule.label} {problem}")
        return result

    def _seed(self, round: int) -> int:
        return self.key.seed("buckets", round) if self.buckets else 0

    def _fuse(self, rule: CloudRule, count: int, values: int, byzantine: int) -> fused.Fused | None:
        if rule.pre or count > fused.MOST_ROWS or values > fused.MOST_VALUES:
            return None
        return rule.fuse(count, self._bucket_size(count, byzantine), byzantine)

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
