"""The coordinator half of BTARD.

The coordinator stands in for the broadcast channel and carries parts between peers. It computes
no gradient and no aggregate, and bans by rules that any peer could apply to what was published.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from phalanx.aggregators.defence import screen
from phalanx.core.errors import DivergenceError
from phalanx.core.memory import nest, unnest
from phalanx.core.messages import Arrays, Field, Request
from phalanx.estimators.base import Step
from phalanx.kernels.jit import Array, Indices
from phalanx.protocols.base import Protocol
from phalanx.protocols.butterfly import evidence
from phalanx.protocols.butterfly.evidence import DIGEST, Transcript
from phalanx.protocols.butterfly.peer import Peer
from phalanx.protocols.butterfly.roll import Reason, Roll
from phalanx.protocols.coordinator import Coordinator

_HASH = Field((DIGEST,), torch.uint8)

Charges = list[tuple[int, int]]
"""Accuser and accused, in the public order in which they are heard."""


@dataclass(frozen=True)
class Butterfly(Protocol):
    """Peer `j` aggregates part `j` of every gradient, and peers check each other's work.

    A round in which a check fails takes no step. Each such round removes a peer.
    """

    peer: Peer
    validators: int
    lr: float

    def round(self, coordinator: Coordinator) -> None:
        _Round(self, coordinator).play()

    def answer(self, step: Step, request: Request) -> Arrays:
        return self.peer.answer(step, request)

    def metrics(self, coordinator: Coordinator) -> dict[str, float]:
        return {"banned": len(Roll(coordinator)), "trials": int(coordinator.state.get("trials", 0))}

    def details(self, coordinator: Coordinator) -> dict[str, Any]:
        return {"bans": Roll(coordinator).table()}


class _Spoiled(Exception):
    """The round cannot give a step that all can trust."""


class _Round:
    def __init__(self, protocol: Butterfly, coordinator: Coordinator) -> None:
        self.protocol, self.coordinator = protocol, coordinator
        self.state, self.roll = coordinator.state, Roll(coordinator)

    def play(self) -> None:
        try:
            transcript, pledges = self._commit(self._validate())
            transcript = self._publish(transcript, self._aggregate(transcript), pledges)
            transcript = self._verify(transcript)
        except _Spoiled:
            return
        step = torch.from_numpy(transcript.aggregate).to(self.state["point"])
        self.coordinator.descend(step, self.protocol.lr)
        contributors = transcript.contributors
        count = min(self.protocol.validators, len(contributors) // 2)
        chosen = np.random.default_rng([transcript.draw[0], 1]).permutation(contributors)
        pairs = torch.from_numpy(chosen[: 2 * count].reshape(count, 2))
        self.state |= nest(last=transcript.arrays()) | {"pairs": pairs}

    def _ask(
        self, name: str, parties: Indices, arrays: Arrays, least: int = 0, **fields: Field
    ) -> tuple[Indices, dict[str, Array]]:
        """Who answered, and their stacked answers."""
        channel, round = self.coordinator.channel, self.coordinator.round
        replies = channel.exchange(
            Request(name, round, arrays, parties=parties, extras=fields, least=least)
        )
        channel.acknowledge(replies.parties)
        return replies.parties, {k: v.numpy(force=True) for k, v in replies.extras.items()}

    def _demand(
        self, name: str, parties: Indices, arrays: Arrays, **fields: Field
    ) -> dict[str, Array]:
        """`_ask` peers who have committed, and so must answer."""
        answered, answers = self._ask(name, parties, arrays, 0, **fields)
        if len(answered) < len(parties):
            self._expel(np.setdiff1d(parties, answered), Reason.WITHHELD_MESSAGE)
        return answers

    def _expel(self, parties: Indices, reason: Reason) -> None:
        for party in parties.tolist():
            self.roll.ban(party, reason)
        if len(parties):
            raise _Spoiled

    def _validate(self) -> Indices:
        """The validators check the last round. Returns who is left to contribute to this one."""
        pairs = self.state.pop("pairs", None)
        if pairs is None or not len(pairs):
            return self.roll.active()
        last = Transcript.of(unnest(self.state, "last"))
        validators = np.sort(pairs[:, 0].numpy(force=True))
        mask = Field((len(last.contributors),), torch.bool)
        arrays = last.arrays() | {"pairs": pairs}
        answered, answers = self._ask("validate", validators, arrays, accusations=mask)
        if len(answered) and answers["accusations"].any():
            self._try(last, _charges(answered, answers["accusations"], last.contributors))
        active = self.roll.active()
        rest = np.setdiff1d(active, validators, assume_unique=True)
        return rest if len(rest) > 2 * self.roll.tolerated() else active

    def _commit(self, contributors: Indices) -> tuple[Transcript, Array]:
        """Peers commit to their gradients' parts, and to their shares of the draw.

        A peer may miss this exchange unharmed. The others then cut their gradients again.
        """
        coordinator, tolerated = self.coordinator, self.roll.tolerated()
        seed = int(self.state.get("last/draw", coordinator.key.seed("first draw")))
        terms, overflowing = np.array([coordinator.round, seed, tolerated]), 0
        while True:
            public = _tensors(terms=terms, contributors=contributors)
            answered, answers = self._ask(
                "commit",
                contributors,
                {"point": self.state["point"], **public},
                2 * tolerated + 1,
                hashes=Field((len(contributors), DIGEST), torch.uint8),
                pledge=_HASH,
                overflow=Field((), torch.bool),
            )
            overflowing += int(answers["overflow"].sum())
            ready = answered[~answers["overflow"]]
            if overflowing > tolerated:
                raise DivergenceError(f"the gradients of {overflowing} peers are not finite")
            if len(ready) <= 2 * tolerated:
                raise _Spoiled
            if len(ready) == len(contributors):
                point = self.state["point"].numpy(force=True)
                return Transcript(point, ready, terms, answers["hashes"]), answers["pledge"]
            contributors = ready

    def _aggregate(self, transcript: Transcript) -> Array:
        """Part `j` of each gradient goes to peer `j`. Returns `[c, 32]` hashes of their results."""
        peers, point = transcript.contributors, self.state["point"]
        gradient = Field(tuple(point.shape), point.dtype)
        gradients = self._demand("reveal", peers, {}, gradient=gradient)["gradient"]
        mask, answers = Field((len(peers),), torch.bool), []
        for j, part in enumerate(evidence.parts_of(len(point), len(peers))):
            arrays = _tensors(
                parts=gradients[:, part], hashes=transcript.hashes[:, j], terms=transcript.terms
            )
            answers.append(
                self._demand("aggregate", peers[j : j + 1], arrays, hash=_HASH, complaints=mask)
            )
        complaints = np.concatenate([answer["complaints"] for answer in answers])
        if complaints.any():
            self._try(transcript, _charges(peers, complaints, peers), private=True)
            raise _Spoiled
        return np.concatenate([answer["hash"] for answer in answers])

    def _publish(self, transcript: Transcript, hashes: Array, pledges: Array) -> Transcript:
        """Aggregators open their results, and everyone opens its share of the draw."""
        peers, size = transcript.contributors, self.coordinator.size
        centre = Field((-(-size // len(peers)),), torch.float64)
        answers = self._demand(
            "publish", peers, _tensors(contributors=peers), centre=centre, nonce=_HASH
        )
        parts = evidence.parts_of(size, len(peers))
        centres = [row[: p.stop - p.start] for row, p in zip(answers["centre"], parts, strict=True)]
        broken = _differ(centres, hashes) | _differ(answers["nonce"], pledges)
        self._expel(peers[broken], Reason.BROKEN_COMMITMENT)
        self._expel(peers[screen(torch.tensor(answers["centre"]))], Reason.SHIFTED_AGGREGATE)
        draw = evidence.digest(answers["nonce"]).view("<i8")[:1] & (2**63 - 1)
        return replace(transcript, aggregate=np.concatenate(centres), draw=draw)

    def _verify(self, transcript: Transcript) -> Transcript:
        """Peers report where they stand from the aggregate, and aggregators check the reports."""
        peers = transcript.contributors
        public = _tensors(contributors=peers, draw=transcript.draw)
        arrays = public | _tensors(aggregate=transcript.aggregate)
        report = Field((len(peers), 2), torch.float64)
        reports = self._demand("report", peers, arrays, report=report)["report"]
        transcript = replace(transcript, reports=reports)
        mask = Field((len(peers),), torch.bool)
        answers = self._demand(
            "review", peers, public | _tensors(reports=reports), accusations=mask
        )
        charges = _charges(peers, answers["accusations"], peers)
        doubted = charges or evidence.looks_wrong(transcript, self.protocol.peer.rule)
        if doubted and not self._try(transcript, charges):
            raise _Spoiled
        return transcript

    def _try(self, transcript: Transcript, charges: Charges, private: bool = False) -> bool:
        """All peers redo a round and vote. Says whether a majority found nothing wrong with it.

        A `private` charge is about a message that only the two parties saw.
        """
        roll, peers, judges = self.roll, transcript.contributors, self.roll.active()
        self.state["trials"] = torch.tensor(int(self.state.get("trials", 0)) + 1)
        verdict, majority = Field((len(peers), 3), torch.bool), len(judges) // 2 + 1
        _, answers = self._ask("judge", judges, transcript.arrays(), majority, verdict=verdict)
        guilty = answers["verdict"].sum(axis=0) >= majority
        cleared = (~answers["verdict"].any(axis=2)).sum(axis=0) >= majority
        innocent = set(peers[cleared].tolist())
        for position, offence in np.argwhere(guilty).tolist():
            roll.ban(int(peers[position]), Reason(offence))
        for accuser, accused in charges:
            if accused in innocent and accuser not in roll and accused not in roll:
                alone = not private or accuser == accused
                roll.ban(accuser, Reason.FALSE_ACCUSATION if alone else Reason.DISPUTED_MESSAGE)
                if not alone:
                    roll.ban(accused, Reason.DISPUTED_MESSAGE)
        return bool(cleared.all())


def _charges(accusers: Indices, accusations: Array, peers: Indices) -> Charges:
    rows, columns = np.nonzero(accusations)
    return list(zip(accusers[rows].tolist(), peers[columns].tolist(), strict=True))


def _differ(values: Iterable[Array], hashes: Array) -> Array:
    return np.asarray(
        (np.stack([evidence.digest(value) for value in values]) != hashes).any(axis=1)
    )


def _tensors(**arrays: Array) -> Arrays:
    return {name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in arrays.items()}
