"""What a run needs from its runner, beyond the channel itself."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from phalanx.core.messages import Arrays, Replies, Request, Statement
from phalanx.kernels.jit import Indices


class Runner(ABC):
    """A `Channel` that also counts its traffic and can be checkpointed."""

    def __init__(self) -> None:
        self.bytes_up = 0
        """Array bytes of all the replies in rounds so far."""
        self.bytes_down = 0

    @abstractmethod
    def exchange(self, request: Request) -> Replies: ...

    @abstractmethod
    def acknowledge(self, parties: Indices) -> None: ...

    @abstractmethod
    def survey(self, request: Request) -> list[Statement]: ...

    def metrics(self) -> dict[str, float]:
        """Columns for `metrics.csv`."""
        return {"bytes_up": self.bytes_up, "bytes_down": self.bytes_down}

    def details(self) -> dict[str, Any]:
        """Further JSON for `summary.json`, from which the report draws."""
        return {}

    def snapshot(self) -> Arrays:
        """The state of the runner and of any parties that it hosts, for a checkpoint."""
        return {"traffic": torch.tensor([self.bytes_up, self.bytes_down])}

    def restore(self, snapshot: Arrays) -> None:
        self.bytes_up, self.bytes_down = snapshot["traffic"].tolist()
