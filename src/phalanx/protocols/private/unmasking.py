"""The coordinator half of secure aggregation; `masking` lists the exchanges."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from phalanx.core.errors import RunError
from phalanx.core.messages import Channel, Field, Request
from phalanx.kernels.jit import Array, Indices
from phalanx.privacy.bonawitz import (
    ADVERT_BYTES,
    PARCEL_BYTES,
    SHARE_BYTES,
    unmask,
)
from phalanx.privacy.buckets import quorum, spare, threshold
from phalanx.protocols.plan import Plan
from phalanx.protocols.private.masking import REVEAL, SEND, SHARE, Status, fixed_point
from phalanx.protocols.private.rules import buckets_of


class TooFewError(RunError):
    """Too few parties stayed to the end of a round."""


@dataclass
class Sums:
    """What the coordinator learns in a round."""

    buckets: Indices
    members: Indices
    """How many vectors each sum holds."""
    totals: Array
    """`[buckets, d]` float64; NaN where a member spoiled the sum."""
    malformed: int
    """How many parties are in no sum because their replies were malformed."""


@dataclass
class _Progress:
    """Who is still in a round."""

    round: int
    present: set[int]
    spoiled: set[range] = field(default_factory=set)
    malformed: int = 0


@dataclass(frozen=True)
class MaskedRound:
    """A round whose masked vectors have arrived."""

    progress: _Progress
    adverts: dict[int, bytes]
    """Of the parties that shared their secrets."""
    masked: dict[int, Array]


class Unmasker:
    """The coordinator half."""

    def __init__(self, plan: Plan, channel: Channel) -> None:
        self.buckets, self._code = buckets_of(plan), fixed_point(plan)
        self._channel, self._rule = channel, plan.aggregator
        self._byzantine = plan.parties.byzantine
        self._needed = self._rule.least_inputs(self._byzantine)
        self.least = plan.parties.count - self.buckets.spare(self._needed)
        """With this many parties, whichever they are, enough buckets can be unmasked."""

    def collect(self, request: Request) -> MaskedRound:
        """The first three exchanges. They reveal nothing, so a failure here may be retried."""
        count, largest = self.buckets.parties, self.buckets.largest
        asked = range(count) if request.parties is None else request.parties.tolist()
        progress = _Progress(request.round, set(asked))
        first = replace(request, codec=None)
        adverts = self._ask(progress, first, Field((ADVERT_BYTES,), torch.uint8))

        second = self._request(progress, SHARE, adverts=_scatter(adverts, count))
        parcels = self._ask(progress, second, Field((largest, PARCEL_BYTES), torch.uint8))

        third = self._request(progress, SEND, parcels=_scatter(parcels, count))
        third.settings["size"] = request.size
        word = torch.int32 if self._code.itemsize == 4 else torch.int64
        masked = self._ask(progress, third, Field((self._code.length(request.size),), word))
        return MaskedRound(progress, {party: adverts[party].tobytes() for party in parcels}, masked)

    def reveal(self, collected: MaskedRound) -> Sums:
        """The last exchange, and the sums."""
        progress, masked = collected.progress, collected.masked
        layout = Field((self.buckets.largest, SHARE_BYTES), torch.uint8)
        shares = self._ask(progress, self._request(progress, REVEAL), layout)
        usable = sorted(
            [*self._margins(progress, REVEAL), *progress.spoiled], key=lambda bucket: bucket[0]
        )
        size = len(next(iter(masked.values()))) - self._code.length(0)
        totals, members = np.full((len(usable), size), np.nan), np.ones(len(usable), np.int64)
        for row, bucket in enumerate(usable):
            if bucket in progress.spoiled:
                continue
            survivors = [party for party in bucket if party in masked]
            total = masked[survivors[0]].copy()
            for party in survivors[1:]:
                total += masked[party]
            adverts = {p: collected.adverts[p] for p in bucket if p in collected.adverts}
            revealed = {h: _by_party(bucket, shares[h]) for h in bucket if h in shares}
            try:
                unmask(total, bucket, adverts, survivors, revealed)
            except ValueError:  # a key of low order, which the bucket's members let pass
                continue
            totals[row], members[row] = self._code.decode(total), len(survivors)
        return Sums(np.array([bucket[0] for bucket in usable]), members, totals, progress.malformed)

    def _request(self, progress: _Progress, name: str, **arrays: Tensor) -> Request:
        parties = np.array(sorted(progress.present))
        present = torch.zeros(self.buckets.parties, dtype=torch.uint8)
        present[parties] = 1
        return Request(name, progress.round, {**arrays, "present": present}, parties=parties)

    def _ask(self, progress: _Progress, request: Request, payload: Field) -> dict[int, Array]:
        """Make an exchange; returns the payloads from the buckets that can go on."""
        request.extras = {"status": Field((1,), torch.uint8), "payload": payload}
        margins = self._margins(progress, request.name).values()
        request.least = len(progress.present) - spare(margins, self._wanted(progress))
        replies = self._channel.exchange(request)
        self._channel.acknowledge(replies.parties)

        status = replies.extras["status"].numpy(force=True)[:, 0]
        # A status that means nothing proves as much as an accusation does.
        accusers = replies.parties[status >= Status.ACCUSES].tolist()
        progress.spoiled |= {self.buckets.of(party) for party in accusers}
        if request.name != REVEAL:  # by then, their vectors are in the sums
            progress.malformed += replies.faulty
        progress.present = set(replies.parties[status == Status.OK].tolist())
        alive = self._margins(progress, request.name)
        if len(alive) < self._wanted(progress):
            raise TooFewError(self._explain(progress, len(alive)))
        progress.present &= {party for bucket in alive for party in bucket}
        rows = zip(
            replies.parties.tolist(), replies.extras["payload"].numpy(force=True), strict=True
        )
        return {party: row for party, row in rows if party in progress.present}

    def _margins(self, progress: _Progress, stage: str) -> dict[range, int]:
        """The buckets that can pass `stage`, and how many more members each could lose."""
        fewest = threshold if stage == REVEAL else quorum
        margins = {
            bucket: len(progress.present.intersection(bucket)) - fewest(len(bucket))
            for bucket in self.buckets.all()
            if bucket not in progress.spoiled
        }
        return {bucket: margin for bucket, margin in margins.items() if margin >= 0}

    def _wanted(self, progress: _Progress) -> int:
        """How many buckets must go on. Each proven attacker is one of the tolerated.

        One party may both spoil its bucket and be malformed, so the two counts are not added.
        """
        proven = max(len(progress.spoiled), progress.malformed)
        return self._rule.least_inputs(max(self._byzantine - proven, 0))

    def _explain(self, progress: _Progress, alive: int) -> str:
        if len(progress.spoiled) > min(self._byzantine, self.buckets.count - 1):
            members = sorted(party for bucket in progress.spoiled for party in bucket)
            return f"one of the parties {members} sent invalid masking keys or shares"
        return (
            f"too few parties are left to unmask round {progress.round}: {len(progress.present)} "
            f"of {self.buckets.parties} replied, which completes {alive} of the {self._needed} "
            "masked buckets needed; no update was made"
        )


def _scatter(rows: Mapping[int, Array], count: int) -> Tensor:
    """A row for every party, with zeros for the absent."""
    stacked = np.stack(list(rows.values()))
    table = np.zeros((count, *stacked.shape[1:]), stacked.dtype)
    table[list(rows)] = stacked
    return torch.from_numpy(table)


def _by_party(bucket: Sequence[int], rows: Array) -> dict[int, bytes]:
    return {party: rows[place].tobytes() for place, party in enumerate(bucket)}
