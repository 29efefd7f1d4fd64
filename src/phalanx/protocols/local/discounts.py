"""Discounts: how much an update still counts after the model has moved on without it."""

from abc import abstractmethod

import numpy as np
from pydantic import NonNegativeInt, PositiveFloat

from phalanx.core.parts import Part
from phalanx.kernels.jit import Array, Indices


class Discount(Part):
    """Set as `method.discount = "hinge"`, or as a table with a `name` and settings."""

    section = "method.discount"
    package = "phalanx.protocols.local.discounts"

    @abstractmethod
    def weights(self, staleness: Indices) -> Array:
        """A factor in (0, 1] for updates that are `staleness` rounds old."""


class NoDiscount(Discount):
    """Every update counts in full."""

    name = "none"

    def weights(self, staleness: Indices) -> Array:
        return np.ones(len(staleness))


class Polynomial(Discount):
    """`(1 + staleness) ^ -power`."""

    name = "polynomial"

    power: PositiveFloat = 0.5
    """How fast the weight falls."""

    def weights(self, staleness: Indices) -> Array:
        return (1.0 + staleness) ** -self.power


class Hinge(Discount):
    """1 up to `grace` rounds, then `1 / (1 + slope (staleness - grace))`."""

    name = "hinge"

    grace: NonNegativeInt = 4
    """The staleness that costs nothing."""
    slope: PositiveFloat = 0.5
    """How fast the weight then falls."""

    def weights(self, staleness: Indices) -> Array:
        return 1 / (1 + self.slope * np.maximum(staleness - self.grace, 0))
