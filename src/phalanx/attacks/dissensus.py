"""Attacks on serverless training that tell each neighbour something different."""

from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor

from phalanx.attacks.base import Attack, View
from phalanx.core.parts import Trait
from phalanx.core.peers import Links
from phalanx.kernels import edges
from phalanx.kernels.jit import Indices


class LinkAttack(Attack):
    """An attack with a vector for each victim. To the coordinator, its attackers look honest."""

    @abstractmethod
    def forge_for(self, victims: Indices, view: View, links: Links) -> Tensor:
        """`[v, d]`: what attackers send to each of `victims`. Honest party `i` is row `i`."""

    def forge(self, view: View) -> Tensor:
        return view.honest.mean(dim=0)

    def needs(self) -> frozenset[Trait]:
        return frozenset({Trait.NEIGHBOURS})


class Dissensus(LinkAttack):
    """Cancels the pull of each party's honest neighbours (He, Karimireddy and Jaggi, 2022)."""

    name = "dissensus"

    factor: float = 1.5
    """At 1, plain gossip leaves each victim where it was. Above 1, victims are driven apart."""

    def forge_for(self, victims: Indices, view: View, links: Links) -> Tensor:
        honest = view.honest
        good = links.senders < len(honest)
        attackers_weight = np.bincount(links.receivers[~good], links.weights[~good])
        used = good & np.isin(links.receivers, victims)
        receivers = links.receivers[used]
        weights = -self.factor * links.weights[used] / attackers_weight[receivers]
        own = honest[torch.from_numpy(victims)]
        targets = np.searchsorted(victims, receivers)
        return edges.pull(own, honest, links.senders[used], targets, weights)
