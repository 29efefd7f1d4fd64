"""Who is still in a BTARD run, and why the others are not."""

from enum import IntEnum
from typing import Any

import numpy as np
import torch

from phalanx.core.errors import RunError
from phalanx.kernels.jit import Indices
from phalanx.protocols.coordinator import Coordinator


class Reason(IntEnum):
    """Checkpoints store these numbers. The first three are in the order of a verdict."""

    FORGED_GRADIENT = 0
    FALSE_REPORT = 1
    SHIFTED_AGGREGATE = 2
    FALSE_ACCUSATION = 3
    BROKEN_COMMITMENT = 4
    DISPUTED_MESSAGE = 5
    """Only two peers saw it, so both go, and at least one of them was bad."""
    WITHHELD_MESSAGE = 6
    """This proves nothing about the peer."""


class Roll:
    """A view of the bans in the coordinator's state: a row of party, round and reason for each."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator

    @property
    def _bans(self) -> Indices:
        bans = self._coordinator.state.get("bans")
        return np.empty((0, 3), np.int64) if bans is None else bans.numpy(force=True)

    def __len__(self) -> int:
        return len(self._bans)

    def __contains__(self, party: int) -> bool:
        return party in self._bans[:, 0]

    def ban(self, party: int, reason: Reason) -> None:
        if party not in self:
            row = [[party, self._coordinator.round, reason]]
            self._coordinator.state["bans"] = torch.from_numpy(np.concatenate([self._bans, row]))

    def tolerated(self) -> int:
        """How many of the active peers may still be bad."""
        reasons = self._bans[:, 2]
        proven = (
            sum(reasons < Reason.DISPUTED_MESSAGE) + sum(reasons == Reason.DISPUTED_MESSAGE) // 2
        )
        return max(self._coordinator.defence.byzantine - int(proven), 0)

    def active(self) -> Indices:
        """The peers who remain; the run stops if they might not have an honest majority."""
        peers = np.delete(np.arange(self._coordinator.count), self._bans[:, 0])
        if len(peers) <= 2 * self.tolerated():
            raise RunError(
                f"{len(self)} peers have been removed, and the {len(peers)} left cannot outvote "
                f"{self.tolerated()} Byzantine"
            )
        return peers

    def table(self) -> list[dict[str, Any]]:
        return [
            {"party": party, "round": round, "reason": Reason(why).name.lower().replace("_", " ")}
            for party, round, why in self._bans.tolist()
        ]
