"""Normalised averaging: parties that take more steps do not pull the model their way."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from phalanx.core.messages import Replies, Request
from phalanx.kernels.jit import Array, Indices
from phalanx.protocols.coordinator import Coordinator
from phalanx.protocols.local.corrections import Walk
from phalanx.protocols.local.rounds import COUNT, Local, capped

_STEPS_CAP = 10.0
"""A claimed step count is believed up to this multiple of the median one."""


@dataclass(frozen=True)
class Normalised(Local):
    """Each party divides its update by the total weight `a_i` of the gradients in it, and the
    coordinator multiplies the aggregate by the parties' mean `a_i`.

    Claimed step counts set only that common factor. Under a robust rule it is their median.
    """

    proximal: float = 0.0
    """The weight of the descent's proximal correction."""

    def request(self, coordinator: Coordinator) -> Request:
        request = super().request(coordinator)
        request.extras = {**request.extras, "steps": COUNT}
        return request

    def claims(self, walk: Walk) -> dict[str, Indices]:
        return super().claims(walk) | {"steps": walk.counts}

    def outgoing(self, walk: Walk, update: Tensor) -> Tensor:
        totals = self._lengths(walk.counts)
        if pull := float(walk.rate) * self.proximal:
            totals = (1 - (1 - pull) ** walk.counts) / pull
        return update.div_(torch.from_numpy(totals).to(update)[:, None])

    def combine(self, coordinator: Coordinator, replies: Replies) -> Tensor:
        fewest, most = self.descent.workload.bounds
        lengths = self._lengths(capped(replies.extras["steps"], _STEPS_CAP).clip(fewest, most))
        if coordinator.defence.aggregator.robust:
            factor = np.median(lengths)
        else:
            factor = np.average(lengths, weights=self.weights(replies))
        return super().combine(coordinator, replies) * float(factor)

    def _lengths(self, counts: Array) -> Array:
        """How far `counts` steps go along a constant gradient, in single steps."""
        decay = self.descent.momentum
        return np.asarray((counts - decay * (1 - decay**counts) / (1 - decay)) / (1 - decay))
