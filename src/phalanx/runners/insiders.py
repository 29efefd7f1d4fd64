"""The in-process runner for BTARD, where attackers follow the protocol in order to hide."""

from dataclasses import replace

import torch
from torch import Tensor

from phalanx.attacks.base import View
from phalanx.attacks.cheats import Cheat
from phalanx.compressors.base import DENSE
from phalanx.core.messages import Replies, Request, Statement
from phalanx.kernels.jit import Indices
from phalanx.protocols.butterfly.board import Butterfly
from phalanx.runners.simulation import Simulation

_ABOUT_OTHERS = ("complaints", "accusations", "verdict")


class Insiders(Simulation):
    """A forger commits to its forgery and reports on it truthfully, so only a validator can tell.

    Attackers never testify against anyone, unless their attack is to do so.
    """

    attackers_answer = True

    def exchange(self, request: Request) -> Replies:
        asked = self._asked = self._working = (
            self.everyone if request.parties is None else request.parties
        )
        self._count_down(request, asked)
        extras = self.site.answer(request, asked)
        self.bytes_up += sum(array.nbytes for array in extras.values())
        return Replies(asked, torch.empty(len(asked), 0), extras)

    def survey(self, request: Request) -> list[Statement]:
        statements = super().survey(request)
        if request.name == "start":
            protocol = self.site.protocol
            assert isinstance(protocol, Butterfly)
            self.site.protocol = replace(
                protocol, peer=replace(protocol.peer, conduct=self._conduct)
            )
        return statements

    def _conduct(self, moment: str, values: Tensor, parties: Indices, request: Request) -> Tensor:
        adversary = self.adversary
        if adversary is None or parties[-1] < adversary.first:
            return values
        if moment == "gradient":
            arrays = {"point": request.arrays["point"].cpu()}
            asked = Request("estimate", request.round, arrays, {}, parties, DENSE, values.shape[1])
            return adversary.corrupt(asked, Replies(parties, values, {}), parties).vectors
        split = int(parties.searchsorted(adversary.first))
        honest, own = values[:split], values[split:]
        if moment in _ABOUT_OTHERS:
            own = torch.zeros_like(own)
        if isinstance(attack := adversary.attack, Cheat):
            knowledge = adversary.key, adversary.state, adversary.defence
            own = attack.deviate(
                moment, own, View(honest, own, parties[split:], request, *knowledge)
            )
        return torch.cat([honest, own])
