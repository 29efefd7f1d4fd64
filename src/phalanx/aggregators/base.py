"""The `[aggregator]` table."""

from abc import abstractmethod
from typing import ClassVar

from pydantic import PositiveInt
from torch import Tensor

from phalanx.core.errors import InputError
from phalanx.core.parts import Part


class Aggregator(Part):
    """A rule from `[n, d]` vectors to one `[d]` vector."""

    section = "aggregator"
    package = "phalanx.aggregators"
    robust: ClassVar[bool] = True

    bucket_size: PositiveInt | None = None
    """Average random groups of this many vectors first; 1 turns bucketing off. In training the
    default is 2 where that leaves the rule enough inputs."""

    @abstractmethod
    def aggregate(self, vectors: Tensor, byzantine: int) -> Tensor:
        """Combine finite vectors, of which up to `byzantine` are bad. Leave them unchanged."""

    def least_inputs(self, byzantine: int) -> int:
        """The fewest vectors with which the rule tolerates `byzantine` bad ones."""
        return 2 * byzantine + 1

    def largest_bucket(self, count: int, byzantine: int) -> int:
        """The largest bucket that leaves enough of `count` inputs; 0 if there are too few."""
        least = self.least_inputs(byzantine)
        return count if least == 1 else max(count - 1, 0) // (least - 1)

    def resolve(self, count: int, byzantine: int) -> "Aggregator":
        """These settings for `count` parties, with defaults filled in; refuses too few."""
        largest, least = self.largest_bucket(count, byzantine), self.least_inputs(byzantine)
        if largest == 0:
            most = max((f for f in range(count) if self.largest_bucket(count, f)), default=None)
            advice = "use more parties" if most is None else f"{count} tolerate at most {most}"
            raise InputError(
                f"{self.label} needs at least {least} parties to tolerate {byzantine} Byzantine, "
                f"but there are {count}; {advice}"
            )
        if self.bucket_size is None:
            return self.replace(bucket_size=min(2, largest) if self.robust and byzantine else 1)
        if self.bucket_size > largest and least > 1:
            raise InputError(
                f"{self.label} needs at least {least} inputs to tolerate {byzantine} Byzantine, "
                f"but {count} parties in buckets of {self.bucket_size} give "
                f"{-(-count // self.bucket_size)}; set aggregator.bucket_size to {largest}"
            )
        return self


def default_defence(linear: bool) -> Aggregator:
    """The robust aggregator for a run that names none."""
    return Aggregator.make("geometric-median")
