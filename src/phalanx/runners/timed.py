"""Simulations on a virtual clock, for synchronous and for asynchronous exchanges."""

import itertools
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phalanx.core.errors import InputError, RunError
from phalanx.core.memory import nest, unnest
from phalanx.core.messages import Arrays, Replies, Request
from phalanx.core.random import Key
from phalanx.data.holdings import Holdings
from phalanx.kernels.bridge import empty
from phalanx.kernels.jit import Array, Indices
from phalanx.protocols.local.rounds import Local
from phalanx.protocols.plan import Plan
from phalanx.runners.adversary import Adversary
from phalanx.runners.backlog import Backlog
from phalanx.runners.clock import Clock
from phalanx.runners.fleet import Fleet, Load
from phalanx.runners.simulation import Simulation

_LISTED = 200


class TimedSimulation(Simulation):
    """An exchange lasts until its slowest reply, or until the deadline."""

    def __init__(
        self, clock: Clock, plan: Plan, holdings: Holdings, key: Key, adversary: Adversary | None
    ) -> None:
        super().__init__(plan, holdings, key, adversary)
        count = plan.parties.count
        self.fleet = Fleet(clock, count, count - len(self.honest), key)
        self.now = 0.0
        self.participation = np.zeros(count, np.int64)
        """How many of each party's replies were used."""
        self._exchanges = 0

    def exchange(self, request: Request) -> Replies:
        oracle = self.site.oracle
        samples, down, up = oracle.samples, self.bytes_down, self.bytes_up
        replies = super().exchange(request)
        asked = replies.parties
        load = Load(
            self._share_out(oracle.samples - samples, asked, request.round),
            (self.bytes_down - down) / len(asked),
            (self.bytes_up - up) / len(asked),
        )
        missing = np.flatnonzero(~self._wait(asked, load, min(request.least, len(asked))))
        if len(missing):
            replies = replace(replies.without(missing), faulty=replies.faulty)
        self.participation[replies.parties] += 1
        self._exchanges += 1
        return replies

    def _share_out(self, samples: int, asked: Indices, round: int) -> Array:
        """`[k]`: each party's part of the gradients just computed. Idle attackers keep pace."""
        working = max(int(np.searchsorted(asked, self.site.hosted[-1], side="right")), 1)
        rows = self.site.holdings.counts[asked]
        if isinstance(self.site.protocol, Local):
            shares = self._steps(asked, round)
        else:
            batches = working * self.site.plan.method.batch_size
            full_passes = samples % rows[:working].sum() == 0 and samples not in (
                batches,
                2 * batches,
            )
            shares = rows if full_passes else np.ones_like(rows)
        return np.asarray(shares * (samples / shares[:working].sum()))

    def _steps(self, parties: Indices, round: int) -> Indices:
        site = self.site
        assert isinstance(site.protocol, Local)
        return site.protocol.descent.workload.counts(site.key, parties, site.holdings.counts, round)

    def _wait(self, asked: Indices, load: Load, least: int) -> Array:
        """Move the clock to the end of the exchange; `[k]` marks the replies that made it.

        While fewer than `least` are on their way, the parties that lost theirs try again.
        """
        fleet = self.fleet
        ends, lost = np.full(len(asked), self.now), np.ones(len(asked), bool)
        for attempt in itertools.count():
            trying = np.flatnonzero(lost)
            starts = fleet.next_online(asked[trying], ends[trying])
            trying, starts = trying[np.isfinite(starts)], starts[np.isfinite(starts)]
            if not len(trying):
                raise RunError(
                    f"a round needs {least} replies, but after {self.now:.6g} simulated seconds "
                    f"only {(~lost).sum()} of the {len(asked)} parties asked deliver again; extend "
                    "clock.trace, repeat it with clock.period, or run fewer rounds"
                )
            part = load._replace(samples=load.samples[trying])
            ends[trying], lost[trying] = fleet.finish(
                asked[trying], starts, part, self._exchanges, attempt
            )
            if (~lost).sum() >= least:
                break
        enough = np.sort(ends[~lost])[least - 1]
        deadline = self.now + (fleet.clock.deadline or math.inf)
        self.now = float(max(min(ends.max(), deadline), enough))
        return np.asarray(~lost & (ends <= self.now))

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"simulated_seconds": self.now}

    def details(self) -> dict[str, Any]:
        counts, speed = self.participation, self.fleet.speed
        ranks = np.unique(np.linspace(0, len(counts) - 1, _LISTED).round().astype(int))
        listed = np.sort(np.argsort(speed, kind="stable")[ranks])
        parties = [
            {"party": int(party), "speed": float(speed[party]), "replies": int(counts[party])}
            for party in listed
        ]
        totals = {"replies": int(counts.sum()), "heard": int(np.count_nonzero(counts))}
        return super().details() | {"participation": totals | {"parties": parties}}

    def snapshot(self) -> Arrays:
        clock = {
            "now": torch.tensor(self.now, dtype=torch.float64),
            "trace": torch.tensor(self.fleet.checksum),
            "exchanges": torch.tensor(self._exchanges),
            "participation": torch.from_numpy(self.participation),
        }
        return super().snapshot() | nest(clock=clock)

    def restore(self, snapshot: Arrays) -> None:
        super().restore(snapshot)
        if int(snapshot["clock/trace"]) != self.fleet.checksum:
            raise InputError(f"cannot resume: the figures in {self.fleet.clock.trace} have changed")
        self.now, self._exchanges = float(snapshot["clock/now"]), int(snapshot["clock/exchanges"])
        self.participation = snapshot["clock/participation"].numpy(force=True)


