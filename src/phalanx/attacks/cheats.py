"""Attacks on a protocol whose parties check each other, rather than on its gradients."""

from abc import abstractmethod

import torch
from torch import Tensor

from phalanx.attacks.base import Attack, View
from phalanx.core.parts import Trait


class Cheat(Attack):
    """Attackers who compute true gradients, and lie at some other moment."""

    trains = True

    def needs(self) -> frozenset[Trait]:
        return frozenset({Trait.AUDITS})

    def forge(self, view: View) -> Tensor:
        assert view.own is not None
        return view.own

    @abstractmethod
    def deviate(self, moment: str, own: Tensor, view: View) -> Tensor:
        """What the attackers say in place of `own`, which has a row for each of them.

        The moments are `parts`, `aggregate`, `complaints`, `published`, `report`, `accusations`
        and `verdict`. `view.honest` is what honest parties say in the same exchange, if any do.
        """


class CheatingAggregator(Cheat):
    """Attackers shift the part of the gradient that they aggregate."""

    name = "cheating-aggregator"

    shift: float = 1.0
    """Added to each coordinate."""

    def deviate(self, moment: str, own: Tensor, view: View) -> Tensor:
        return own + self.shift if moment == "aggregate" else own


class FalseAccuser(Cheat):
    """As validators, attackers accuse the first peer; as judges, they find everyone guilty."""

    name = "false-accuser"

    def deviate(self, moment: str, own: Tensor, view: View) -> Tensor:
        if moment == "accusations" and view.request.name == "validate":
            return own.index_fill(1, torch.tensor(0), True)
        return torch.ones_like(own) if moment == "verdict" else own
