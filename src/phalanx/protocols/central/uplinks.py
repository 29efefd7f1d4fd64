"""Ways of sending an estimate: as it is, or as a compressed increment."""

from dataclasses import dataclass

import torch
from torch import Tensor

from phalanx.compressors.base import DENSE, Compressor
from phalanx.core.messages import Arrays, Replies, Request
from phalanx.estimators.base import Estimator, Step
from phalanx.estimators.recursive import Page
from phalanx.protocols.central.rounds import Uplink
from phalanx.protocols.coordinator import Coordinator


def compressed(compressor: Compressor, step: Step, vectors: Tensor) -> Arrays:
    """The parties' messages for `[k, d]` vectors."""
    seed = 0 if compressor is DENSE else step.seed("compressor")
    return compressor.compress(vectors, seed, step.parties)


def mirror(coordinator: Coordinator) -> Tensor:
    """`[n, d]`: the coordinator's copy of a vector that each party holds. It starts at zero."""
    state = coordinator.state
    if "mirror" not in state:
        state["mirror"] = state["point"].new_zeros(coordinator.count, coordinator.size)
    return state["mirror"]


def update_mirror(coordinator: Coordinator, replies: Replies, rows: Tensor) -> None:
    """Set the mirrored vectors of the parties that replied."""
    if len(replies.parties) < coordinator.count:
        present = torch.from_numpy(replies.parties).to(rows.device)
        rows = mirror(coordinator).index_copy(0, present, rows)
    coordinator.state["mirror"] = rows


@dataclass(frozen=True)
class Direct(Uplink):
    """The estimate itself goes through the compressor."""

    compressor: Compressor

    def prepare(self, coordinator: Coordinator, request: Request, refresh: bool) -> None:
        request.codec = self.compressor

    def send(self, step: Step, estimator: Estimator, request: Request) -> Arrays:
        return compressed(self.compressor, step, estimator.estimate(step, request.arrays["point"]))


@dataclass(frozen=True)
class OnAggregate(Uplink):
    """A compressed increment, which the coordinator adds to its last aggregate."""

    compressor: Compressor

    def prepare(self, coordinator: Coordinator, request: Request, refresh: bool) -> None:
        state = coordinator.state
        request.codec = DENSE if refresh else self.compressor
        if not refresh:
            request.base = state["aggregate"]
            request.arrays["previous"] = state["previous"]
        state["previous"] = state["point"]

    def send(self, step: Step, estimator: Estimator, request: Request) -> Arrays:
        assert isinstance(estimator, Page)
        point = request.arrays["point"]
        if step.refresh:
            return compressed(DENSE, step, step.full_gradients(point))
        increment = estimator.increment(step, point, request.arrays["previous"])
        return compressed(self.compressor, step, increment)

    def receive(self, coordinator: Coordinator, replies: Replies) -> Tensor:
        aggregate = coordinator.state["aggregate"] = coordinator.aggregate(replies)
        return aggregate


@dataclass(frozen=True)
class OnOwnVector(Uplink):
    """A compressed increment, which the coordinator adds to that party's last vector."""

    compressor: Compressor

    def prepare(self, coordinator: Coordinator, request: Request, refresh: bool) -> None:
        request.codec = DENSE if refresh else self.compressor
        request.base = None if refresh else mirror(coordinator)

    def send(self, step: Step, estimator: Estimator, request: Request) -> Arrays:
        assert isinstance(estimator, Page)
        point = request.arrays["point"]
        previous = step.previous(point)
        if step.refresh:
            return compressed(DENSE, step, step.full_gradients(point))
        increment = estimator.increment(step, point, previous)
        if len(late := step.memory.lacking("previous")):
            # The mirror of a party that has missed every round so far is still zero.
            increment[late] = step.full_gradients(point)[late]
        return compressed(self.compressor, step, increment)

    def receive(self, coordinator: Coordinator, replies: Replies) -> Tensor:
        update_mirror(coordinator, replies, replies.vectors)
        return coordinator.aggregate(replies)
