"""The in-process runner: every party is a row of one stack."""

import numpy as np
import torch

from phalanx.core.memory import nest, unnest
from phalanx.core.messages import Arrays, Replies, Request, Statement
from phalanx.core.random import Key
from phalanx.data.holdings import Holdings
from phalanx.kernels.jit import Indices
from phalanx.protocols.plan import Plan
from phalanx.protocols.site import Site
from phalanx.runners.adversary import Adversary
from phalanx.runners.base import Runner
from phalanx.runners.private import simulated_terms


class Simulation(Runner):
    """Runs all the parties in this process, some of them under an adversary's control."""

    attackers_answer = False
    """Whether attackers run the party half even if their attack ignores their own data."""

    def __init__(
        self, plan: Plan, holdings: Holdings, key: Key, adversary: Adversary | None = None
    ) -> None:
        super().__init__()
        self.everyone = np.arange(plan.parties.count)
        self.adversary = adversary
        self.honest = self.everyone if adversary is None else self.everyone[: adversary.first]
        poison = None if adversary is None else adversary.poison
        # Attackers that ignore their own data need not compute anything, unless they have masks
        # and budgets to keep up.
        busy = self.attackers_answer or plan.privacy is not None
        idle = adversary is not None and not (busy or adversary.attack.trains)
        terms = None if plan.privacy is None else simulated_terms(adversary)
        hosted = self.honest if idle else self.everyone
        self.site = Site(plan, holdings, hosted, key, poison, terms=terms)
        self.assessed = self.honest
        """The parties on whose rows the loss is measured."""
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
        if not len(working):
            # Only idle attackers are asked. The party whose rows the first one reuses answers for
            # them, so that they have something to go by, and keeps no state from it.
            working = asked[:1] % len(self.honest)
        message = self.site.answer(request, working)
        for array in message.values():
            self.bytes_up += array.nbytes // len(working) * len(asked)
        extras = {name: message[name] for name in request.extras} if request.extras else {}
        replies = Replies(working, request.decode(message, working), extras)
        if self.adversary is None:
            return replies
        if not len(self._working):
            self.site.memory.open(working)
            replies = replies.repeated(asked)
        return self.adversary.corrupt(request, replies, asked)

    def _count_down(self, request: Request, asked: Indices) -> None:
        """Count what is sent. A party is not sent again a tensor of the previous request."""
        last, self._last = self._last, request
        for array in request.arrays.values():
            receivers = len(asked)
            for sent in last.arrays.values():
                if sent is array:
                    had = last.parties
                    receivers = 0 if had is None else len({*asked.tolist()} - {*had.tolist()})
            if receivers:
                self.bytes_down += receivers * array.nbytes

    def acknowledge(self, parties: Indices) -> None:
        self.site.memory.commit(self._working if parties is self._asked else parties)

    def survey(self, request: Request) -> list[Statement]:
        if request.name != "evaluate" or self.assessed is self.honest:
            return self.site.survey(request, self.honest)
        [statement] = self.site.survey(request, self.assessed)
        samples = self.site.oracle.samples * len(self.honest) // len(self.site.hosted)
        statement.arrays["samples"] = torch.tensor(samples)
        return [statement]

    def assess_at_most(self, count: int) -> None:
        """Measure the loss on a fixed sample of the honest parties, if there are more."""
        if count < len(self.honest):
            rng = self.site.key.generator("assessed")
            self.assessed = np.sort(rng.choice(len(self.honest), count, replace=False))

    def snapshot(self) -> Arrays:
        attack = {} if self.adversary is None else self.adversary.state
        last = self._last
        asked = {} if last.parties is None else {"asked": torch.from_numpy(last.parties)}
        groups = nest(site=self.site.snapshot(), attack=attack, sent=last.arrays)
        return super().snapshot() | groups | asked

    def restore(self, snapshot: Arrays) -> None:
        super().restore(snapshot)
        self.site.restore(unnest(snapshot, "site"))
        asked = snapshot["asked"].numpy(force=True) if "asked" in snapshot else None
        self._last = Request("", 0, unnest(snapshot, "sent"), parties=asked)
        if self.adversary is not None:
            self.adversary.state = unnest(snapshot, "attack")
