"""Step-size schedules: a factor on `method.lr` for each round."""

import math
from abc import abstractmethod

from pydantic import NonNegativeInt, PositiveInt

from phalanx.core.parts import Part
from phalanx.core.settings import Fraction


class Schedule(Part):
    """Set as `method.schedule = "cosine"`, or as a table with a `name` and settings."""

    section = "method.schedule"
    package = "phalanx.protocols.schedules"

    warmup: NonNegativeInt = 0
    """Rounds over which the step size first rises linearly."""

    @abstractmethod
    def decay(self, round: int, rounds: int) -> float:
        """The factor for `round`, counted from 0, in a run of `rounds`."""

    def pace(self, round: int, rounds: int) -> float:
        decay = self.decay(round, rounds)
        return decay * (round + 1) / self.warmup if round < self.warmup else decay


class Constant(Schedule):
    """The same step size throughout."""

    name = "constant"

    def decay(self, round: int, rounds: int) -> float:
        return 1.0


class Stepwise(Schedule):
    """Multiplies the step size by `factor` at regular intervals."""

    name = "step"

    every: PositiveInt | None = None
    """Rounds between drops. Default: a third of the run."""
    factor: Fraction = 0.1
    """What each drop multiplies by."""

    def decay(self, round: int, rounds: int) -> float:
        return self.factor ** (round // (self.every or math.ceil(rounds / 3)))


class Cosine(Schedule):
    """Half a cosine wave, from the full step size down to zero at the end."""

    name = "cosine"

    def decay(self, round: int, rounds: int) -> float:
        return (1 + math.cos(math.pi * round / rounds)) / 2


class InverseSqrt(Schedule):
    """`1 / sqrt(1 + round / scale)`."""

    name = "inverse-sqrt"

    scale: PositiveInt = 100
    """Rounds before the decay is felt."""

    def decay(self, round: int, rounds: int) -> float:
        return 1 / math.sqrt(1 + round / self.scale)
