"""How many local steps each party takes."""

from dataclasses import dataclass

import numpy as np

from phalanx.core.random import Key
from phalanx.kernels.jit import Indices
from phalanx.kernels.sampling import party_streams


@dataclass(frozen=True)
class Workload:
    """`steps` for everyone, unless `fewest` or `steps_per_row` lets the number differ."""

    steps: int
    """The most that any party takes."""
    fewest: int | None = None
    """Each party picks a number from here up to `steps`, afresh in every round."""
    steps_per_row: float | None = None
    """Each party takes steps in proportion to its rows."""

    @property
    def varies(self) -> bool:
        return self.fewest is not None or self.steps_per_row is not None

    @property
    def bounds(self) -> tuple[int, int]:
        """The fewest and the most steps that an honest party can take."""
        return 1 if self.steps_per_row else self.fewest or self.steps, self.steps

    def typical(self, rows: float) -> float:
        """The mean number of steps of a party with this many rows."""
        if self.steps_per_row is None:
            return sum(self.bounds) / 2
        return min(max(rows * self.steps_per_row, 1), self.steps)

    def counts(self, key: Key, parties: Indices, rows: Indices, rounds: int | Indices) -> Indices:
        """`[k]`: the steps that `parties` take on the models of `rounds`, given everyone's rows."""
        if self.steps_per_row is not None:
            # Without the slack, rounding could turn an exact 3 into 4.
            wanted = rows[parties] * self.steps_per_row * (1 - 1e-12)
            return np.ceil(wanted).clip(1, self.steps).astype(np.int64)
        if self.fewest is None:
            return np.full(len(parties), self.steps)
        draws = party_streams(key.seed("steps"), (parties << 32) + rounds)
        return self.fewest + draws % (self.steps - self.fewest + 1)
