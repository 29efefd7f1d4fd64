"""What crosses between neighbours in serverless training, and what a runner must provide."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from phalanx.kernels.jit import Array, Indices

MISSING = -1


@dataclass(frozen=True, eq=False)
class Links:
    """One round's directed links, sorted by receiver. No party links to itself."""

    senders: Indices
    receivers: Indices
    weights: Array
    """The mixing matrix's entry `[receiver, sender]`. The rest of a row is on the diagonal."""

    def __len__(self) -> int:
        return len(self.senders)

    def senders_to(self, party: int) -> Indices:
        """Whom `party` hears from."""
        return np.compress(self.receivers == party, self.senders)

    def receivers_from(self, party: int) -> Indices:
        """Whom `party` sends to."""
        return np.compress(self.senders == party, self.receivers)


@dataclass(slots=True)
class Inbox:
    """What `k` stacked parties received: an entry for each link into them, in the links' order."""

    vectors: Tensor
    """`[m, d]`. Links that carried the same vector may share a row."""
    sources: Indices
    """Each link's row of `vectors`, or `MISSING`."""
    targets: Indices
    """Each link's receiver, as a position among the `k`."""
    weights: Array

    @classmethod
    def of_one(cls, party: int, own: Tensor, links: Links, received: Mapping[int, Tensor]) -> Self:
        """The inbox of a party that sent `[1, d]` `own`, given the `[d]` vectors that arrived.

        A vector of another shape or type counts as missing.
        """
        into = links.receivers == party
        rows: list[Tensor] = []
        sources = np.full(np.count_nonzero(into), MISSING)
        for link, sender in enumerate(links.senders[into].tolist()):
            vector = received.get(sender)
            if vector is not None and vector.shape == own.shape[1:] and vector.dtype == own.dtype:
                sources[link] = len(rows)
                rows.append(vector.to(own.device))
        vectors = torch.stack(rows) if rows else own[:0]
        return cls(vectors, sources, np.zeros_like(sources), links.weights[into])


class Peers(Protocol):
    """The hosted parties' way to their neighbours. Runners implement it, and own time."""

    def swap(self, name: str, round: int, vectors: Tensor, links: Links) -> Inbox:
        """Send each party's row of `[k, d]` vectors along its links, and return what came back.

        Any vector may be missing, or hold anything: the protocol screens them. A round may have
        several swaps, each under its own name.
        """
