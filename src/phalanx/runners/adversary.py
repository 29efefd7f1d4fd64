"""The attackers of a simulation. They live in the runner, so no method knows who is honest."""

import numpy as np
import torch

from phalanx.aggregators.defence import Defence
from phalanx.attacks.base import Attack, View
from phalanx.attacks.claims import FalseCounts
from phalanx.core.messages import Arrays, Replies, Request
from phalanx.core.random import Key
from phalanx.data.schema import Schema
from phalanx.data.shares import Shares
from phalanx.kernels.jit import Indices
from phalanx.kernels.rows import append_rows


class Adversary:
    """Controls the last `attack.count` of `count` parties."""

    def __init__(self, attack: Attack, count: int, defence: Defence, key: Key) -> None:
        assert attack.count is not None
        self.attack, self.defence, self.key = attack, defence, key
        self.first = count - attack.count
        self.attackers = np.arange(self.first, count)
        self.state: Arrays = {}
        self._count = count

    def poison(self, shares: Shares, schema: Schema) -> Shares:
        """The shares, with the attackers' labels as the attack wants them."""
        labels = self.attack.relabel(shares.labels, schema.class_count)
        return shares if labels is None else shares.relabelled(self.attackers, labels)

    def corrupt(self, request: Request, replies: Replies, asked: Indices) -> Replies:
        """The replies of all of `asked`, given those of the parties that ran the method."""
        attackers = self.attackers if len(asked) == self._count else asked[asked >= self.first]
        if not len(attackers):
            return replies
        honest, own, extras = replies.vectors, None, replies.extras
        if len(replies.parties) == len(asked):
            honest, own = honest.split_with_sizes((len(asked) - len(attackers), len(attackers)))
        elif extras:
            # Whatever else a reply must carry, attackers copy from an honest party.
            extras = {
                name: torch.cat([array, array[:1].expand(len(attackers), *array.shape[1:])])
                for name, array in extras.items()
            }
        if isinstance(self.attack, FalseCounts):
            extras = self.attack.misstate(extras, len(attackers))
        if request.codec is None:
            return Replies(asked, request.decode({}, asked), extras)
        # Attackers alone in a cohort work from what they would have sent.
        seen = honest if own is None or len(own) < len(asked) else own
        view = View(seen, own, attackers, request, self.key, self.state, self.defence)
        return Replies(asked, append_rows(honest, self.attack.send(view), len(attackers)), extras)
