"""Serverless training: each party keeps its own model, and mixes it with its neighbours'."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from phalanx.compressors.base import DENSE
from phalanx.core.messages import Arrays, Field, Request
from phalanx.estimators.base import Estimator, Step
from phalanx.kernels.rows import mix
from phalanx.objectives.base import Space
from phalanx.protocols.base import Protocol
from phalanx.protocols.central.uplinks import compressed
from phalanx.protocols.coordinator import Coordinator
from phalanx.protocols.gossip.graph import Graph
from phalanx.protocols.gossip.mixing import Mixing

_RECEIPT = {"whole": Field((), torch.bool)}


@dataclass(frozen=True)
class Gossip(Protocol):
    """`x = W (x - lr u)` at every party, for its own estimate `u`.

    With `tracking`, `u` gives way to `v = W (v + u - previous u)`, which follows the mean of
    everyone's estimates. The coordinator only paces the rounds, and collects the models when one
    is wanted for evaluation. What it collects never returns to the parties.
    """

    estimator: Estimator
    graph: Graph
    mixing: Mixing
    space: Space
    lr: float
    dual_lr: float | None = None
    """The step size of an ascending block, if it has its own."""
    tracking: bool = False
    mix_first: bool = False
    """`x = W x - lr u` instead."""

    def round(self, coordinator: Coordinator) -> None:
        state = coordinator.state
        # A lost vector would bias the trackers' sum for good, so they then start afresh.
        restart = int(state.get("broken_round", -2)) == coordinator.round - 1
        settings = {"pace": coordinator.pace, "restart": restart}
        least = coordinator.defence.least
        replies = coordinator.channel.exchange(
            Request("gossip", coordinator.round, {}, settings, extras=_RECEIPT, least=least)
        )
        coordinator.channel.acknowledge(replies.parties)
        if int(replies.extras["whole"].sum()) < coordinator.count:
            state["broken_round"] = torch.tensor(coordinator.round)

    def collect(self, coordinator: Coordinator) -> None:
        state = coordinator.state
        if int(state.get("collected_round", 0)) == coordinator.round:
            return
        request = Request("collect", coordinator.round, codec=DENSE, size=coordinator.size)
        replies = coordinator.gather(request)
        coordinator.move(coordinator.aggregate(replies).clone())
        squares = (replies.vectors - state["point"]).square_().sum(dim=1).sort().values
        honest = len(squares) - max(coordinator.defence.byzantine - replies.faulty, 0)
        state["consensus_error"] = squares[: max(honest, 1)].mean()
        state["collected_round"] = torch.tensor(coordinator.round)

    def answer(self, step: Step, request: Request) -> Arrays:
        memory, oracle, count = step.memory, step.oracle, len(step.parties)
        points = memory.get("point", lambda: self.space.start.repeat(count, 1))
        if (start := oracle.model.start_buffers) is not None:
            oracle.load_buffers(start, step.parties)
            oracle.buffers = memory.get("buffers", lambda: start.repeat(count, 1)).clone()
        if request.name == "collect":
            return compressed(DENSE, step, points)

        direction, lost = self.estimator.estimate(step, points), 0
        if self.tracking:
            direction, lost = self._track(step, direction, request.settings["restart"])
        pace = request.settings["pace"]
        if self.mix_first:
            points, more = self._swap(step, "model", points)
            points = self._descend(points, direction, pace)
        else:
            points, more = self._swap(step, "model", self._descend(points, direction, pace))
            if self.space.project is not None:
                self.space.project(points)
        memory.set("point", points)
        if oracle.buffers is not None:
            memory.set("buffers", oracle.buffers)
        return {"whole": torch.full((count,), lost + more == 0)}

    def _track(self, step: Step, estimates: Tensor, restart: bool) -> tuple[Tensor, int]:
        """Only `v - u` is kept: it sums to zero over the parties."""
        sent = estimates
        if not restart:
            sent = mix(step.memory.get("drift", lambda: torch.zeros_like(sent)), 1.0, sent, 1.0)
        trackers, lost = self._swap(step, "tracker", sent)
        step.memory.set("drift", mix(trackers, 1.0, estimates, -1.0))
        return trackers, lost

    def _descend(self, points: Tensor, direction: Tensor, pace: float) -> Tensor:
        moved = mix(points, 1.0, direction, -self.lr * pace)
        if self.dual_lr is not None and (block := self.space.ascending) is not None:
            moved[:, block] = points[:, block].sub(direction[:, block], alpha=self.dual_lr * pace)
        if self.space.project is not None:
            self.space.project(moved)
        return moved

    def _swap(self, step: Step, name: str, vectors: Tensor) -> tuple[Tensor, int]:
        links = self.graph.links(step.round)
        if not len(links):
            return vectors, 0
        assert step.peers is not None
        return self.mixing.mix(vectors, step.peers.swap(name, step.round, vectors, links))

    def metrics(self, coordinator: Coordinator) -> dict[str, float]:
        return {"consensus_error": float(coordinator.state.get("consensus_error", 0.0))}

    def details(self, coordinator: Coordinator) -> dict[str, Any]:
        return {"topology": self.graph.details()}
