"""The coordinator's runner on a network: requests become messages, and messages replies."""

import secrets
from collections.abc import Callable
from itertools import count, islice
from typing import Any

import numpy as np
import torch

from phalanx.aggregators.defence import screen
from phalanx.core.messages import Arrays, Replies, Request, Statement
from phalanx.kernels.bridge import to_tensor
from phalanx.kernels.jit import Indices
from phalanx.protocols.plan import Plan
from phalanx.protocols.private.rules import has_secret_cohorts
from phalanx.runners.base import Runner
from phalanx.runners.network import vetting, wire
from phalanx.runners.network.deadlines import Answers, Deadlines, Poll
from phalanx.runners.network.seats import Question, Seat

Survey = tuple[dict[str, Any], list[Statement]]
"""The settings of a request of set-up, and the answers to it."""


class Network(Runner):
    """Carries requests to one party at each site.

    A party's committed state is named by a tag. Every request carries the tag of the party's last
    acknowledged reply, so an acknowledgement needs no message and cannot be lost, and a party
    that does not have that state says so.
    """

    def __init__(self, plan: Plan, deadlines: Deadlines) -> None:
        super().__init__()
        self.plan, self.deadlines, self.lobby = plan, deadlines, deadlines.lobby
        self.seats, self.audit = self.lobby.seats, self.lobby.audit
        self.set_up: list[Survey] = []
        """A resumed run is given its old ones."""
        self.setting_up = True
        self.bytes_between = 0
        """What the parties of a serverless run say that they sent to each other."""
        # Tags of one process cannot be mistaken for those of the process that it resumes.
        self._tags = count(secrets.randbits(48) + 1)
        self._returned: Answers = {}
        self._evaluated = 0
        self._masked = plan.privacy is not None and plan.privacy.secure_aggregation
        deadlines.on_reply = self._count

    def exchange(self, request: Request) -> Replies:
        codec, early = request.codec, self.deadlines.early
        fields = {} if codec is None else codec.layout(request.size, self.plan.torch_dtype)
        layout = wire.Layout({**fields, **request.extras})
        asynchronous = request.quorum is not None
        question = Question(request.round, layout.allowance, next(self._tags), layout, asynchronous)
        poll = Poll(
            request.name,
            question,
            self.seats if request.parties is None else [self.seats[i] for i in request.parties],
            self._sender(request, question),
            early if asynchronous else {},
            request.least,
            # A party that proves itself faulty is one of the tolerated, so the rule needs fewer.
            self.plan.parties.byzantine if codec is not None or self._masked else 0,
            request.quorum,
            cohort=request.parties is not None,
        )
        self.deadlines.collect(poll)
        answers = poll.answers
        if request.quorum is not None:
            first = list(islice(early, max(request.quorum, request.least)))
            answers = {party: early.pop(party) for party in first}
        self._returned = answers = dict(sorted(answers.items()))

        parties = np.fromiter(answers, np.int64, len(answers))
        stacked = _stacked(layout, answers, self.plan.device)
        vectors = request.decode(stacked, parties)
        versions = np.array([q.round for q, _ in answers.values()]) if asynchronous else None
        extras = {name: stacked[name] for name in request.extras}
        replies = Replies(parties, vectors, extras, len(question.faulty), versions)
        self._name_unscreenable(replies, request.round)
        return replies

    def acknowledge(self, parties: Indices) -> None:
        for party in parties.tolist():
            self.seats[party].tag = self._returned[party][0].tag

    def survey(self, request: Request) -> list[Statement]:
        header = {"name": request.name, "round": request.round, "settings": request.settings}
        arrays, lobby = wire.plain(request.arrays), self.lobby
        if not self.setting_up:

            def evaluation(seat: Seat) -> wire.Frames:
                return wire.encode({"kind": "survey", "tag": seat.tag, **header}, arrays)

            statements = self._survey(request, evaluation)
            if request.name == "evaluate":
                self._evaluated = len(statements)
            return statements

        def live(seat: Seat) -> wire.Frames:
            seat.briefed += 1
            return wire.encode({"kind": "set-up", "reply": True, **header}, arrays)

        position = len(lobby.briefing)
        if position == len(self.set_up):
            self.set_up.append((request.settings, self._survey(request, live)))
        header["settings"], statements = self.set_up[position]
        lobby.briefing.append(wire.encode({"kind": "set-up", "reply": False, **header}, arrays))
        for seat in self.seats:
            lobby.brief(seat)
        return statements

    def finish(self, outcome: dict[str, Any], model: Arrays) -> None:
        """Tell everyone how the run ended."""
        self.deadlines.dismiss(wire.encode({"kind": "finish", **outcome}, wire.plain(model)))

    def take_lost(self) -> list[int]:
        """The parties that have lost their state. From now on they count as new."""
        lost = [seat for seat in self.seats if seat.lost]
        for seat in lost:
            seat.tag, seat.lost = 0, False
        return [seat.index for seat in lost]

    @property
    def tags(self) -> list[int]:
        return [seat.tag for seat in self.seats]

    @tags.setter
    def tags(self, tags: list[int]) -> None:
        for seat, tag in zip(self.seats, tags, strict=True):
            seat.tag = tag

    def snapshot(self) -> Arrays:
        """Also has each party save the state that goes with this checkpoint."""
        for seat in self.seats:
            if seat.ready and seat.saved != seat.tag:
                seat.saved = seat.tag
                self.lobby.send(seat, wire.encode({"kind": "save", "tag": seat.tag}))
        return super().snapshot() | {
            "tags": torch.tensor(self.tags),
            "between": torch.tensor(self.bytes_between),
        }

    def restore(self, snapshot: Arrays) -> None:
        super().restore(snapshot)
        self.tags, self.bytes_between = snapshot["tags"].tolist(), int(snapshot["between"])

    def metrics(self) -> dict[str, float]:
        between = {} if self.plan.topology is None else {"bytes_between": self.bytes_between}
        return super().metrics() | between | {"parties_evaluated": self._evaluated}

    def details(self) -> dict[str, Any]:
        if has_secret_cohorts(self.plan):  # These counts would tell who was drawn how often.
            return {"network": {"parties": []}}
        counts = self.audit.counts
        parties = [
            {
                "party": seat.index,
                "name": seat.name,
                "replies": seat.replies,
                "mean_seconds": seat.seconds / seat.replies if seat.replies else None,
                "late": counts[seat.name, "late"],
                "missing": counts[seat.name, "missing"],
                "malformed": counts[seat.name, "malformed"] + counts[seat.name, "cut off"],
            }
            for seat in self.seats
        ]
        received, sent = self.lobby.socket_bytes()
        return {"network": {"parties": parties, "bytes_received": received, "bytes_sent": sent}}

    def _sender(self, request: Request, question: Question) -> Callable[[Seat], wire.Frames]:
        """Gives each party's message. Those in the same position share one encoding."""
        encoded: dict[tuple[object, ...], tuple[wire.Frames, int]] = {}
        held = dict(request.arrays)

        def frames_for(seat: Seat) -> wire.Frames:
            had = seat.held.items()
            reuse = {name: old for name, array in held.items() for old, v in had if v is array}
            position = (seat.tag, *reuse.items())
            if position not in encoded:
                arrays = wire.plain({name: v for name, v in held.items() if name not in reuse})
                header = {
                    "kind": "ask",
                    "name": request.name,
                    "round": request.round,
                    "settings": request.settings,
                    "tag": seat.tag,
                    "next": question.tag,
                    "reuse": reuse,
                }
                size = sum(array.nbytes for array in arrays.values())
                encoded[position] = wire.encode(header, arrays), size
            frames, size = encoded[position]
            self.bytes_down += size
            seat.held = held
            return frames

        return frames_for

    def _survey(
        self, request: Request, frames_for: Callable[[Seat], wire.Frames]
    ) -> list[Statement]:
        question = Question(request.round, vetting.allowance(request))
        poll = Poll(request.name, question, self.seats, frames_for, {}, least=0)
        if self.setting_up:
            poll.least, poll.patience = self.deadlines.least, self.deadlines.settings.wait
        elif request.round < self.plan.rounds:
            if self.plan.method.asynchronous:
                poll.seats = [seat for seat in self.seats if seat.question is None]
        elif request.name == "evaluate":  # The last evaluation is worth waiting for everyone.
            for seat in self.seats:
                seat.prompt = True
        self.deadlines.collect(poll)
        messages = {party: message for party, (_, message) in sorted(poll.answers.items())}
        statements, rejected = vetting.vet(request, messages, self.plan)
        for party, reason in rejected.items():
            self.audit.note("malformed", self.seats[party].name, reason, request.round)
        return statements

    def _count(self, layout: wire.Layout, reply: wire.Message) -> None:
        self.bytes_up += layout.bytes
        if type(between := reply.header.get("between")) is int and 0 < between < 2**40:
            self.bytes_between += between

    def _name_unscreenable(self, replies: Replies, round: int) -> None:
        """The protocol will screen these out, or stop; only here is there an audit log."""
        for array in (replies.vectors, *replies.extras.values()):
            if array.ndim == 2 and array.is_floating_point() and array.numel():
                for row in screen(array):
                    name = self.seats[replies.parties[row]].name
                    self.audit.note("malformed", name, "non-finite or overflowing", round)


def _stacked(layout: wire.Layout, answers: Answers, device: str) -> Arrays:
    """Each reply is freed as soon as it has been copied."""
    stacked = {}
    for name, (shape, dtype) in layout.fields.items():
        rows = np.empty((len(answers), *shape), dtype)
        for row, (_, message) in enumerate(answers.values()):
            rows[row] = message.arrays.pop(name)
        stacked[name] = to_tensor(rows) if device == "cpu" else to_tensor(rows).to(device)
    return stacked
