"""Local steps without waiting: the coordinator moves whenever its buffer is full."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phalanx.core.messages import Replies, Request
from phalanx.kernels.jit import Indices
from phalanx.protocols.coordinator import Coordinator
from phalanx.protocols.local.corrections import Walk
from phalanx.protocols.local.discounts import Discount
from phalanx.protocols.local.rounds import Local, scaled


@dataclass(frozen=True)
class Buffered(Local):
    """A round takes the first `cohort` updates to arrive, from as many different parties.

    A party states neither its step count nor its version: it divides by the one itself, and the
    runner recorded the other. So neither can buy weight.
    """

    discount: Discount | None = None

    @property
    def paces_server(self) -> bool:
        """A party cannot know the round in which its update will count."""
        return True

    def draw_cohort(self, coordinator: Coordinator) -> None:
        return None

    def request(self, coordinator: Coordinator) -> Request:
        request = super().request(coordinator)
        request.quorum = self.cohort
        return request

    def combine(self, coordinator: Coordinator, replies: Replies) -> Tensor:
        assert replies.versions is not None
        staleness = coordinator.round - replies.versions
        seen = _histogram(coordinator)
        counts = np.bincount(staleness, minlength=len(seen))
        counts[: len(seen)] += seen
        coordinator.state["staleness"] = torch.from_numpy(counts)
        if self.discount is not None:
            replies = scaled(replies, self.discount.weights(staleness))
        return coordinator.aggregate(replies)

    def metrics(self, coordinator: Coordinator) -> dict[str, float]:
        counts = _histogram(coordinator)
        return {"mean_staleness": float(counts @ np.arange(len(counts)) / max(counts.sum(), 1))}

    def details(self, coordinator: Coordinator) -> dict[str, Any]:
        return {"staleness": _histogram(coordinator).tolist()}


class PerStep(Buffered):
    """The client-centric protocol: a party sends `(x - y) / K` after any number `K` of steps."""

    def outgoing(self, walk: Walk, update: Tensor) -> Tensor:
        return update.div_(torch.from_numpy(walk.counts).to(update)[:, None])


class Mixing(Buffered):
    """A party sends `-y`, to which the coordinator adds its newest `x`.

    Stepping against that moves the model toward `y`, whichever version `y` grew from.
    """

    def request(self, coordinator: Coordinator) -> Request:
        request = super().request(coordinator)
        request.base = coordinator.state["point"]
        return request

    def outgoing(self, walk: Walk, update: Tensor) -> Tensor:
        return update.sub_(walk.start)


def _histogram(coordinator: Coordinator) -> Indices:
    """How many updates so far were 0, 1, 2, ... rounds old."""
    counts = coordinator.state.get("staleness")
    return np.zeros(0, np.int64) if counts is None else counts.numpy(force=True)
