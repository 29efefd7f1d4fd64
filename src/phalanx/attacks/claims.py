"""An attack on the numbers that parties state about themselves."""

import torch
from pydantic import Field
from torch import Tensor

from phalanx.attacks.base import Attack, View
from phalanx.core.messages import Arrays


class FalseCounts(Attack):
    """Attackers lie about every count that a reply carries, such as their rows or steps."""

    name = "false-counts"
    trains = True

    claim: int = Field(1_000_000_000, ge=-(2**63), lt=2**63)
    """The number that they state."""
    factor: float = -1.0
    """They send this multiple of their own vector."""

    def forge(self, view: View) -> Tensor:
        assert view.own is not None
        return view.own * self.factor

    def misstate(self, extras: Arrays, attackers: int) -> Arrays:
        """`extras`, with the counts in the last `attackers` rows replaced."""
        return {
            name: array
            if array.is_floating_point()
            else torch.cat([array[:-attackers], torch.full_like(array[-attackers:], self.claim)])
            for name, array in extras.items()
        }
