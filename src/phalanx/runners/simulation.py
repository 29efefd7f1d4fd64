"""The in-process runner: every party is a row of one stack."""

import numpy as np

from phalanx.core.memory import nest, unnest
from phalanx.core.messages import Arrays, Replies, Request, Statement
from phalanx.core.random import Key
from phalanx.data.holdings import Holdings
from phalanx.kernels.jit import Indices
from phalanx.protocols.plan import Plan
from phalanx.protocols.site import Site
from phalanx.runners.adversary import Adversary
from phalanx.runners.base import Runner


class Simulation(Runner):
    """Runs all the parties in this process, some of them under an adversary's control."""

    def __init__(
        self, plan: Plan, holdings: Holdings, key: Key, adversary: Adversary | None = None
    ) -> None:
        super().__init__()
        self.everyone = np.arange(plan.parties.count)
        self.adversary = adversary
        self.honest = self.everyone if adversary is None else self.everyone[: adversary.first]
        poison = None if adversary is None else adversary.poison
        # Attackers that ignore their own data need not compute anything.
        idle = adversary is not None and not adversary.attack.trains
        self.site = Site(plan, holdings, self.honest if idle else self.everyone, key, poison)
        self._working = self.site.hosted
        self._asked = self.everyone
        self._last = Request("", 0)

    def exchange(self, request: Request) -> Replies:
        asked, working = self.everyone, self.site.hosted
        if request.parties is not None:
            asked = request.parties
            working = asked[asked <= working[-1]]
        self._asked, self._working = asked, working
        self._count_down(request, asked)
        message = self.site.answer(request, working)
        for array in message.values():
            self.bytes_up += array.nbytes // len(working) * len(asked)
        extras = {name: message[name] for name in request.extras} if request.extras else {}
        replies = Replies(working, request.decode(message, working), extras)
        if self.adversary is None:
            return replies
        return self.adversary.corrupt(request, replies, asked)

    def _count_down(self, request: Request, asked: Indices) -> None:
        """Count what is sent. A party is not sent again a tensor of the previous request."""
        last, self._last = self._last, request
        for array in request.arrays.values():
            receivers = len(asked)
            for sent in last.arrays.values():
                if sent is array:
                    had = last.parties
                    receivers = 0 if had is None else len(np.setdiff1d(asked, had, True))
            if receivers:
                self.bytes_down += receivers * array.nbytes

    def acknowledge(self, parties: Indices) -> None:
        self.site.memory.commit(self._working if parties is self._asked else parties)

    def survey(self, request: Request) -> list[Statement]:
        return self.site.survey(request, self.honest)

    def snapshot(self) -> Arrays:
        attack = {} if self.adversary is None else self.adversary.state
        return super().snapshot() | nest(site=self.site.snapshot(), attack=attack)

    def restore(self, snapshot: Arrays) -> None:
        super().restore(snapshot)
        self.site.restore(unnest(snapshot, "site"))
        if self.adversary is not None:
            self.adversary.state = unnest(snapshot, "attack")
