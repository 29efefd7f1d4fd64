"""The jobs in flight during an asynchronous simulation. It deals in times, not in vectors."""

import itertools
from collections.abc import Callable

import numpy as np
import torch

from phalanx.core.errors import RunError
from phalanx.core.messages import Arrays
from phalanx.core.random import Key
from phalanx.kernels.jit import Array, Indices
from phalanx.runners.fleet import Fleet, Load

_FREE = -1
_COLUMNS = ("party", "version", "start", "end", "lost")


class Backlog:
    """A slot for each party at work. A party keeps its slot until its update has been used."""

    def __init__(self, fleet: Fleet, slots: int, key: Key) -> None:
        self.fleet, self._key = fleet, key
        self.party = np.full(slots, _FREE)
        self.version = np.zeros(slots, np.int64)
        self.start = np.zeros(slots)
        self.end = np.full(slots, np.inf)
        self.lost = np.zeros(slots, bool)
        self._idle = np.ones(len(fleet.speed) + 1, bool)
        """A mark for each party, and a spare last one for `_FREE` to index."""
        self.fetches = 0
        """How many times the model was fetched during the last `collect`."""

    def collect(
        self, round: int, quorum: int, now: float, load: Callable[[Indices], Load]
    ) -> tuple[Indices, Indices, float]:
        """Run until `quorum` updates are in: their sorted parties, their versions, and the time."""
        self.fetches = 0
        self._fill(np.flatnonzero(self.party == _FREE), now, round, 0, load)
        for attempt in itertools.count(1):
            arrivals = np.where(self.lost, np.inf, self.end)
            # Of updates that arrive together, the oldest goes first, so that none starves.
            first = np.lexsort((self.version, arrivals))[:quorum]
            full = float(arrivals[first[-1]])
            failed = np.flatnonzero(self.lost & (self.end <= full))
            if not len(failed):
                break
            slot = failed[np.argmin(self.end[failed], keepdims=True)]
            time = float(self.end[slot[0]])
            self._free(slot)
            self._fill(slot, time, round, attempt, load)
        if full == np.inf:
            raise RunError(
                f"the buffer can never fill: it needs {quorum} updates, but after {now:.6g} "
                f"simulated seconds only {np.isfinite(arrivals).sum()} parties deliver again; "
                "extend clock.trace, repeat it with clock.period, or run fewer rounds"
            )
        first = first[np.argsort(self.party[first])]
        parties, versions = self.party[first], self.version[first]
        self._free(first)
        # Those who had not yet come online will find a newer model when they do.
        if len(early := np.flatnonzero(self.start > full)):
            self.fetches -= len(early)
            self._free(early)
        return parties, versions, full

    def versions_in_use(self) -> set[int]:
        return set(self.version[self.party != _FREE].tolist())

    def _free(self, slots: Indices) -> None:
        self._idle[self.party[slots]] = True
        self.party[slots], self.start[slots] = _FREE, 0.0
        self.end[slots], self.lost[slots] = np.inf, False

    def _fill(
        self, slots: Indices, time: float, round: int, attempt: int, load: Callable[[Indices], Load]
    ) -> None:
        parties, starts = self._volunteers(len(slots), time, round, attempt)
        slots = slots[: len(parties)]
        self._idle[parties] = False
        self.party[slots], self.version[slots], self.start[slots] = parties, round, starts
        self.end[slots], self.lost[slots] = self.fleet.finish(
            parties, starts, load(parties), round, attempt
        )
        self.fetches += len(parties)

    def _volunteers(
        self, wanted: int, time: float, round: int, attempt: int
    ) -> tuple[Indices, Array]:
        """Random idle parties, those soonest online first, and when each starts.

        It looks at a growing sample, so that its cost does not follow the population.
        """
        fleet, count = self.fleet, len(self.fleet.speed)
        rng = self._key.generator("volunteers", round, attempt)
        size = len(self.party) + len(fleet.rushers)
        while True:
            sample = rng.choice(count, min(size, count), replace=False)
            if len(fleet.rushers):
                sample = np.concatenate([fleet.rushers, sample[sample < fleet.rushers[0]]])
            idle = sample[self._idle[sample]]
            starts = fleet.next_online(idle, np.full(len(idle), time))
            best = np.argsort(starts, kind="stable")[:wanted]
            if size >= count or starts[best[-1]] == time:
                best = best[np.isfinite(starts[best])]
                return idle[best], starts[best]
            size *= 4

    def snapshot(self) -> Arrays:
        return {name: torch.from_numpy(getattr(self, name)) for name in _COLUMNS}

    def restore(self, snapshot: Arrays) -> None:
        for name in _COLUMNS:
            setattr(self, name, snapshot[name].numpy(force=True))
        self._idle[self.party] = False
