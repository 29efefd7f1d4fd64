"""Rounds of local steps: a cohort walks away from the model, and the coordinator follows."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from phalanx.compressors.base import DENSE, Compressor
from phalanx.core.messages import Arrays, Field, Replies, Request
from phalanx.estimators.base import Step
from phalanx.kernels.jit import Array, Indices
from phalanx.protocols.base import Protocol
from phalanx.protocols.central.uplinks import compressed
from phalanx.protocols.coordinator import Coordinator
from phalanx.protocols.local.corrections import Walk
from phalanx.protocols.local.descent import Descent
from phalanx.protocols.local.servers import PlainServer, Server

COUNT = Field((1,), torch.int64)
"""A number that a party claims. The coordinator bounds it before use."""


@dataclass(frozen=True)
class Local(Protocol):
    """`x = project(x - server(aggregate(x - y_i)))`, where party `i` walked from `x` to `y_i`.

    A reply is one vector: the update, then the party's estimate if those are averaged, then any
    corrections' reports. So compressors, attacks, masks and the defence cover all of it.
    """

    descent: Descent
    rounds: int
    compressor: Compressor = DENSE
    server: Server = field(default_factory=PlainServer)
    cohort: int | None = None
    """How many parties are drawn for each round; `None` asks everyone."""
    average_estimate: bool = False
    """Whether the exchange also averages the estimator's "estimate". Never its "previous"."""
    weight_cap: float | None = None
    """If set, parties weigh by their rows, up to this multiple of the median party's."""

    @property
    def paces_server(self) -> bool:
        """Whether the schedule scales the coordinator's step, in place of the parties'."""
        return self.server.adaptive

    def round(self, coordinator: Coordinator) -> None:
        state, corrections = coordinator.state, self.descent.corrections
        replies = coordinator.gather(self.request(coordinator))
        update, *reports = self.combine(coordinator, replies).split(coordinator.size)
        pace = coordinator.pace if self.paces_server else 1.0
        coordinator.move(state["point"].sub(self.displacement(coordinator, update), alpha=pace))
        unpacked = (report / self._report_scale for report in reports)
        if self.average_estimate:
            state["estimate"] = next(unpacked)
        for correction in corrections:
            report = next(unpacked) if correction.reports else None
            correction.receive(coordinator, report, len(replies.parties))

    def request(self, coordinator: Coordinator) -> Request:
        """Coordinator: this round's request."""
        state, descent = coordinator.state, self.descent
        blocks = 1 + self.average_estimate + sum(c.reports for c in descent.corrections)
        refresh = descent.estimator.refreshes(coordinator.key, coordinator.round)
        request = Request(
            "update",
            coordinator.round,
            {name: state[name] for name in ("point", "estimate") if name in state},
            {"pace": 1.0 if self.paces_server else coordinator.pace, "refresh": refresh},
            self.draw_cohort(coordinator),
            self.compressor,
            blocks * coordinator.size,
            extras={} if self.weight_cap is None else {"rows": COUNT},
        )
        for correction in descent.corrections:
            correction.prepare(coordinator, request)
        return request

    def draw_cohort(self, coordinator: Coordinator) -> Indices | None:
        """Coordinator: a uniform sample without replacement, in time that follows its size."""
        if self.cohort is None or self.cohort == coordinator.count:
            return None
        rng = coordinator.key.generator("cohort", coordinator.round)
        return np.sort(rng.choice(coordinator.count, self.cohort, replace=False, shuffle=False))

    def combine(self, coordinator: Coordinator, replies: Replies) -> Tensor:
        """Coordinator: one vector from all the replies."""
        weights = self.weights(replies)
        return coordinator.aggregate(replies if weights is None else scaled(replies, weights))

    def weights(self, replies: Replies) -> Array | None:
        """`[k]` factors with mean 1, or `None` if the parties weigh equally."""
        if self.weight_cap is None:
            return None
        rows = capped(replies.extras["rows"], self.weight_cap)
        return np.asarray(rows / rows.mean())

    def displacement(self, coordinator: Coordinator, update: Tensor) -> Tensor:
        """Coordinator: what to subtract from the model."""
        return self.server.step(coordinator.state, update, coordinator.round, self.rounds)

    def forget(self, coordinator: Coordinator, party: int) -> None:
        """Coordinator: `party` has come back without its memory."""
        for correction in self.descent.corrections:
            correction.forget(coordinator)

    def answer(self, step: Step, request: Request) -> Arrays:
        step.refresh = request.settings["refresh"]
        if "estimate" in request.arrays:
            step.memory.set("estimate", request.arrays["estimate"])
        walk = self.descent.begin(step, request)
        update = self.descent.update(walk)
        reports = [correction.end(walk, update) for correction in self.descent.corrections]
        if self.average_estimate:
            reports.insert(0, step.memory.get("estimate", lambda: torch.zeros_like(update)))
        vectors = self.outgoing(walk, update)
        if blocks := [report * self._report_scale for report in reports if report is not None]:
            vectors = torch.cat([vectors, *blocks], dim=1)
        step.index = 0
        message = compressed(self.compressor, step, vectors)
        return {
            **message,
            **{k: torch.from_numpy(v)[:, None] for k, v in self.claims(walk).items()},
        }

    def outgoing(self, walk: Walk, update: Tensor) -> Tensor:
        """Parties: what they send for their `[k, d]` update, which this may overwrite."""
        return update

    def claims(self, walk: Walk) -> dict[str, Indices]:
        """Parties: the `[k]` counts that go with their vectors."""
        step = walk.step
        return {} if self.weight_cap is None else {"rows": step.oracle.shares.counts[step.parties]}

    @property
    def _report_scale(self) -> float:
        """Makes a gradient about as long as an update, so that neither drowns the other."""
        workload = self.descent.workload
        return self.descent.lr * (1 if workload.varies else workload.steps)


def capped(claims: Tensor, cap: float) -> Array:
    """`[k]` counts from `[k, 1]` claims: at least 1, and at most `cap` times the median."""
    counts = claims.numpy(force=True)[:, 0].clip(1).astype(float)
    return np.asarray(counts.clip(max=cap * np.sort(counts)[(len(counts) - 1) // 2]))


def scaled(replies: Replies, factors: Array) -> Replies:
    """The replies with each vector multiplied by its factor."""
    column = torch.from_numpy(factors).to(replies.vectors)[:, None]
    return replace(replies, vectors=replies.vectors * column)
