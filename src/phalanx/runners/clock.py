"""The `[clock]` table."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from phalanx.core.errors import InputError
from phalanx.core.settings import Decay, Fraction, Settings
from phalanx.protocols.plan import Plan

Spread = Annotated[float, Field(ge=1)]

_AT_WORK_PER_SLOT = 10


class Clock(Settings):
    """Simulated time: how fast the parties are, and when they are there.

    An asynchronous method always runs on a clock. Any other does if this table is present.
    """

    section = "clock"

    speed: PositiveFloat = 1000.0
    """Row gradients a second at the fastest party."""
    spread: Spread = 10.0
    """The fastest party's speed over the slowest's. The others lie evenly between, in logs."""
    jitter: Decay = 0.0
    """Each job's computing time varies by up to this fraction, either way."""
    bandwidth: PositiveFloat | None = None
    """Bytes a second, each way, on the best link. Default: unlimited."""
    latency: NonNegativeFloat = 0.0
    """Seconds that a message takes, each way, on the best link."""
    link_spread: Spread = 1.0
    """How many times worse the worst link is, in both bandwidth and latency."""
    online: Fraction = 1.0
    """The share of each `period` for which a party can be reached, each at its own hours."""
    period: PositiveFloat | None = None
    """Seconds after which availability repeats, be it from `online` or from the trace."""
    dropout: float = Field(0.0, ge=0, le=0.99)
    """The chance that a job's reply is lost."""
    trace: str | None = None
    """A CSV file with a `party` column and any of `speed`, `bandwidth`, `latency`, and `start`
    and `end` of a time online. What it gives for a party replaces the settings above."""
    deadline: PositiveFloat | None = None
    """Synchronous methods: seconds after which an exchange goes on with the replies it has."""
    concurrency: PositiveInt | None = None
    """Asynchronous methods: how many parties work at once. Default: ten for each place in the
    buffer, or everyone if that is fewer."""
    rushing: bool = False
    """Whether attackers are always there and reply at once."""

    def resolve(self, plan: Plan, attackers: int) -> Self:
        """These settings with defaults filled in; refuses those that cannot work or act."""
        if plan.topology is not None:
            raise InputError("the clock times exchanges with a coordinator, not between neighbours")
        if self.online < 1 and self.period is None:
            raise InputError("clock.online needs clock.period: the seconds in one cycle")
        if self.period is not None and self.online == 1 and self.trace is None:
            raise InputError("clock.period needs clock.online below 1, or clock.trace")
        if self.link_spread > 1 and self.bandwidth is None and not self.latency:
            raise InputError("clock.link_spread needs clock.bandwidth or clock.latency")
        if self.rushing and not attackers:
            raise InputError("clock.rushing needs an attack")
        method, count = plan.method, plan.parties.count
        if not method.asynchronous:
            if self.concurrency is not None:
                raise InputError(
                    f"clock.concurrency is for asynchronous methods, not {method.label}"
                )
            return self
        if self.deadline is not None:
            raise InputError(f"clock.deadline is for synchronous methods, not {method.label}")
        buffer = method.inputs(plan)
        concurrency = self.concurrency or min(_AT_WORK_PER_SLOT * buffer, count)
        if concurrency < buffer:
            raise InputError(
                f"a buffer of {buffer} (method.cohort) can never fill with clock.concurrency = "
                f"{concurrency}: each place needs a party of its own"
            )
        if concurrency > count:
            raise InputError(f"clock.concurrency = {concurrency} is more than the {count} parties")
        return self.replace(concurrency=concurrency)
