"""What crosses between a coordinator and its parties, and what a runner must provide."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from phalanx.kernels.jit import Indices
from phalanx.kernels.rows import mix

Arrays = dict[str, Tensor]


class Field(NamedTuple):
    """The shape and type of one array in one party's reply."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Codec(Protocol):
    """The wire format of a vector."""

    def layout(self, size: int, dtype: torch.dtype) -> dict[str, Field]: ...

    def decompress(self, message: Arrays, size: int) -> Tensor: ...


@dataclass(slots=True)
class Request:
    """One named exchange of a round. Only the first four fields travel to the parties.

    Each party replies with arrays: one vector in the format of `codec`, and any `extras`.
    """

    name: str
    round: int
    arrays: Arrays = field(default_factory=dict)
    """Never changed in place: a runner does not resend a tensor that a party has just had."""
    settings: dict[str, Any] = field(default_factory=dict)
    """JSON values."""

    parties: Indices | None = None
    """Who is asked, in increasing order; `None` asks everyone."""
    codec: Codec | None = None
    """`None` if the reply holds no vector."""
    size: int = 0
    """The vector's length."""
    base: Tensor | None = None
    """Added to the decompressed vectors: `[size]`, or `[n, size]` with a row for every party."""
    extras: Mapping[str, Field] = field(default_factory=dict)
    least: int = 1
    """The runner waits for at least this many well-formed replies."""
    quorum: int | None = None
    """Makes the exchange asynchronous. Each party takes up the newest request whenever it is
    idle, and the exchange returns as soon as this many different parties have replied."""

    def base_of(self, parties: Indices) -> Tensor | None:
        """What is added to the vectors of `parties`."""
        base = self.base
        if base is None or base.ndim == 1 or base.shape[0] == len(parties):
            return base
        first, count = int(parties[0]), len(parties)
        return base[first : first + count] if parties[-1] - first < count else base[parties]

    def decode(self, message: Arrays, parties: Indices) -> Tensor:
        """`[k, size]`: the vectors that the stacked replies of `parties` stand for."""
        if self.codec is None:
            return torch.empty(len(parties), 0)
        vectors = self.codec.decompress(message, self.size)
        base = None if self.base is None else self.base_of(parties)
        return vectors if base is None else mix(vectors, 1.0, base, 1.0)


@dataclass(slots=True)
class Replies:
    """The decoded replies to a request, stacked in party order. Nobody changes them in place."""

    parties: Indices
    vectors: Tensor
    """`[k, size]`."""
    extras: Arrays
    faulty: int = 0
    """How many other parties proved themselves faulty in this exchange."""
    versions: Indices | None = None
    """Asynchronous exchanges: the round each reply answers, from the runner's own records."""

    def repeated(self, parties: Indices) -> "Replies":
        """The first reply, as if each of `parties` had sent it."""
        first = [0] * len(parties)
        return Replies(parties, self.vectors[first], {k: v[first] for k, v in self.extras.items()})

    def without(self, rows: Indices) -> "Replies":
        """These replies less the faulty ones at positions `rows`."""
        keep = torch.ones(len(self.parties), dtype=torch.bool)
        keep[rows] = False
        return Replies(
            self.parties[keep.numpy()],
            self.vectors[keep],
            {name: array[keep] for name, array in self.extras.items()},
            self.faulty + len(rows),
            None if self.versions is None else self.versions[keep.numpy()],
        )


@dataclass(slots=True)
class Statement:
    """One site's reply to a survey, made for all the parties it names."""

    parties: Indices
    arrays: Arrays = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)


class Channel(Protocol):
    """The coordinator's way to the parties. Runners implement it and own time and failure."""

    def exchange(self, request: Request) -> Replies:
        """Ask, wait, and decode the well-formed replies. Any reply may be missing."""

    def acknowledge(self, parties: Indices) -> None:
        """Let `parties` commit the state behind the replies just returned; the rest discard it."""

    def survey(self, request: Request) -> list[Statement]:
        """Ask each site a question of set-up or evaluation."""
