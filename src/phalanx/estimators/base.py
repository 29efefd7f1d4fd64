"""The estimator interface."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from phalanx.core.memory import Memory
from phalanx.core.peers import Peers
from phalanx.core.random import Key
from phalanx.kernels.jit import Indices
from phalanx.objectives.oracle import Batch, Oracle


@dataclass(slots=True)
class Step:
    """Everything that `k` stacked parties have at hand for one step."""

    oracle: Oracle
    memory: Memory
    key: Key
    parties: Indices
    round: int
    index: int = 0
    """The step's number within the round."""
    refresh: bool = False
    """Whether the coordinator's coin calls for a full gradient."""
    peers: Peers | None = None
    """The way to the neighbours, in a serverless run."""

    def seed(self, purpose: str) -> int:
        return self.key.seed(purpose, self.round, self.index)

    def draw(self, size: int, importance: bool = False) -> Batch:
        seed = self.key.seed("batch", self.round, self.index)
        return self.oracle.draw(self.parties, size, seed, importance)

    def full_gradients(self, points: Tensor) -> Tensor:
        return self.oracle.full_gradients(points, self.parties, self.seed("full"))

    def previous(self, points: Tensor) -> Tensor:
        """Where each party last called this, or `points` the first time; remembers `points`."""
        previous = self.memory.get("previous", lambda: points)
        self.memory.set("previous", points)
        return previous


class Estimator(ABC):
    """A frozen description of an estimator. Its state lives in the step's memory.

    A recursive estimator keeps its last result there as "estimate", where a protocol may
    replace it by an average.
    """

    @abstractmethod
    def estimate(self, step: Step, points: Tensor) -> Tensor:
        """`[k, d]` estimates of the parties' gradients at `[d]` or `[k, d]` points.

        Memory may keep both `points` and the result, so the caller changes neither in place.
        """

    def refreshes(self, key: Key, round: int) -> bool:
        """The coordinator's coin, the same for every party."""
        return False
