"""Server optimisers: how the coordinator turns an aggregated update into a step."""

from abc import abstractmethod
from itertools import accumulate, pairwise
from typing import Annotated, ClassVar

import torch
from pydantic import Field, PositiveFloat, field_validator
from torch import Tensor

from phalanx.core.messages import Arrays
from phalanx.core.parts import Part
from phalanx.core.settings import Decay

Share = Annotated[float, Field(ge=0, le=1)]


class Server(Part):
    """Set as `method.server = "adam"`, or as a table with a `name` and settings."""

    section = "method.server"
    package = "phalanx.protocols.local.servers"
    adaptive: ClassVar[bool] = False
    """Whether it rescales updates, so that shorter ones do not give shorter steps."""

    lr: PositiveFloat = 1.0
    """The coordinator's step size. An asynchronous method derives its own default."""

    @abstractmethod
    def step(self, state: Arrays, update: Tensor, round: int, rounds: int) -> Tensor:
        """`[d]` to subtract from the model, for an `update` that points uphill.

        Whatever it remembers goes in `state`, where tensors are replaced and never changed.
        """


class PlainServer(Server):
    """`x = x - lr * update`. With `lr = 1` the new model is the parties' average."""

    name = "sgd"

    def step(self, state: Arrays, update: Tensor, round: int, rounds: int) -> Tensor:
        return update if self.lr == 1 else update * self.lr


class MomentumServer(Server):
    """Heavy ball: `d = beta d + (1 - beta) update; x = x - lr d`.

    The undamped form of other libraries, with step `s`, is `lr = s / (1 - beta)`.
    """

    name = "momentum"

    beta: Decay = 0.9
    """The weight of the old momentum."""

    def coefficients(self, round: int, rounds: int) -> tuple[float, float, float]:
        """FedGM's step size, `beta` and `nu` in this round."""
        return self.lr, self.beta, 1.0

    def step(self, state: Arrays, update: Tensor, round: int, rounds: int) -> Tensor:
        lr, beta, nu = self.coefficients(round, rounds)
        return update.lerp(_momentum(state, update, beta), nu).mul_(lr)


class NesterovServer(MomentumServer):
    """Nesterov's momentum: `x = x - lr ((1 - beta) update + beta d)`."""

    name = "nesterov"

    def coefficients(self, round: int, rounds: int) -> tuple[float, float, float]:
        return self.lr, self.beta, self.beta


class GeneralMomentumServer(MomentumServer):
    """FedGM: `x = x - lr ((1 - nu) update + nu d)` (Sun et al., 2024)."""

    name = "fedgm"

    nu: Share = 0.7
    """The momentum's share of the step: 0 is `sgd`, `beta` is `nesterov` and 1 is `momentum`."""

    def coefficients(self, round: int, rounds: int) -> tuple[float, float, float]:
        return self.lr, self.beta, self.nu


class MultistageServer(GeneralMomentumServer):
    """FedGM in stages of falling step size and rising momentum (Sun et al., 2024).

    `lr` and `beta` are those of the first stage. Later stages keep `lr beta / (1 - beta)` as it
    was, and each stage's length is inversely proportional to its step size.

    >>> [(end, round(beta, 3)) for end, _, beta in MultistageServer().timetable(1000)]
    [(143, 0.9), (429, 0.947), (1000, 0.973)]
    """

    name = "multistage"

    lr: PositiveFloat = 2.0
    """The coordinator's step size in the first stage."""
    stages: tuple[PositiveFloat, ...] = (1.0, 0.5, 0.25)
    """Each stage's step size, as a multiple of `lr`."""

    @field_validator("stages")
    @classmethod
    def _falling(cls, stages: tuple[float, ...]) -> tuple[float, ...]:
        if stages[:1] != (1,) or any(later > earlier for earlier, later in pairwise(stages)):
            raise ValueError("a list that starts at 1 and never rises")
        return stages

    def timetable(self, rounds: int) -> list[tuple[int, float, float]]:
        """For each stage: the round at which it ends, its step size and its `beta`."""
        ends = list(accumulate(1 / factor for factor in self.stages))
        odds = self.beta / (1 - self.beta)
        return [
            (round(rounds * end / ends[-1]), self.lr * factor, odds / (odds + factor))
            for end, factor in zip(ends, self.stages, strict=True)
        ]

    def coefficients(self, round: int, rounds: int) -> tuple[float, float, float]:
        return next((lr, beta, self.nu) for end, lr, beta in self.timetable(rounds) if round < end)


class AdaptiveServer(Server):
    """`x = x - lr m / (sqrt(v) + eps)`, without bias correction (Reddi et al., 2021)."""

    adaptive = True

    lr: PositiveFloat = 0.01
    """The coordinator's step size: about how far each weight moves in a round."""
    beta: Decay = 0.9
    """The weight of the old momentum `m`."""
    eps: PositiveFloat = 1e-3
    """Updates well below this size are not scaled up."""

    @abstractmethod
    def second_moment(self, old: Tensor, squares: Tensor) -> Tensor:
        """The next `v`."""

    def scale(self, state: Arrays, update: Tensor) -> Tensor:
        """The `v` to divide by."""
        old = _kept(state, "server/second", update)
        state["server/second"] = self.second_moment(old, update.square())
        return state["server/second"]

    def step(self, state: Arrays, update: Tensor, round: int, rounds: int) -> Tensor:
        root = self.scale(state, update).sqrt().add_(self.eps)
        return _momentum(state, update, self.beta).div(root).mul_(self.lr)


class AdagradServer(AdaptiveServer):
    """Adagrad: `v = v + update^2`."""

    name = "adagrad"

    lr: PositiveFloat = 0.1
    """The coordinator's step size. The steps shrink as `v` grows."""

    def second_moment(self, old: Tensor, squares: Tensor) -> Tensor:
        return squares.add_(old)


class AdamServer(AdaptiveServer):
    """Adam: `v = beta2 v + (1 - beta2) update^2`."""

    name = "adam"

    beta2: Decay = 0.99
    """The weight of the old `v`."""

    def second_moment(self, old: Tensor, squares: Tensor) -> Tensor:
        return squares.lerp_(old, self.beta2)


class AmsGradServer(AdamServer):
    """AMSGrad: Adam, dividing by the largest `v` so far."""

    name = "amsgrad"

    def scale(self, state: Arrays, update: Tensor) -> Tensor:
        state["server/peak"] = (
            super().scale(state, update).maximum(_kept(state, "server/peak", update))
        )
        return state["server/peak"]


class YogiServer(AdamServer):
    """Yogi: `v = v - (1 - beta2) update^2 sign(v - update^2)`."""

    name = "yogi"

    def second_moment(self, old: Tensor, squares: Tensor) -> Tensor:
        return old.addcmul(squares, (old - squares).sign_(), value=self.beta2 - 1)


def _kept(state: Arrays, name: str, like: Tensor) -> Tensor:
    return state[name] if name in state else torch.zeros_like(like)


def _momentum(state: Arrays, update: Tensor, beta: float) -> Tensor:
    state["server/momentum"] = update.lerp(_kept(state, "server/momentum", update), beta)
    return state["server/momentum"]
