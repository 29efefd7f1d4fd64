"""The `[aggregator]` table."""

from abc import abstractmethod
from bisect import bisect_right
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import BeforeValidator, PositiveInt
from torch import Tensor

from phalanx.aggregators.cloud import Cloud, cloud_of
from phalanx.aggregators.pre import Bucketing, PreAggregator
from phalanx.core.errors import InputError
from phalanx.core.parts import Part
from phalanx.kernels.fused import Fused
from phalanx.kernels.jit import Indices


def _chain(spec: Any) -> tuple[PreAggregator, ...]:
    steps = tuple(map(PreAggregator.make, spec if isinstance(spec, list | tuple) else [spec]))
    if sum(isinstance(step, Bucketing) for step in steps) > 1:
        raise InputError(
            "aggregator.pre names bucketing twice; raise aggregator.bucket_size instead"
        )
    return steps


class Aggregator(Part):
    """A rule from `[n, d]` vectors to one `[d]` vector."""

    section = "aggregator"
    package = "phalanx.aggregators"
    robust: ClassVar[bool] = True
    remembers: ClassVar[bool] = False
    """Whether it uses `Context.previous`."""

    bucket_size: PositiveInt | None = None
    """Average random groups of this many vectors; 1 turns bucketing off. The default is 2 where
    `pre` names `bucketing`, and in training where `pre` is empty and enough inputs remain, except
    for `caf`, `monna`, and `geometric-median` with one bad party among five or six."""
    pre: Annotated[tuple[PreAggregator, ...], BeforeValidator(_chain)] = ()
    """Steps before the rule, in order: `arc`, `nnm`, `bucketing` or a table such as
    `{name = "clipping", radius = 2}`. Bucketing comes first unless it is placed here."""

    @abstractmethod
    def aggregate(self, vectors: Tensor, byzantine: int) -> Tensor:
        """Combine finite vectors, of which up to `byzantine` are bad. Leave them unchanged."""

    def least_inputs(self, byzantine: int) -> int:
        """The fewest vectors with which the rule tolerates `byzantine` bad ones."""
        return 2 * byzantine + 1

    def check(self, inputs: int, byzantine: int) -> None:
        """Refuse, with the reason, a number of inputs that is enough but cannot be served."""

    def largest_bucket(self, count: int, byzantine: int) -> int:
        """The largest bucket that leaves enough of `count` inputs; 0 if there are too few."""
        least = self.least_inputs(byzantine)
        return count if least == 1 else max(count - 1, 0) // (least - 1)

    def most_tolerated(self, count: int, byzantine: int) -> int:
        """How many bad ones, up to `byzantine`, `count` inputs tolerate; -1 if they are too few."""
        return bisect_right(range(byzantine + 1), count, key=self.least_inputs) - 1

    def resolve(self, count: int, byzantine: int) -> "Aggregator":
        """These settings for `count` parties, with defaults filled in; refuses too few."""
        largest, least = self.largest_bucket(count, byzantine), self.least_inputs(byzantine)
        if largest == 0:
            most = self.most_tolerated(count, byzantine)
            advice = "use more parties" if most < 0 else f"{count} tolerate at most {most}"
            raise InputError(
                f"{self.label} needs at least {least} parties to tolerate {byzantine} Byzantine, "
                f"but there are {count}; {advice}"
            )
        placed = any(isinstance(step, Bucketing) for step in self.pre)
        size = self.bucket_size or (2 if placed else self.default_bucket(largest, byzantine))
        if placed and size == 1:
            raise InputError("aggregator.pre names bucketing, but aggregator.bucket_size is 1")
        if size > largest and least > 1:
            advice = "drop bucketing" if placed and largest == 1 else ""
            raise InputError(
                f"{self.label} needs at least {least} inputs to tolerate {byzantine} Byzantine, "
                f"but {count} parties in buckets of {size} give {-(-count // size)}; "
                + (advice or f"set aggregator.bucket_size to {largest}")
            )
        resolved = self if size == self.bucket_size else self.replace(bucket_size=size)
        resolved.check(-(-count // size), byzantine)
        return resolved

    def default_bucket(self, largest: int, byzantine: int) -> int:
        """The bucket size in training when none is asked for."""
        return min(2, largest) if self.robust and byzantine and not self.pre else 1

    def describe(self) -> str:
        """The rule and what comes before it, in words."""
        buckets = f"buckets of {self.bucket_size}"
        names = [buckets if isinstance(step, Bucketing) else step.label for step in self.steps()]
        if not names:
            return self.label
        return f"{self.label} {'over' if names == [buckets] else 'after'} {', then '.join(names)}"

    def steps(self) -> tuple[PreAggregator, ...]:
        """`pre`, with bucketing in its place."""
        placed = any(isinstance(step, Bucketing) for step in self.pre)
        return self.pre if placed or (self.bucket_size or 1) == 1 else (Bucketing(), *self.pre)


class Context(NamedTuple):
    """What a rule may know besides its inputs."""

    previous: Tensor | None = None
    """Its last result."""
    parties: Indices | None = None
    """Whose vectors the inputs are; `None` if nobody is missing."""


class CloudRule(Aggregator):
    """A rule written on a `Cloud`, so that it shares passes and distances with the steps before."""

    @abstractmethod
    def combine(self, cloud: Cloud, byzantine: int, context: Context) -> Tensor:
        """`aggregate`, for inputs that may not have been formed yet."""

    def fuse(self, count: int, bucket_size: int, byzantine: int) -> Fused | None:
        """Bucketing and `combine` as one kernel, if there is one."""
        return None

    def aggregate(self, vectors: Tensor, byzantine: int) -> Tensor:
        return self.combine(cloud_of(vectors), byzantine, Context())


def a_fifth(count: int) -> int:
    """The default number of bad parties: at least one, given three or more."""
    return max(count // 5, int(count >= 3))


def default_defence(linear: bool) -> Aggregator:
    """The robust aggregator for a run that names none."""
    return Aggregator.make("geometric-median" if linear else "caf")