class AsynchronousSimulation(TimedSimulation):
    """Times each job when it starts, and computes it only when it arrives.

    So a buffer's updates run as one stack, each from its own version of the model, and nothing
    is stored for a job in flight but that version.
    """

    def __init__(
        self, clock: Clock, plan: Plan, holdings: Holdings, key: Key, adversary: Adversary | None
    ) -> None:
        super().__init__(clock, plan, holdings, key, adversary)
        assert clock.concurrency is not None
        self.backlog = Backlog(self.fleet, clock.concurrency, key)
        self.versions: dict[int, Tensor] = {}
        """The points from which jobs in flight started."""
        buffer, count = plan.method.inputs(plan), plan.parties.count
        reachable = np.isfinite(self.fleet.next_online(self.everyone, np.zeros(count))).sum()
        if reachable < buffer:
            raise InputError(
                f"a buffer of {buffer} (method.cohort) can never fill: {clock.trace} has only "
                f"{reachable} of the {count} parties ever online"
            )

    def exchange(self, request: Request) -> Replies:
        assert request.quorum is not None
        point = self.versions[request.round] = request.arrays["point"]
        down, up = sum(array.nbytes for array in request.arrays.values()), _bytes_up(request)
        batch_size = self.site.plan.method.batch_size

        def load(parties: Indices) -> Load:
            return Load(self._steps(parties, request.round) * batch_size, down, up)

        parties, versions, self.now = self.backlog.collect(
            request.round, request.quorum, self.now, load
        )
        # Attackers come last, and those that ignore their data compute nothing.
        working = versions[: max(np.searchsorted(parties, self.site.hosted[-1], side="right"), 1)]
        starts = [self.versions[version] for version in working.tolist()]
        if working.min() == working.max():
            start = starts[0]
        else:
            start = torch.stack(starts, out=empty(point, len(starts), len(point)))
        stacked = replace(
            request,
            arrays=request.arrays | {"point": start},
            settings=request.settings | {"versions": working.tolist()},
            parties=parties,
        )
        sent = self.bytes_down + self.backlog.fetches * down
        replies = Simulation.exchange(self, stacked)
        # Parties fetched their models when they started, not with this request.
        self.bytes_down, self._last = sent, Request("", 0)
        replies.versions = versions
        self.participation[parties] += 1
        self.versions = {v: self.versions[v] for v in self.backlog.versions_in_use()}
        return replies

    def snapshot(self) -> Arrays:
        versions = {str(version): point for version, point in self.versions.items()}
        return super().snapshot() | nest(backlog=self.backlog.snapshot(), versions=versions)

    def restore(self, snapshot: Arrays) -> None:
        super().restore(snapshot)
        self.backlog.restore(unnest(snapshot, "backlog"))
        self.versions = {int(name): point for name, point in unnest(snapshot, "versions").items()}


def on_clock(
    clock: Clock, plan: Plan, holdings: Holdings, key: Key, adversary: Adversary | None
) -> Simulation:
    """The simulation that suits the plan's method."""
    kind = AsynchronousSimulation if plan.method.asynchronous else TimedSimulation
    return kind(clock, plan, holdings, key, adversary)


def _bytes_up(request: Request) -> int:
    """The size of one party's reply."""
    assert request.codec is not None
    layout = request.codec.layout(request.size, request.arrays["point"].dtype)
    fields = [*layout.values(), *request.extras.values()]
    return sum(math.prod(field.shape) * field.dtype.itemsize for field in fields)
