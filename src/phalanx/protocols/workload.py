"""How many local steps each party takes."""

from dataclasses import dataclass

import numpy as np

from phalanx.estimators.base import Step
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

    def counts(self, step: Step) -> Indices:
        """`[k]`: the steps that `step.parties` take in this round."""
        if self.steps_per_row is not None:
            wanted = step.oracle.shares.counts[step.parties] * self.steps_per_row
            # Without the slack, rounding could turn an exact 3 into 4.
            return np.ceil(wanted * (1 - 1e-12)).clip(1, self.steps).astype(np.int64)
        if self.fewest is None:
            return np.full(len(step.parties), self.steps)
        draws = party_streams(step.key.seed("steps", step.round), step.parties)
        return self.fewest + draws % (self.steps - self.fewest + 1)
