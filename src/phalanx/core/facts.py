"""What the parties say about their data at set-up."""

from dataclasses import dataclass

import numpy as np

from phalanx.kernels.jit import Array


@dataclass(frozen=True)
class Facts:
    """Per-party measurements, read in ways that the tolerated liars cannot move far."""

    measured: dict[str, Array]
    """Each array has one row for every party that answered."""
    byzantine: int
    count: int
    """How many parties there are."""
    size: int
    """The length of a point."""
    rounds: int

    def typical(self, name: str) -> float:
        """The median party's value."""
        return float(np.median(self.measured[name]))

    def high(self, name: str) -> float:
        """The largest value once the tolerated number of larger ones is set aside."""
        values = np.sort(self.measured[name])
        return float(values[max(len(values) - 1 - self.byzantine, len(values) // 2)])
