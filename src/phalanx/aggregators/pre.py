"""Pre-aggregators: steps that bring the inputs closer together before a rule sees them."""

from abc import abstractmethod

import numpy as np
from pydantic import PositiveFloat

from phalanx.aggregators.cloud import Cloud
from phalanx.core.parts import Part
from phalanx.kernels.jit import Array, kernel


def clipping_factors(squared_lengths: Array, squared_radius: float, scale: float = 1.0) -> Array:
    """What to multiply vectors by so that none is longer than the radius, times `scale`."""
    factors = np.empty(len(squared_lengths))
    _clipping_factors(squared_lengths, squared_radius, scale, factors)
    return factors


@kernel
def _clipping_factors(squares: Array, squared_radius: float, scale: float, out: Array) -> None:
    radius = np.sqrt(squared_radius)
    for i, square in enumerate(squares):
        out[i] = scale * (radius / np.sqrt(square) if square > squared_radius else 1.0)


class PreAggregator(Part):
    """One entry of `aggregator.pre`."""

    section = "aggregator.pre"
    package = "phalanx.aggregators"

    @abstractmethod
    def apply(self, cloud: Cloud, byzantine: int, bucket_size: int, seed: int) -> Cloud:
        """The inputs of the next step. No more than `byzantine` of them may be bad."""


class Bucketing(PreAggregator):
    """The means of random groups of `aggregator.bucket_size` (Karimireddy et al., 2022)."""

    name = "bucketing"

    def apply(self, cloud: Cloud, byzantine: int, bucket_size: int, seed: int) -> Cloud:
        return cloud.bucketed(bucket_size, seed) if bucket_size > 1 else cloud


class Nnm(PreAggregator):
    """Nearest-neighbour mixing: the mean of each input's `n - f` nearest (Allouah et al., 2023)."""

    name = "nnm"

    def apply(self, cloud: Cloud, byzantine: int, bucket_size: int, seed: int) -> Cloud:
        return cloud.neighbour_means(max(cloud.count - byzantine, 1))


class Clipping(PreAggregator):
    """Shortens every input that is longer than a fixed radius."""

    name = "clipping"

    radius: PositiveFloat
    """The longest that an input may be."""

    def apply(self, cloud: Cloud, byzantine: int, bucket_size: int, seed: int) -> Cloud:
        lengths = cloud.squared_lengths()
        return cloud.scaled(clipping_factors(lengths, self.radius * self.radius))


class Arc(PreAggregator):
    """Adaptive clipping: the `2f(n - f) / n` longest shrink to the next (Allouah et al., 2025)."""

    name = "arc"

    def apply(self, cloud: Cloud, byzantine: int, bucket_size: int, seed: int) -> Cloud:
        clipped = 2 * byzantine * (cloud.count - byzantine) // cloud.count
        if clipped <= 0:
            return cloud
        lengths = cloud.squared_lengths()
        return cloud.scaled(clipping_factors(lengths, np.sort(lengths)[-1 - clipped]))
