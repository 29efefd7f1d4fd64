"""The coordinator's runner on a network. It owns the deadlines."""

import secrets
import threading
import time
from collections.abc import Callable, Sequence
from itertools import count, islice
from typing import Any

import numpy as np
import torch

from phalanx.core.errors import BudgetSpent
from phalanx.core.messages import Arrays, Replies, Request, Statement
from phalanx.kernels.bridge import to_tensor
from phalanx.kernels.jit import Indices
from phalanx.protocols.plan import Plan
from phalanx.runners.base import Runner
from phalanx.runners.network import vetting, wire
from phalanx.runners.network.lobby import Lobby, Question, Seat
from phalanx.runners.network.settings import NetworkSettings
from phalanx.runners.network.switchboard import TICK

Answers = dict[int, tuple[Question, wire.Message]]


class Abandoned(Exception):
    """The round cannot close as it stands. The caller rolls it back, and skips or repeats it."""

    def __init__(self, repeat: bool) -> None:
        self.repeat = repeat


class Network(Runner):
    """Carries requests to one party at each site.

    A party's committed state is named by a tag. Every request carries the tag of the party's last
    acknowledged reply, so an acknowledgement needs no message and cannot be lost, and a party
    that does not have that state says so.
    """

    def __init__(self, plan: Plan, settings: NetworkSettings, lobby: Lobby, least: int) -> None:
        super().__init__()
        self.plan, self.settings, self.lobby, self.least = plan, settings, lobby, least
        self.seats, self.audit = lobby.seats, lobby.audit
        self.interrupted = threading.Event()
        self.on_waiting: Callable[[], None] = lambda: None
        """Called when too few parties remain, before the wait for more begins."""
        self.set_up: list[list[Statement]] = []
        """The statements of each survey of set-up. A resumed run is given its old ones."""
        self.setting_up = True
        self.bytes_between = 0
        """What the parties of a serverless run say that they sent to each other."""
        # Tags of one process cannot be mistaken for those of the process that it resumes.
        self._tags = count(secrets.randbits(48) + 1)
        self._asynchronous = False
        self._early: Answers = {}
        """Asynchronous replies that no exchange has returned yet, in order of arrival."""
        self._returned: Answers = {}

    def assemble(self) -> None:
        """Wait for every party, or for `network.wait` after the latest, once there are enough."""
        present, since = -1, 0.0
        while absent := [seat.name for seat in self.seats if not seat.ready]:
            if len(self.seats) - len(absent) > present:
                present, since = len(self.seats) - len(absent), time.monotonic()
                self.audit.note("waiting", reason=f"for {', '.join(absent)}")
            enough = len(self.seats) - len(absent) >= self.least
            if enough and time.monotonic() - since >= self.settings.wait:
                for name in absent:
                    self.audit.note("missing", name, "the run starts without it")
                return
            if self.interrupted.is_set():
                raise KeyboardInterrupt
            self._listen(TICK, None, {})

    def exchange(self, request: Request) -> Replies:
        codec = request.codec
        fields = {} if codec is None else codec.layout(request.size, self.plan.torch_dtype)
        layout = wire.Layout({**fields, **request.extras})
        asynchronous = self._asynchronous = request.quorum is not None
        question = Question(request.round, layout.allowance, next(self._tags), layout, asynchronous)
        seats = self.seats if request.parties is None else [self.seats[i] for i in request.parties]
        answers = self._early if asynchronous else {}
        self._collect(request, question, seats, answers, self._sender(request, question))
        if request.quorum is not None:
            first = list(islice(answers, max(request.quorum, request.least)))
            answers = {party: self._early.pop(party) for party in first}
        self._returned = answers = dict(sorted(answers.items()))

        parties = np.fromiter(answers, np.int64, len(answers))
        stacked = {}
        for name in layout.fields:
            # Popping frees each reply as soon as it has been copied.
            stacked[name] = to_tensor(np.array([m.arrays.pop(name) for _, m in answers.values()]))
        if self.plan.device != "cpu":
            stacked = {name: array.to(self.plan.device) for name, array in stacked.items()}
        vectors = request.decode(stacked, parties)
        versions = np.array([q.round for q, _ in answers.values()]) if asynchronous else None
        extras = {name: stacked[name] for name in request.extras}
        return Replies(parties, vectors, extras, len(question.faulty), versions)

    def acknowledge(self, parties: Indices) -> None:
        for party in parties.tolist():
            self.seats[party].tag = self._returned[party][0].tag

    def survey(self, request: Request) -> list[Statement]:
        header = {"name": request.name, "round": request.round, "settings": request.settings}
        arrays, lobby = wire.plain(request.arrays), self.lobby
        if not self.setting_up:

            def evaluation(seat: Seat) -> wire.Frames:
                return wire.encode({"kind": "survey", "tag": seat.tag, **header}, arrays)

            return self._survey(request, evaluation, least=0)

        def live(seat: Seat) -> wire.Frames:
            seat.briefed += 1
            return wire.encode({"kind": "set-up", "reply": True, **header}, arrays)

        position = len(lobby.briefing)
        if position == len(self.set_up):
            self.set_up.append(self._survey(request, live, self.least))
        lobby.briefing.append(wire.encode({"kind": "set-up", "reply": False, **header}, arrays))
        for seat in self.seats:
            lobby.brief(seat)
        return self.set_up[position]

    def finish(self, outcome: dict[str, Any], model: Arrays) -> None:
        """Tell everyone how the run ended, and wait up to the deadline until they have heard."""
        frames = wire.encode({"kind": "finish", **outcome}, wire.plain(model))
        question, end = Question(0, wire.Allowance()), time.monotonic() + self.settings.deadline
        while time.monotonic() < end and not self.interrupted.is_set():
            remaining = [seat for seat in self.seats if seat.link is not None and not seat.done]
            if not remaining:
                break
            for seat in remaining:
                if seat.ready and seat.question is None:
                    self.lobby.ask(seat, question, frames)
            for seat, answered, _ in self.lobby.answers(TICK):
                seat.done = answered is question
        for seat in self.seats:
            if not seat.done:
                self.audit.note("missing", seat.name, "it was not told how the run ended")
                if seat.index not in question.asked:
                    self.lobby.send(seat, frames)  # A slow party finds this when it looks up.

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
        return super().metrics() | between

    def details(self) -> dict[str, Any]:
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
        self, request: Request, frames_for: Callable[[Seat], wire.Frames], least: int
    ) -> list[Statement]:
        question = Question(request.round, vetting.allowance(request))
        answers: Answers = {}
        seats = self.seats
        if self._asynchronous and request.round < self.plan.rounds:
            seats = [seat for seat in seats if seat.question is None]
        asking = Request(request.name, request.round, least=least)
        self._collect(asking, question, seats, answers, frames_for)
        messages = {party: message for party, (_, message) in sorted(answers.items())}
        statements, rejected = vetting.vet(request, messages, self.plan)
        for party, reason in rejected.items():
            self.audit.note("malformed", self.seats[party].name, reason, request.round)
        return statements

    def _collect(
        self,
        request: Request,
        question: Question,
        seats: Sequence[Seat],
        answers: Answers,
        frames_for: Callable[[Seat], wire.Frames],
    ) -> None:
        """Ask each of `seats` as soon as it is free, and fill `answers` until the round closes."""
        deadline = self.settings.deadline
        end = time.monotonic() + (
            max(deadline, self.settings.wait) if self.setting_up else deadline
        )
        in_round, waiting = question.layout is not None, False
        # The last evaluation is worth waiting for everyone, and no asynchronous reply is late.
        everyone = self._asynchronous or (not in_round and request.round >= self.plan.rounds)
        self._listen(0, question, answers)
        while True:
            awaited = False
            for seat in seats:
                party = seat.index
                if not seat.ready or party in answers or party in question.faulty:
                    continue
                if in_round and (seat.lost or seat.spent):
                    continue
                if seat.question is None and party not in question.asked:
                    self.lobby.ask(seat, question, frames_for(seat))
                awaited |= seat.question is not None and (seat.prompt or everyone)
            enough = self._enough(request, question, len(answers))
            if enough and request.quorum is not None and len(answers) >= request.quorum:
                return
            left = end - time.monotonic()
            if not awaited or left <= 0:
                if enough:
                    break
                self._give_up_if_hopeless(request, question, seats, len(answers))
                if not waiting and (left <= 0 or not any(seat.question for seat in seats)):
                    waiting = True
                    reason = f"{len(answers)} replied, and {request.least} are needed"
                    self.audit.note("waiting", None, reason, request.round)
                    self.on_waiting()
                if waiting and self.interrupted.is_set():
                    raise KeyboardInterrupt
            self._listen(left if left > 0 else TICK, question, answers)
        if len(answers) < len(seats) and not question.asynchronous:
            self._name_absent(request, question, seats, answers, overdue=left <= 0)

    def _enough(self, request: Request, question: Question, replies: int) -> bool:
        if replies >= request.least:
            return True
        # A party that proved itself faulty is one of the tolerated, so the rule needs fewer.
        credit = min(len(question.faulty), self.plan.parties.byzantine)
        return request.codec is not None and replies > 0 and replies + credit >= request.least

    def _give_up_if_hopeless(
        self, request: Request, question: Question, seats: Sequence[Seat], replies: int
    ) -> None:
        """Too few have replied. Raise `Abandoned` if waiting is not the way on."""
        if question.layout is None:
            return
        for seat in seats:
            if seat.lost and seat.repeated != request.round:
                seat.repeated = request.round
                raise Abandoned(repeat=True)
        if sum(not seat.spent for seat in self.seats) < request.least:
            raise BudgetSpent("too few parties have any privacy budget left")
        working = sum(seat.question is not None for seat in seats)
        others = sum(seat.ready for seat in self.seats) >= max(request.least, self.least)
        if request.parties is not None and replies + working < request.least and others:
            self.audit.note("skipped", None, "too few of those asked replied", request.round)
            raise Abandoned(repeat=False)

    def _name_absent(
        self,
        request: Request,
        question: Question,
        seats: Sequence[Seat],
        answers: Answers,
        overdue: bool,
    ) -> None:
        for seat in seats:
            if seat.index not in answers and seat.index not in question.faulty:
                late = seat.question is not None
                seat.prompt &= not (late and overdue)
                self.audit.note(
                    "late" if late else "missing", seat.name, request.name, request.round
                )

    def _listen(self, timeout: float, current: Question | None, answers: Answers) -> None:
        for seat, question, message in self.lobby.answers(timeout):
            layout, party = question.layout, seat.index
            if layout is None:
                if question is current:
                    answers[party] = question, message
            elif message.kind == "lost":
                seat.lost, seat.held = True, {}
                self.audit.note("lost its state", seat.name, "it starts afresh", question.round)
            elif message.kind == "spent":
                seat.spent = True
                self.audit.note("spent its budget", seat.name, round=question.round)
            elif not layout.fits(message.arrays):
                question.faulty.add(party)
                self.audit.note("malformed", seat.name, "not the arrays asked for", question.round)
            else:
                seconds = time.monotonic() - seat.asked_at
                seat.prompt |= seconds <= self.settings.deadline
                seat.replies, seat.seconds = seat.replies + 1, seat.seconds + seconds
                self.bytes_up += layout.bytes
                if type(between := message.header.get("between")) is int and 0 < between < 2**40:
                    self.bytes_between += between
                if question.asynchronous:
                    self._early[party] = question, message
                elif question is current:
                    answers[party] = question, message
