"""Central rounds on small cohorts, in which attackers may be the majority."""

from dataclasses import dataclass

import numpy as np

from phalanx.aggregators.cloud import cloud_of
from phalanx.aggregators.pre import clipping_factors
from phalanx.core.messages import Arrays, Replies, Request
from phalanx.estimators.base import Step
from phalanx.estimators.recursive import Page
from phalanx.kernels.jit import Indices
from phalanx.kernels.rows import mix
from phalanx.kernels.sampling import subsets
from phalanx.protocols.base import Protocol
from phalanx.protocols.central.uplinks import OnAggregate
from phalanx.protocols.coordinator import Coordinator


@dataclass(frozen=True)
class ClippedCohorts(Protocol):
    """Full gradients from a large cohort; between them, clipped increments from a small one.

    An honest increment is at most a multiple of the last step's length. Clipping every increment
    there bounds the harm of a cohort that attackers control.
    """

    estimator: Page
    uplink: OnAggregate
    lr: float
    cohort: int
    full_cohort: int
    clip: float

    def round(self, coordinator: Coordinator) -> None:
        state = coordinator.state
        # A network skips a round whose cohort is short, and that may have been the first.
        first = "aggregate" not in state
        refresh = first or self.estimator.refreshes(coordinator.key, coordinator.round)
        request = Request(
            "refresh" if refresh else "estimate",
            coordinator.round,
            {"point": state["point"]},
            parties=_cohort(coordinator, self.full_cohort if refresh else self.cohort),
            size=coordinator.size,
        )
        self.uplink.prepare(coordinator, request, refresh)
        if refresh:
            self.uplink.receive(coordinator, coordinator.gather(request))
        else:
            moved = cloud_of(state["point"][None]).squared_distances(request.arrays["previous"])
            self._correct(coordinator, coordinator.sample(request), self.clip * moved[0] ** 0.5)
        coordinator.descend(state["aggregate"], self.lr)

    def _correct(self, coordinator: Coordinator, replies: Replies, radius: float) -> None:
        """Add the cohort's aggregated increment to the last aggregate."""
        state, defence, count = coordinator.state, coordinator.defence, len(replies.parties)
        if count == 0:
            return
        cloud = cloud_of(mix(replies.vectors, 1.0, state["aggregate"], -1.0))
        cloud = cloud.scaled(clipping_factors(cloud.squared_distances(None), radius * radius))
        most = defence.aggregator.most_tolerated(count, max(defence.byzantine - replies.faulty, 0))
        if most < 0:
            increment = cloud.mean_of(np.arange(count))
        else:
            excused, round = defence.byzantine - most, coordinator.round
            increment = defence.combine(cloud, round, excused, "increments", replies.parties)
        state["aggregate"] = mix(increment, 1.0, state["aggregate"], 1.0)
        coordinator.suspicion.observe(coordinator.round, replies, state["aggregate"])

    def answer(self, step: Step, request: Request) -> Arrays:
        step.refresh = request.name == "refresh"
        return self.uplink.send(step, self.estimator, request)


def _cohort(coordinator: Coordinator, size: int) -> Indices | None:
    if size == coordinator.count:
        return None
    stream = np.array([coordinator.key.seed("cohort", coordinator.round)])
    return np.sort(subsets(stream, coordinator.count, size)[0])
