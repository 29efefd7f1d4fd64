"""The protocol interface."""

from abc import ABC, abstractmethod
from typing import Any

from phalanx.core.messages import Arrays, Request
from phalanx.estimators.base import Step
from phalanx.protocols.coordinator import Coordinator


class Protocol(ABC):
    """A frozen description of a round.

    All state is tensors, in `coordinator.state` and in the parties' memory, so one checkpoint
    format and any runner serve every protocol.
    """

    @abstractmethod
    def round(self, coordinator: Coordinator) -> None:
        """The coordinator half: make this round's exchanges and move `state["point"]`."""

    @abstractmethod
    def answer(self, step: Step, request: Request) -> Arrays:
        """The party half: the stacked replies of `step.parties`.

        It may read only the fields of the request that travel.
        """

    def collect(self, coordinator: Coordinator) -> None:  # noqa: B027
        """Before an evaluation: bring `state["point"]` up to date, if rounds do not."""

    def forget(self, coordinator: Coordinator, party: int) -> None:
        """Between rounds: `party` has lost its memory, and is again one that has never replied."""
        if (mirror := coordinator.state.get("mirror")) is not None:
            coordinator.state["mirror"] = mirror.index_fill(0, mirror.new_tensor(party).long(), 0)

    def metrics(self, coordinator: Coordinator) -> dict[str, float]:
        """Further columns for `metrics.csv`."""
        return {}

    def details(self, coordinator: Coordinator) -> dict[str, Any]:
        """Further JSON for `summary.json`, from which the report draws."""
        return {}
