"""What is charged for."""

from typing import NamedTuple


class Mechanism(NamedTuple):
    """One release: a sum over a Poisson sample, with Gaussian noise."""

    rate: float
    """The chance that any one unit is in the sample."""
    noise: float
    """The noise's deviation, over the most that one unit can move the sum."""


UNPROTECTED = Mechanism(1.0, 0.0)
"""Stands for a run to which the party added no noise. Its epsilon is infinite."""
