"""Uplinks that compress an estimate's distance from a shift, which both sides keep."""

from dataclasses import dataclass

import torch
from torch import Tensor

from phalanx.compressors.base import DENSE, Compressor
from phalanx.core.messages import Arrays, Replies, Request
from phalanx.estimators.base import Estimator, Step
from phalanx.kernels.rows import mix
from phalanx.protocols.central.rounds import Uplink
from phalanx.protocols.central.uplinks import compressed, mirror, update_mirror
from phalanx.protocols.coordinator import Coordinator


@dataclass(frozen=True)
class Shifted(Uplink):
    """A party sends `u = Q(gain * (estimate - h))`, and the coordinator aggregates `h + u`.

    Both then set `h += rate * u`. A party's `h` and its mirror start at zero and change only on
    an acknowledged reply, so they agree however many replies are lost.
    """

    compressor: Compressor
    rate: float = 1.0
    gain: float = 1.0
    dense_start: bool = True
    """Whether round 0 is sent uncompressed, and becomes the shift."""

    def prepare(self, coordinator: Coordinator, request: Request, refresh: bool) -> None:
        if self._starts(request.round):
            request.codec = DENSE
        else:
            request.codec, request.base = self.compressor, mirror(coordinator)

    def send(self, step: Step, estimator: Estimator, request: Request) -> Arrays:
        point = request.arrays["point"]
        if self._starts(request.round):
            estimate = estimator.estimate(step, point)
            step.memory.set("shift", estimate)
            return compressed(DENSE, step, estimate)
        shift = step.memory.get("shift", lambda: point.new_zeros(len(step.parties), len(point)))
        message = compressed(self.compressor, step, self.difference(step, estimator, point, shift))
        sent = self.compressor.decompress(message, len(point))
        step.memory.set("shift", mix(sent, self.rate, shift, 1.0))
        return message

    def difference(self, step: Step, estimator: Estimator, point: Tensor, shift: Tensor) -> Tensor:
        """`[k, d]`: what goes into the compressor."""
        return mix(estimator.estimate(step, point), self.gain, shift, -self.gain)

    def receive(self, coordinator: Coordinator, replies: Replies) -> Tensor:
        shifts = replies.vectors
        if self.rate != 1 and not self._starts(coordinator.round):
            old = mirror(coordinator)
            if len(replies.parties) < coordinator.count:
                old = old[replies.parties]
            shifts = mix(shifts, self.rate, old, 1 - self.rate)
        update_mirror(coordinator, replies, shifts)
        return coordinator.aggregate(replies)

    def _starts(self, round: int) -> bool:
        return self.dense_start and round == 0


@dataclass(frozen=True)
class Dasha(Shifted):
    """Sends the estimate's change, plus the share `correction` of the shift's last error."""

    correction: float = 1.0

    def difference(self, step: Step, estimator: Estimator, point: Tensor, shift: Tensor) -> Tensor:
        last = step.memory.get("estimate", lambda: torch.zeros_like(shift))
        reference = mix(shift, self.correction, last, 1 - self.correction)
        return mix(estimator.estimate(step, point), 1.0, reference, -1.0)
