"""The coordinator's view of the parties' own budgets, so that it asks only those who can pay."""

import numpy as np

from phalanx.core.errors import BudgetSpent
from phalanx.core.messages import Channel, Request
from phalanx.core.random import Key
from phalanx.kernels.jit import Array, Indices
from phalanx.protocols.plan import Plan
from phalanx.protocols.private import noise


class Allowances:
    """It protects nobody: each party enforces its own budget, and these figures are its word."""

    def __init__(self, plan: Plan, channel: Channel, key: Key, needed: int) -> None:
        assert plan.privacy is not None
        assert plan.privacy.epsilon is not None
        self._channel, self._key, self._everyone = channel, key, np.arange(plan.parties.count)
        self._cost, self._needed, self._budget = noise.cost(plan), needed, plan.privacy.epsilon
        self._left: Array | None = None
        self.epsilon = 0.0
        """The most that any party has said it spent. Only a liar claims more than the budget."""

    def refresh(self, round: int) -> Array:
        """Ask the parties; returns the `[n]` releases left. A silent one is taken to be typical."""
        statements = self._channel.survey(Request("budget", round))
        told = [np.nan_to_num(statement.arrays["left"].numpy()) for statement in statements]
        if self._left is None:
            typical = np.median(np.concatenate(told)) if told else np.inf
            self._left = np.full(len(self._everyone), typical)
        for statement, left in zip(statements, told, strict=True):
            self._left[statement.parties] = left
        spent = [float(statement.arrays["epsilon"]) for statement in statements]
        self.epsilon = max([self.epsilon, *(claim for claim in spent if claim <= self._budget)])
        return self._left

    def choose(self, wanted: Indices | None, round: int) -> Indices | None:
        """Those of `wanted` who can pay, with others drawn in place of the rest."""
        left = self.refresh(round) if self._left is None else self._left
        asked = self._everyone if wanted is None else wanted
        if left[asked].min() < self._cost:
            able = np.flatnonzero(left >= self._cost)
            if len(able) < self._needed:
                # A party that was absent has paid less than was reckoned here.
                able = np.flatnonzero(self.refresh(round) >= self._cost)
            if len(able) < self._needed:
                raise BudgetSpent(f"the privacy budget is spent: epsilon is {self.epsilon:.4g}")
            kept = np.intersect1d(asked, able)
            others = self._key.generator("stand-ins", round).permutation(np.setdiff1d(able, kept))
            asked = wanted = np.union1d(kept, others[: len(asked) - len(kept)])
        left[asked] -= self._cost
        return wanted
