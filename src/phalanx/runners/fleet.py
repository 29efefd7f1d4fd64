"""The devices behind simulated parties: how long a job takes, and whether it gets through."""

import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from phalanx.core.random import Key
from phalanx.data.trace import Windows, read_trace
from phalanx.kernels.jit import Array, Indices
from phalanx.kernels.sampling import party_streams
from phalanx.runners.clock import Clock


class Load(NamedTuple):
    """What one job asks of each of `k` parties."""

    samples: Array
    """`[k]` row gradients."""
    down: float
    """Bytes."""
    up: float


class Fleet:
    """A party fetches and delivers only while online; in between it computes regardless."""

    def __init__(self, clock: Clock, count: int, attackers: int, key: Key) -> None:
        self.clock, self._key = clock, key
        rng = key.generator("fleet")
        slowness, distance = (rng.permutation(np.linspace(0, 1, count)) for _ in range(2))
        self.speed = clock.speed / clock.spread**slowness
        self.bandwidth = (clock.bandwidth or np.inf) / clock.link_spread**distance
        self.latency = clock.latency * clock.link_spread**distance
        self._phase = rng.random(count) * (clock.period or 0)
        self.rushers = np.arange(count - attackers * clock.rushing, count)
        self._first_rusher = count - len(self.rushers)
        self._windows: Windows | None = None
        self.checksum = 0
        """Of the trace's figures. Its windows may change, so that a run can outlive them."""
        if clock.trace is not None:
            trace = read_trace(Path(clock.trace), count, clock.period)
            self._windows = trace.windows
            for name, (parties, values) in trace.figures.items():
                getattr(self, name)[parties] = values
                self.checksum = zlib.crc32(parties.tobytes() + values.tobytes(), self.checksum)

    def next_online(self, parties: Indices, times: Array) -> Array:
        """`[k]`: when each party can first be reached from its time on; infinite if never."""
        clock, result = self.clock, times
        if clock.online < 1:
            assert clock.period is not None
            into = (times - self._phase[parties]) % clock.period
            result = np.where(
                into < clock.online * clock.period, times, times - into + clock.period
            )
        if self._windows is not None:
            result = np.where(
                self._windows.lists(parties), self._windows.next(parties, times), result
            )
        if len(self.rushers):
            result = np.where(parties < self._first_rusher, result, times)
        return result

    def finish(
        self, parties: Indices, starts: Array, load: Load, round: int, attempt: int
    ) -> tuple[Array, Array]:
        """`[k]` times at which jobs begun at finite `starts` end, and `[k]` marks on those lost.

        The coordinator learns of a loss when the reply would have arrived.
        """
        clock = self.clock
        computing = load.samples / self.speed[parties]
        if clock.jitter:
            computing *= 1 + clock.jitter * (2 * self._draw("jitter", parties, round, attempt) - 1)
        latency, bandwidth = self.latency[parties], self.bandwidth[parties]
        ready = starts + latency + load.down / bandwidth + computing
        sent = self.next_online(parties, ready)
        lost = np.isinf(sent)
        ends = np.where(lost, ready, sent) + latency + load.up / bandwidth
        if clock.dropout:
            lost |= self._draw("dropout", parties, round, attempt) < clock.dropout
        if len(self.rushers):
            honest = parties < self._first_rusher
            return np.where(honest, ends, starts), lost & honest
        return ends, lost

    def _draw(self, purpose: str, parties: Indices, round: int, attempt: int) -> Array:
        return party_streams(self._key.seed(purpose, round, attempt), parties) * 2.0**-63
