"""The coordinator of a private run. Protocols use it as they would any other."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phalanx.aggregators.defence import Defence
from phalanx.core.messages import Arrays, Channel, Replies, Request
from phalanx.core.random import Key
from phalanx.estimators.clipping import clipped
from phalanx.objectives.base import Space
from phalanx.privacy.budget import Budget
from phalanx.privacy.entropy import Entropy
from phalanx.privacy.ledger import Ledger
from phalanx.privacy.terms import LEDGER_NAME
from phalanx.protocols.coordinator import Coordinator
from phalanx.protocols.plan import Plan
from phalanx.protocols.private import noise
from phalanx.protocols.private.allowances import Allowances
from phalanx.protocols.private.masking import fixed_point
from phalanx.protocols.private.rules import (
    has_secret_cohorts,
    is_plain_mean,
    run_name,
    steps_per_round,
)
from phalanx.protocols.private.statement import terms_of
from phalanx.protocols.private.unmasking import MaskedRound, TooFewError, Unmasker

_ATTEMPTS = 3
_ONLY = np.zeros(1, np.int64)


class PrivateCoordinator(Coordinator):
    """Its `gather` returns the vectors that may be seen: the parties' noisy ones, the means of
    masked buckets, or a single noisy mean."""

    def __init__(
        self,
        plan: Plan,
        channel: Channel,
        defence: Defence,
        space: Space,
        key: Key,
        folder: Path | None,
    ) -> None:
        super().__init__(channel, defence, space, None, plan.parties.count, key)
        assert plan.privacy is not None
        self.plan, self.privacy = plan, plan.privacy
        self._unmasker: Unmasker | None = None
        self._allowances: Allowances | None = None
        self._budget: Budget | None = None
        needed = max(plan.method.inputs(plan) - plan.parties.byzantine, defence.least)
        if self.privacy.secure_aggregation:
            self._unmasker = Unmasker(plan, channel)
            needed = max(needed, self._unmasker.least)
        if self.privacy.noise_at == "party":
            self._allowances = Allowances(plan, channel, key, needed)
        if self.privacy.noise_at == "coordinator":
            self._entropy = Entropy()
            ledger = Ledger(None if folder is None else folder / LEDGER_NAME)
            self._budget = Budget(ledger, run_name(key), self.privacy)
            self._budget.begin(noise.mechanism(plan), noise.planned_releases(plan))
        self._sees_parties = self._unmasker is None and self._budget is None
        """Whether the vectors are single parties' own, so that parties can be scored."""

    def gather(self, request: Request) -> Replies:
        if self._budget is not None:
            return self._noisy_mean(request, self._budget)
        if self._unmasker is None:
            return super().gather(self._affordable(request))
        replies, members = self._bucket_means(request, self._unmasker)
        if is_plain_mean(self.plan):
            # Parties weigh equally, though their buckets differ in size.
            replies = replace(replies, parties=_ONLY, vectors=_mean(replies, members))
        if request.base is None:
            return replies
        return replace(replies, vectors=replies.vectors + request.base)

    def aggregate(self, replies: Replies) -> Tensor:
        if self._sees_parties:
            return super().aggregate(replies)
        return self.defence.aggregate(replies.vectors, self.round, replies.faulty)

    def _affordable(self, request: Request) -> Request:
        if self._allowances is None:
            return request
        return replace(request, parties=self._allowances.choose(request.parties, self.round))

    def _bucket_means(self, request: Request, unmasker: Unmasker) -> tuple[Replies, Tensor]:
        """The screened means of the masked buckets, and how many vectors each one holds."""
        sums = unmasker.reveal(self._masked(request, unmasker))
        sums.totals /= sums.members[:, None]
        means = torch.from_numpy(sums.totals).to(self.space.start)
        replies = self._screened(Replies(sums.buckets, means, {}))
        replies.faulty = max(replies.faulty, sums.malformed)
        members = sums.members[np.isin(sums.buckets, replies.parties)]
        return replies, torch.from_numpy(members).to(means)

    def _masked(self, request: Request, unmasker: Unmasker) -> MaskedRound:
        for _ in range(_ATTEMPTS - 1):
            try:
                return unmasker.collect(self._affordable(request))
            except TooFewError:
                continue
        return unmasker.collect(self._affordable(request))

    def _noisy_mean(self, request: Request, budget: Budget) -> Replies:
        """The sum of clipped updates, with noise, over the public size of a cohort."""
        plan, clip = self.plan, self.privacy.clip
        assert clip is not None
        if budget.left()[0] < 1:
            raise budget.exhausted()
        if has_secret_cohorts(plan):
            # Sampling hides a party only if nobody can foresee or replay it.
            cohort, _ = self._entropy.sample(_ONLY, np.array([self.count]), noise.rate(plan))
            # Skipping a round whose whole cohort is absent would show that nobody else was drawn.
            request = replace(request, parties=cohort, least=0)
        total = torch.zeros_like(self.space.start)
        if self._unmasker is not None:
            replies, members = self._bucket_means(request, self._unmasker)
            total = members @ clipped(replies.vectors, clip)
        elif request.parties is None or len(request.parties):
            replies = self.channel.exchange(request)
            self.channel.acknowledge(replies.parties)
            if len(replies.parties):
                total = clipped(replies.vectors, clip).sum(dim=0)
        budget.charge(_ONLY, 1)
        mean = self._entropy.noised(total, noise.deviation(plan), 1 / noise.divisor(plan))
        return Replies(_ONLY, mean[None], {})

    def metrics(self) -> dict[str, float]:
        if self._allowances is not None:
            self._allowances.refresh(self.round)
            return {"epsilon": self._allowances.epsilon}
        if self._budget is None:
            return {}
        metrics = {"epsilon": self._budget.spent()}
        if has_secret_cohorts(self.plan):
            # True counts would give away the cohorts' sizes, so the expected ones stand in.
            replies = self.round * noise.divisor(self.plan)
            metrics["bytes_up"] = metrics["bytes_down"] = replies * self.space.start.nbytes
            rows = steps_per_round(self.plan) * self.plan.method.batch_size
            metrics["sample_gradients"] = replies * rows
        return metrics

    def details(self) -> dict[str, Any]:
        numbers: dict[str, Any] = {}
        if self.privacy.noisy:
            numbers["sampling_rate"] = noise.rate(self.plan)
        if self._unmasker is not None:
            code = fixed_point(self.plan)
            numbers |= {"limit": code.limit, "resolution": code.resolution}
        scores = super().details() if self._sees_parties else {"suspicion": []}
        return {**scores, "privacy": terms_of(self.plan) | numbers}

    def snapshot(self) -> Arrays:
        if self._budget is None:
            return super().snapshot()
        return super().snapshot() | {"released": torch.tensor(self._budget.released())}

    def restore(self, snapshot: Arrays) -> None:
        super().restore(snapshot)
        if self._budget is not None:
            self._budget.check_covers(int(snapshot["released"]))


def _mean(replies: Replies, members: Tensor) -> Tensor:
    return (members / members.sum())[None] @ replies.vectors
