"""Central rounds in which the model, too, travels compressed."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from phalanx.compressors.base import Compressor
from phalanx.core.errors import RunError
from phalanx.core.memory import nest, unnest
from phalanx.core.messages import Arrays, Request
from phalanx.estimators.base import Step
from phalanx.kernels.rows import mix
from phalanx.protocols.central.rounds import Central
from phalanx.protocols.coordinator import Coordinator

_SENDER = np.zeros(1, np.int64)


@dataclass(frozen=True)
class CompressedDownlink(Central):
    """Parties work at a copy `w` of the model, and everyone sets `w += C(gain * (x - w))`.

    A party whose reply was lost has not kept the last change. After such a round the coordinator
    sends `w` itself, which costs bytes and leaves the iterates as they were.
    """

    downlink: Compressor
    gain: float

    def round(self, coordinator: Coordinator) -> None:
        state, round = coordinator.state, coordinator.round
        point = state["point"]
        if round == 0:
            copy, arrays = point, {"point": point}
        else:
            gap = mix(point, self.gain, state["copy"], -self.gain)
            seed = coordinator.key.seed("downlink", round)
            message = self.downlink.compress(gap[None], seed, _SENDER)
            copy = self._updated(state["copy"], message)
            arrays = nest(change=message) if state["in_step"] else {"point": copy}
        request = Request("estimate", round, arrays, size=coordinator.size)
        self.uplink.prepare(coordinator, request, False)
        replies = coordinator.gather(request)
        state["copy"] = copy
        state["in_step"] = torch.tensor(len(replies.parties) == coordinator.count)
        coordinator.descend(self.uplink.receive(coordinator, replies), self.lr)

    def answer(self, step: Step, request: Request) -> Arrays:
        copy = request.arrays.get("point")
        if copy is None:
            held = step.memory.get("copy", _never_sent)
            change = unnest(request.arrays, "change")
            copy = self._updated(held if held.ndim == 1 else held[0], change)
        step.memory.set("copy", copy)
        return super().answer(step, replace(request, arrays={"point": copy}))

    def _updated(self, copy: Tensor, message: Arrays) -> Tensor:
        return mix(copy, 1.0, self.downlink.decompress(message, len(copy))[0], 1.0)


def _never_sent() -> Tensor:
    raise RunError("the coordinator sent a change to a model that this party never received")
