"""The pieces that minimax methods add to rounds of local steps."""

from dataclasses import dataclass

from torch import Tensor

from phalanx.core.messages import Request
from phalanx.protocols.coordinator import Coordinator
from phalanx.protocols.local.corrections import Correction, Direction, Walk
from phalanx.protocols.local.rounds import Local


def _send_held(coordinator: Coordinator, request: Request, name: str, every: int) -> None:
    """Send the model as it was at the last multiple of `every` rounds."""
    state = coordinator.state
    if coordinator.round % every == 0:
        state[name] = state["point"]
    request.arrays[name] = state[name]


@dataclass(frozen=True)
class Snapshot(Correction):
    """The ascending block's gradient is taken at a model that changes only every few rounds."""

    ascending: slice
    every: int

    def prepare(self, coordinator: Coordinator, request: Request) -> None:
        _send_held(coordinator, request, "snapshot", self.every)

    def direction(self, walk: Walk, points: Tensor, inner: Direction) -> Tensor:
        block, oracle = self.ascending, walk.step.oracle
        held = walk.request.arrays["snapshot"].repeat(len(points), 1)
        held[:, block] = points[:, block]
        # Buffers follow the live model alone.
        buffers = oracle.buffers
        oracle.buffers = None if buffers is None else buffers.clone()
        ascent = inner(held)[:, block]
        oracle.buffers = buffers
        direction = inner(points)
        direction[:, block] = ascent
        return direction


@dataclass(frozen=True)
class Stages(Correction):
    """Each stage pulls the descending block to where the stage began, and has shorter steps."""

    descending: slice
    rounds: int
    weight: float
    decay: float
    """What each new stage divides the step sizes by."""

    def prepare(self, coordinator: Coordinator, request: Request) -> None:
        _send_held(coordinator, request, "anchor", self.rounds)
        # Steps that vanish altogether would leave control variates dividing by zero.
        shrink = max((1 / self.decay) ** (coordinator.round // self.rounds), 1e-12)
        request.settings["pace"] *= shrink

    def direction(self, walk: Walk, points: Tensor, inner: Direction) -> Tensor:
        block, direction = self.descending, inner(points)
        gap = points[:, block] - walk.request.arrays["anchor"][block]
        direction[:, block].add_(gap, alpha=self.weight)
        return direction


@dataclass(frozen=True)
class DualServerStep(Local):
    """Local steps, after which the ascending block has its own step size at the coordinator."""

    dual_server_lr: float = 1.0

    def displacement(self, coordinator: Coordinator, update: Tensor) -> Tensor:
        block = self.descent.space.ascending
        displacement = super().displacement(coordinator, update).clone()
        displacement[block] = self.dual_server_lr * update[block]
        return displacement
