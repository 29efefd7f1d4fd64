"""One exchange a round: every party sends a vector, and the coordinator steps on the aggregate."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from phalanx.core.messages import Arrays, Replies, Request
from phalanx.estimators.base import Estimator, Step
from phalanx.protocols.base import Protocol
from phalanx.protocols.coordinator import Coordinator


class Uplink(ABC):
    """How a party's estimate reaches the coordinator."""

    @abstractmethod
    def prepare(self, coordinator: Coordinator, request: Request, refresh: bool) -> None:
        """Coordinator: say in `request` what format is expected, and what it is added to."""

    @abstractmethod
    def send(self, step: Step, estimator: Estimator, request: Request) -> Arrays:
        """Parties: their stacked messages."""

    def receive(self, coordinator: Coordinator, replies: Replies) -> Tensor:
        """Coordinator: the direction to step against."""
        return coordinator.aggregate(replies)


@dataclass(frozen=True)
class Central(Protocol):
    """`x = x - lr * aggregate(estimates at x)`."""

    estimator: Estimator
    uplink: Uplink
    lr: float

    def round(self, coordinator: Coordinator) -> None:
        refresh = self.estimator.refreshes(coordinator.key, coordinator.round)
        request = Request(
            "refresh" if refresh else "estimate",
            coordinator.round,
            {"point": coordinator.state["point"]},
            size=coordinator.size,
        )
        self.uplink.prepare(coordinator, request, refresh)
        coordinator.descend(self.uplink.receive(coordinator, coordinator.gather(request)), self.lr)

    def answer(self, step: Step, request: Request) -> Arrays:
        step.refresh = request.name == "refresh"
        return self.uplink.send(step, self.estimator, request)
