"""Which party is lying? How far each one sits from the aggregate."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from phalanx.aggregators.cloud import cloud_of
from phalanx.core.messages import Arrays, Replies
from phalanx.core.random import Key
from phalanx.kernels.jit import Indices

_EVERY_ROUND_UNTIL = 10
_LISTED = 200


class Suspicion:
    """Each party's distance from the aggregate, as a multiple of the median party's.

    A measurement costs a pass over the vectors, so it is taken in a thinning sample of rounds
    that only the coordinator's key predicts. The score is the ratio's geometric mean.
    """

    def __init__(self, count: int, key: Key) -> None:
        self._key = key
        names = ("log_ratios", "observed", "rejected")
        self.state: Arrays = {name: torch.zeros(count, dtype=torch.float64) for name in names}
        self._due = -1

    def observe(self, round: int, replies: Replies, aggregate: Tensor) -> None:
        if round > self._due:
            self._due = self._first_from(round)
        if round != self._due:
            return
        ratios = np.sqrt(cloud_of(replies.vectors).squared_distances(aggregate))
        if (typical := np.median(ratios)) > 0:
            self.state["log_ratios"].numpy()[replies.parties] += np.log(
                np.clip(ratios / typical, 1e-2, 1e6)
            )
            self.state["observed"].numpy()[replies.parties] += 1

    def _first_from(self, round: int) -> int:
        """The first sampled round from `round` on: one is drawn in each block of rounds."""
        if round < _EVERY_ROUND_UNTIL:
            return round
        block = 10 if round < 1000 else 100
        start = round - round % block
        due = start + int(self._key.uniform("suspicion", start) * block)
        return due if due >= round else self._first_from(start + block)

    def reject(self, parties: Indices) -> None:
        self.state["rejected"].numpy()[parties] += 1

    def table(self) -> list[dict[str, Any]]:
        """A row for each party seen, or for the most suspect if there are very many."""
        logs, observed, rejected = (
            self.state[name].numpy() for name in ("log_ratios", "observed", "rejected")
        )
        scores = np.exp(logs / np.maximum(observed, 1))
        seen = np.flatnonzero(observed + rejected)
        listed = seen[np.lexsort((-scores[seen], -rejected[seen]))][:_LISTED]
        return [
            {
                "party": int(party),
                "distance": float(scores[party]) if observed[party] else None,
                "rejected": int(rejected[party]),
            }
            for party in np.sort(listed)
        ]
