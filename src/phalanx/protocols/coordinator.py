"""What the coordinator half of every protocol works with."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from phalanx.aggregators.defence import Defence, screen
from phalanx.core.errors import DivergenceError
from phalanx.core.memory import nest, unnest
from phalanx.core.messages import Arrays, Channel, Field, Replies, Request
from phalanx.core.random import Key
from phalanx.kernels import order
from phalanx.kernels.rows import mix
from phalanx.objectives.base import Space
from phalanx.protocols.evaluation.suspicion import Suspicion


class Coordinator:
    """The coordinator's state, and the steps that rounds are made of. It never sees data."""

    def __init__(
        self,
        channel: Channel,
        defence: Defence,
        space: Space,
        buffers: Tensor | None,
        count: int,
        key: Key,
    ) -> None:
        self.channel, self.defence, self.space, self.key = channel, defence, space, key
        self.count = count
        """How many parties there are."""
        self.size = len(space.start)
        self.round = 0
        """How many rounds are complete."""
        self.pace = 1.0
        """The schedule's factor on step sizes in this round."""
        self.state: Arrays = {"point": space.start}
        """Tensors here are replaced, never changed in place."""
        if buffers is not None:
            self.state["buffers"] = buffers
        self.suspicion = Suspicion(count, key)

    def gather(self, request: Request) -> Replies:
        """Make an exchange that returns vectors, and screen them.

        The model's buffers ride along. They are combined by the median under a robust
        aggregator and otherwise by the mean, and nothing else touches them.
        """
        if request.least < self.defence.least:
            request.least = self.defence.least
        replies = self._exchange(request, least=1)
        if "buffers" in self.state:
            theirs = replies.extras["buffers"]
            robust = self.defence.aggregator.robust
            self.state["buffers"] = order.median(theirs) if robust else theirs.mean(dim=0)
        return replies

    def sample(self, request: Request) -> Replies:
        """`gather` from a cohort that attackers may fill: none need remain, and buffers stay."""
        request.least = 0
        return self._exchange(request, least=0)

    def _exchange(self, request: Request, least: int) -> Replies:
        if (buffers := self.state.get("buffers")) is not None:
            request.arrays["buffers"] = buffers
            request.extras = {**request.extras, "buffers": Field(buffers.shape, buffers.dtype)}
        replies = self._screened(self.channel.exchange(request), least)
        self.channel.acknowledge(replies.parties)
        return replies

    def _screened(self, replies: Replies, least: int = 1) -> Replies:
        rejected = screen(replies.vectors)
        for extra in replies.extras.values():
            if extra.is_floating_point() and len(extra):
                rejected = np.union1d(rejected, screen(extra.reshape(len(extra), -1)))
        if not len(rejected):
            return replies
        self.suspicion.reject(replies.parties[rejected])
        if len(rejected) > self.defence.byzantine or len(replies.parties) - len(rejected) < least:
            raise DivergenceError(
                f"{len(rejected)} of {len(replies.parties)} replies were non-finite or "
                f"overflowing, and {self.defence.byzantine} are tolerated"
            )
        return replies.without(rejected)

    def aggregate(self, replies: Replies) -> Tensor:
        """`[d]`: the defence's answer to the screened vectors."""
        aggregate = self.defence.aggregate(
            replies.vectors, self.round, replies.faulty, "", replies.parties
        )
        self.suspicion.observe(self.round, replies, aggregate)
        return aggregate

    def descend(self, direction: Tensor, lr: float) -> None:
        """Step against `direction`, at the schedule's pace."""
        self.move(mix(self.state["point"], 1.0, direction, -lr * self.pace))

    def move(self, point: Tensor) -> None:
        """Adopt a fresh tensor as the model, projected if the objective has constraints."""
        if self.space.project is not None:
            self.space.project(point)
        self.state["point"] = point

    def metrics(self) -> dict[str, float]:
        """Further columns for `metrics.csv`."""
        return {}

    def details(self) -> dict[str, Any]:
        """Further JSON for `summary.json`."""
        return {"suspicion": self.suspicion.table()}

    def snapshot(self) -> Arrays:
        """All state, for a checkpoint."""
        return nest(
            state=self.state,
            defence=self.defence.state,
            suspicion=self.suspicion.state,
            clock={"round": torch.tensor(self.round)},
        )

    def restore(self, snapshot: Arrays) -> None:
        self.state, self.defence.state = unnest(snapshot, "state"), unnest(snapshot, "defence")
        self.suspicion.state = {k: v.cpu() for k, v in unnest(snapshot, "suspicion").items()}
        self.round = int(snapshot["clock/round"])
