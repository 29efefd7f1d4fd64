"""How a party combines its own vector with its neighbours'."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from phalanx.aggregators.defence import screen
from phalanx.core.peers import MISSING, Inbox
from phalanx.kernels import edges
from phalanx.kernels.jit import Array, Indices


class Mixing(ABC):
    """`own + sum_j weight_j (neighbour_j - own)`. A missing neighbour's weight stays at home."""

    def mix(self, own: Tensor, inbox: Inbox) -> tuple[Tensor, int]:
        """The mixed `[k, d]` vectors, and how many links brought nothing usable."""
        usable = inbox.sources != MISSING
        faulty = np.zeros(len(own), np.int64)
        if len(rejected := screen(inbox.vectors)):
            proved = np.isin(inbox.sources, rejected)
            faulty = np.bincount(inbox.targets[proved], minlength=len(own))
            usable &= ~proved
        if lost := len(usable) - np.count_nonzero(usable):
            kept = (array[usable] for array in (inbox.sources, inbox.targets, inbox.weights))
            inbox = Inbox(inbox.vectors, *kept)
        weights = self.weights(own, inbox, faulty)
        return edges.pull(own, inbox.vectors, inbox.sources, inbox.targets, weights), int(lost)

    @abstractmethod
    def weights(self, own: Tensor, inbox: Inbox, faulty: Indices) -> Array:
        """A weight for each link of a screened inbox. `faulty` counts each party's rejections."""


class Weighted(Mixing):
    """The topology's own weights."""

    def weights(self, own: Tensor, inbox: Inbox, faulty: Indices) -> Array:
        return inbox.weights


@dataclass(frozen=True)
class Clipped(Mixing):
    """Each difference is clipped to a radius (He, Karimireddy and Jaggi, 2022).

    By default the radius is the largest distance once the `byzantine` largest are set aside.
    """

    byzantine: int
    radius: float | None = None

    def weights(self, own: Tensor, inbox: Inbox, faulty: Indices) -> Array:
        lengths = edges.lengths(own, inbox.vectors, inbox.sources, inbox.targets)
        radii = np.full(len(own), self.radius or 0.0)
        if self.radius is None:
            near = _near(lengths, inbox.targets, self.byzantine - faulty)
            np.maximum.at(radii, inbox.targets[near], lengths[near])
        limits = radii[inbox.targets]
        shrink = np.divide(limits, lengths, out=np.ones_like(lengths), where=lengths > limits)
        return np.asarray(inbox.weights * shrink)


@dataclass(frozen=True)
class Nearest(Mixing):
    """The `byzantine` farthest are dropped, and the rest weigh alike (Farhadkhani et al., 2023)."""

    byzantine: int

    def weights(self, own: Tensor, inbox: Inbox, faulty: Indices) -> Array:
        lengths = edges.lengths(own, inbox.vectors, inbox.sources, inbox.targets)
        near = _near(lengths, inbox.targets, self.byzantine - faulty)
        return np.asarray(near / (1 + np.bincount(inbox.targets, near))[inbox.targets])


def _near(lengths: Array, targets: Indices, dropped: Indices) -> Array:
    """A mask of the links that are left once each party drops its `dropped` longest."""
    ranks = np.empty_like(targets)
    first = np.searchsorted(targets, targets)
    ranks[np.lexsort((-lengths, targets))] = np.arange(len(targets)) - first
    return np.asarray(ranks >= dropped[targets])
