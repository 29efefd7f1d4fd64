"""The in-process runner for serverless methods, where attackers substitute link by link."""

import numpy as np
import torch
from torch import Tensor

from phalanx.attacks.base import View
from phalanx.attacks.dissensus import LinkAttack
from phalanx.compressors.base import DENSE
from phalanx.core.memory import nest, unnest
from phalanx.core.messages import Arrays, Replies, Request
from phalanx.core.peers import Inbox, Links
from phalanx.core.random import Key
from phalanx.data.holdings import Holdings
from phalanx.kernels.rows import append_rows
from phalanx.protocols.plan import Plan
from phalanx.runners.adversary import Adversary
from phalanx.runners.simulation import Simulation


class Neighbourhood(Simulation):
    """A simulation that also carries vectors between neighbours. Honest ones are never copied."""

    def __init__(
        self, plan: Plan, holdings: Holdings, key: Key, adversary: Adversary | None = None
    ) -> None:
        super().__init__(plan, holdings, key, adversary)
        self.site.peers = self
        self.bytes_between = 0
        """Array bytes sent along all links so far."""

    def exchange(self, request: Request) -> Replies:
        if request.codec is not None:
            return super().exchange(request)
        self._asked, self._working = self.everyone, self.site.hosted
        extras = self.site.answer(request, self._working)
        if idle := len(self.everyone) - len(self._working):
            extras = {name: torch.cat([v, v[:1].expand(idle)]) for name, v in extras.items()}
        return Replies(self.everyone, torch.empty(len(self.everyone), 0), extras)

    def swap(self, name: str, round: int, vectors: Tensor, links: Links) -> Inbox:
        self.bytes_between += len(links) * vectors.nbytes // len(vectors)
        adversary = self.adversary
        if adversary is None:
            return Inbox(vectors, links.senders, links.receivers, links.weights)

        first, attack = adversary.first, adversary.attack
        honest, own = vectors[:first], vectors[first:] if attack.trains else None
        request = Request(name, round, codec=DENSE, size=vectors.shape[1])
        view = View(
            honest,
            own,
            adversary.attackers,
            request,
            adversary.key,
            adversary.state,
            adversary.defence,
        )
        sources = links.senders.copy()
        forged = (links.senders >= first) & (links.receivers < first)
        # Attackers that train hear the truth from each other: forgeries go after the real rows.
        if isinstance(attack, LinkAttack):
            victims, rows = np.unique(links.receivers[forged], return_inverse=True)
            pool = torch.cat([vectors, attack.forge_for(victims, view, links)])
        else:
            rows = links.senders[forged] - first
            pool = append_rows(vectors, attack.forge(view), len(adversary.attackers))
        sources[forged] = len(vectors) + rows
        hosted = slice(np.searchsorted(links.receivers, len(vectors)))
        return Inbox(pool, sources[hosted], links.receivers[hosted], links.weights[hosted])

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"bytes_between": self.bytes_between}

    def snapshot(self) -> Arrays:
        return super().snapshot() | nest(links={"traffic": torch.tensor(self.bytes_between)})

    def restore(self, snapshot: Arrays) -> None:
        super().restore(snapshot)
        self.bytes_between = int(unnest(snapshot, "links")["traffic"])
