"""The mimic attack, which needs nothing but honest vectors that differ."""

from typing import Self

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor
from torch.nn.functional import normalize

from phalanx.attacks.base import Attack, View
from phalanx.core.errors import InputError


class Mimic(Attack):
    """Copies one honest party, so that its data is over-represented (Karimireddy et al., 2022).

    When that party sits out a round, the attackers copy the most extreme one that is there.
    """

    name = "mimic"

    party: NonNegativeInt | None = None
    """Whom to copy. Default: the one farthest along the direction in which parties differ most."""
    warmup: PositiveInt = 50
    """For how many exchanges the attackers study that direction before settling on a party."""

    def resolve(self, parties: int, attackers: int) -> Self:
        if self.party is not None and self.party >= parties - attackers:
            raise InputError(
                f"attack.party = {self.party}, but the honest parties are 0 to "
                f"{parties - attackers - 1}"
            )
        return super().resolve(parties, attackers)

    def forge(self, view: View) -> Tensor:
        honest, state, asked = view.honest, view.state, view.request.parties
        parties = list(range(len(honest))) if asked is None else asked[: len(honest)].tolist()
        # A method may exchange vectors of several lengths.
        mean, direction, progress = (f"{name}:{honest.shape[1]}" for name in _REMEMBERED)
        if progress not in state:
            start = view.key.generator("mimic").normal(size=honest.shape[1])
            state[mean] = torch.zeros_like(honest[0])
            state[direction] = torch.from_numpy(start / np.linalg.norm(start)).to(honest)
            state[progress] = torch.tensor([0, -1])
        seen, chosen = state[progress].tolist()
        if seen < self.warmup:
            share = 1 / (seen + 1)
            state[mean] = state[mean].lerp(honest.mean(dim=0), share)
            offsets = honest - state[mean]
            pull = (offsets @ state[direction]) @ offsets
            if (largest := pull.abs().max()) > 0:
                pull = normalize(pull / largest, dim=0)
                state[direction] = normalize(state[direction].lerp(pull, share), dim=0)
            chosen = parties[int((offsets @ state[direction]).argmax())]
            state[progress] = torch.tensor([seen + 1, chosen])
        chosen = chosen if self.party is None else self.party
        if chosen in parties:
            return honest[parties.index(chosen)]
        return honest[int((honest @ state[direction]).argmax())]


_REMEMBERED = ("mean", "direction", "progress")
