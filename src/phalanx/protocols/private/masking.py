"""The party half of secure aggregation: four exchanges, for every bucket at once.

| Exchange | Down | Up |
|---|---|---|
| the method's own | its request | public keys; the party computes its vector and holds it |
| `mask-share` | everyone's public keys | a sealed parcel of shares for each peer |
| `mask-send` | the parcels | the masked vector |
| `mask-reveal` | whose vectors arrived | one share for each peer |

Any party may drop out between any two. Each request names who is still `present`.
"""

from collections.abc import Iterable
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from phalanx.core.messages import Arrays, Request
from phalanx.kernels.jit import Array, Indices
from phalanx.privacy.bonawitz import (
    PARCEL_BYTES,
    SHARE_BYTES,
    Accusation,
    Member,
    Refusal,
)
from phalanx.privacy.masks import FixedPoint
from phalanx.privacy.terms import Terms
from phalanx.protocols.plan import Plan
from phalanx.protocols.private import noise
from phalanx.protocols.private.rules import buckets_of

STAGES = SHARE, SEND, REVEAL = "mask-share", "mask-send", "mask-reveal"

_LIMITS = {"float32": 64.0, "float64": 2.0**20}
_LIMIT_DEVIATIONS = 16


class Status(IntEnum):
    """Every reply has one, beside its `payload`."""

    OUT = 0
    """The party is not in this round any more, for instance because it restarted."""
    OK = 1
    ACCUSES = 2
    """A peer's keys or shares are invalid. Either way, the bucket holds a faulty party."""


def fixed_point(plan: Plan) -> FixedPoint:
    privacy = plan.privacy
    assert privacy is not None
    limit = _LIMITS[plan.dtype]
    if privacy.noise_at == "party":
        limit = max(limit, _LIMIT_DEVIATIONS * noise.deviation(plan) / noise.divisor(plan))
    limit = privacy.limit or limit
    if privacy.noise_at == "coordinator":
        # No coordinate is larger, and coarse rounding could lengthen an update past the clip.
        assert privacy.clip is not None
        limit = min(limit, privacy.clip)
    return FixedPoint(plan.torch_dtype.itemsize, limit, buckets_of(plan).largest)


class Masker:
    """The party half. What it holds lasts for one round, and is never saved."""

    def __init__(self, plan: Plan, run: str, terms: Terms) -> None:
        self._buckets, self._code = buckets_of(plan), fixed_point(plan)
        self._run, self._terms = run, terms
        self._members: dict[int, Member] = {}
        self._vectors: dict[int, Array] = {}
        self._round = -1

    def begin(self, request: Request, parties: Indices, vectors: Tensor) -> Arrays:
        """Hold the `[k, d]` vectors, and reply with fresh keys."""
        if self._terms.tamper is not None:
            vectors = self._terms.tamper(request, parties, vectors)
        context = f"run {self._run} round {request.round}".encode()
        self._round = request.round
        self._vectors = dict(zip(parties.tolist(), vectors.numpy(force=True), strict=True))
        self._members = {
            party: Member(party, self._buckets.of(party), context, self._terms.identity)
            for party in self._vectors
        }
        adverts = _stack(member.advertise() for member in self._members.values())
        return _reply(np.full(len(parties), Status.OK), adverts)

    def answer(self, request: Request, parties: Indices) -> Arrays:
        """One of the later stages."""
        if request.name == SEND:
            payload = self._code.blank(len(parties), request.settings["size"])
        else:
            width = PARCEL_BYTES if request.name == SHARE else SHARE_BYTES
            payload = np.zeros((len(parties), self._buckets.largest, width), np.uint8)
        status = np.full(len(parties), Status.OK)
        for i, party in enumerate(parties.tolist()):
            try:
                # A member that refuses or fails is gone, and so cannot be asked again.
                member = self._members.pop(party, None)
                if member is None or request.round != self._round:
                    raise Refusal
                self._stage(member, request, payload[i])
                self._members[party] = member
            except Refusal as refusal:
                status[i] = Status.ACCUSES if isinstance(refusal, Accusation) else Status.OUT
                payload[i] = 0
        return _reply(status, payload)

    def _stage(self, member: Member, request: Request, out: Array) -> None:
        arrays = {name: array.numpy(force=True) for name, array in request.arrays.items()}
        present = [party for party in member.bucket if arrays["present"][party]]
        if request.name == SEND:
            place = member.bucket.index(member.party)
            if member.party not in self._vectors:
                raise Refusal
            self._code.encode(self._vectors.pop(member.party), out)
            member.mask(
                out, {party: arrays["parcels"][party, place].tobytes() for party in present}
            )
            return
        if request.name == SHARE:
            pieces = member.share({party: arrays["adverts"][party].tobytes() for party in present})
        else:
            pieces = member.reveal(present)
        for party, piece in pieces.items():
            out[member.bucket.index(party)] = np.frombuffer(piece, np.uint8)


def _reply(status: Array, payload: Array) -> Arrays:
    column = torch.from_numpy(status.astype(np.uint8))[:, None]
    return {"status": column, "payload": torch.from_numpy(payload)}


def _stack(rows: Iterable[bytes]) -> Array:
    return np.stack([np.frombuffer(row, np.uint8) for row in rows])
