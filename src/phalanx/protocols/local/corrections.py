"""Corrections: interchangeable changes to the direction of the local steps."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from phalanx.core.messages import Arrays, Request
from phalanx.estimators.base import Step
from phalanx.kernels.jit import Indices
from phalanx.protocols.coordinator import Coordinator

Direction = Callable[[Tensor], Tensor]
"""From points to fresh `[k, d]` directions. Every call within one step uses the same batch."""


@dataclass(slots=True)
class Walk:
    """The local steps of `k` stacked parties in one round."""

    step: Step
    request: Request
    counts: Indices
    """`[k]`: how many steps each party takes."""
    rate: float | Tensor
    """The step size at this round's pace: `[d]` if the ascending block has its own."""
    moving: Indices | None = None
    """The positions of the parties that are still stepping, once some have finished."""
    notes: Arrays = field(default_factory=dict)
    """For corrections to keep things in until the round ends."""

    @property
    def start(self) -> Tensor:
        """`[d]`, or `[k, d]` where the parties fetched different versions."""
        return self.request.arrays["point"]

    def current(self, value: Tensor) -> Tensor:
        """The part of a `[d]` or `[k, d]` value that belongs to the parties still stepping."""
        return value if self.moving is None or value.ndim == 1 else value[self.moving]


class Correction:
    """A frozen description, whose hooks are listed in the order in which a round calls them."""

    reports = False
    """Whether `end` returns a vector for the coordinator."""

    def prepare(self, coordinator: Coordinator, request: Request) -> None:
        """Coordinator: add to `request` what the parties need. It may change the "pace"."""

    def begin(self, walk: Walk) -> None:
        """Parties: before the first step."""

    def direction(self, walk: Walk, points: Tensor, inner: Direction) -> Tensor:
        """Parties: the corrected direction at `points`. It may overwrite what `inner` returns,
        and must copy `points` to keep them."""
        return inner(points)

    def end(self, walk: Walk, update: Tensor) -> Tensor | None:
        """Parties: given the `[k, d]` update `x - y`, any `[k, d]` report, scaled as a gradient."""
        return None

    def receive(self, coordinator: Coordinator, report: Tensor | None, replies: int) -> None:
        """Coordinator: after the model has moved, with the aggregate of `replies` reports."""

    def forget(self, coordinator: Coordinator) -> None:
        """Coordinator: between rounds, some party has come back without its memory."""


@dataclass(frozen=True)
class Proximal(Correction):
    """Adds `weight * (y - x)`, which pulls the local model `y` to the one received."""

    weight: float

    def direction(self, walk: Walk, points: Tensor, inner: Direction) -> Tensor:
        direction = inner(points).add_(points, alpha=self.weight)
        return direction.sub_(walk.current(walk.start), alpha=self.weight)


@dataclass(frozen=True)
class ControlVariates(Correction):
    """Adds `c - c_i`, where `c_i` is the party's mean gradient in its last round (SCAFFOLD).

    If the aggregate is `exact`, parties report the change in `c_i`, and `c` stays the mean of all
    of them. The errors of a robust rule or a compressor would pile up in that sum for ever, so
    otherwise parties report `c_i` itself and `c` is a moving average of the aggregates.
    """

    exact: bool
    reports = True

    def prepare(self, coordinator: Coordinator, request: Request) -> None:
        state = coordinator.state
        if "variate" not in state:
            state["variate"] = torch.zeros_like(state["point"])
        request.arrays["variate"] = state["variate"]
        request.settings["era"] = int(state.get("era", 0))

    def begin(self, walk: Walk) -> None:
        shared = walk.request.arrays["variate"]
        memory, era = walk.step.memory, walk.request.settings["era"]
        own = memory.get("variate", lambda: torch.zeros_like(shared))
        if era:
            now = shared.new_full((len(walk.counts), 1), era)
            own = own * (memory.get("era", lambda: now - 1) == now)
            memory.set("era", now)
        walk.notes["shift"] = shared - own

    def direction(self, walk: Walk, points: Tensor, inner: Direction) -> Tensor:
        return inner(points).add_(walk.current(walk.notes["shift"]))

    def end(self, walk: Walk, update: Tensor) -> Tensor:
        counts = torch.from_numpy(walk.counts).to(update)[:, None]
        mean_direction = update.div(counts).div_(walk.rate)
        own = mean_direction - walk.notes["shift"]
        walk.step.memory.set("variate", own)
        return mean_direction.sub_(walk.request.arrays["variate"]) if self.exact else own

    def receive(self, coordinator: Coordinator, report: Tensor | None, replies: int) -> None:
        assert report is not None
        old, share = coordinator.state["variate"], replies / coordinator.count
        new = old.add(report, alpha=share) if self.exact else old.lerp(report, share)
        coordinator.state["variate"] = new

    def forget(self, coordinator: Coordinator) -> None:
        # Nobody knows the lost term of the sum, so all the variates start a new era at zero.
        state = coordinator.state
        if self.exact and state.pop("variate", None) is not None:
            state["era"] = torch.tensor(int(state.get("era", 0)) + 1)
