"""When the coordinator stops waiting: for parties to join, for replies, and for farewells."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from phalanx.core.errors import BudgetSpent
from phalanx.runners.network import wire
from phalanx.runners.network.lobby import Lobby
from phalanx.runners.network.seats import Question, Seat
from phalanx.runners.network.settings import NetworkSettings
from phalanx.runners.network.switchboard import TICK

Answers = dict[int, tuple[Question, wire.Message]]


class Abandoned(Exception):
    """The round cannot close as it stands. The caller rolls it back, and skips or repeats it."""

    def __init__(self, repeat: bool) -> None:
        self.repeat = repeat


@dataclass(slots=True)
class Poll:
    """A question being put to `seats`, and the answers so far."""

    name: str
    question: Question
    seats: Sequence[Seat]
    frames_for: Callable[[Seat], wire.Frames]
    answers: Answers
    least: int
    """It cannot close with fewer answers, unless parties have proved themselves faulty."""
    excusable: int = 0
    """How many such parties count toward `least`."""
    quorum: int | None = None
    """It closes as soon as it has this many."""
    cohort: bool = False
    """Whether the seats were drawn, so that the next round may fare better."""
    patience: float = 0.0
    """Seconds, if more than the deadline."""


class Deadlines:
    """`least` parties must be connected for a run to go on."""

    def __init__(self, settings: NetworkSettings, lobby: Lobby, least: int) -> None:
        self.settings, self.lobby, self.least = settings, lobby, max(least, settings.least or 0)
        self.seats, self.audit = lobby.seats, lobby.audit
        self.interrupted = threading.Event()
        self.on_waiting: Callable[[], None] = lambda: None
        """Called when too few parties remain, before the wait for more begins."""
        self.on_reply: Callable[[wire.Layout, wire.Message], None] = lambda layout, message: None
        """Called with each well-formed reply in a round, even a late one."""
        self.early: Answers = {}
        """Asynchronous replies that no exchange has returned yet, in order of arrival."""

    def present(self) -> int:
        return sum(seat.ready for seat in self.seats)

    def assemble(self) -> None:
        """Wait for every party, or for `network.wait` after the latest, once there are enough."""
        most, since = -1, 0.0
        while True:
            present, certified = self.present(), self.lobby.board.identity.roster.parties
            absent = [s.name for s in self.seats if not s.ready and s.name in certified]
            if present > most and absent:
                most, since = present, time.monotonic()
                self.audit.note("waiting", reason=f"for {', '.join(absent)}")
            overdue = time.monotonic() - since >= self.settings.wait
            if present >= self.least and (overdue or not absent):
                break
            if self.interrupted.is_set():
                raise KeyboardInterrupt
            self._listen(TICK, None)
        for name in absent:
            self.audit.note("absent", name, "the run starts without it")

    def collect(self, poll: Poll) -> None:
        """Ask each seat as soon as it is free, and fill `poll.answers` until the poll closes."""
        end, waiting = self._end_of(poll), False
        self._listen(0, poll)
        while True:
            awaited, enough = self._ask(poll, waiting), self._enough(poll)
            if enough and poll.quorum is not None and len(poll.answers) >= poll.quorum:
                return
            if enough and waiting:
                # Or else, when every step outlasts the deadline, the fastest would train alone.
                end, waiting = self._end_of(poll), False
            left = end - time.monotonic()
            if not awaited or left <= 0:
                if enough:
                    break
                self._give_up_if_hopeless(poll, overdue=left <= 0)
                if not waiting and (left <= 0 or not any(seat.question for seat in poll.seats)):
                    waiting = True
                    self.audit.note("waiting", None, self._shortfall(poll), poll.question.round)
                    self.on_waiting()
                if waiting and self.interrupted.is_set():
                    raise KeyboardInterrupt
            self._listen(left if left > 0 else TICK, poll)
        if len(poll.answers) < len(poll.seats) and (left <= 0 or poll.quorum is None):
            self._name_absent(poll, poll.seats, overdue=left <= 0)

    def dismiss(self, frames: wire.Frames) -> None:
        """Send everyone the last message, and wait up to the deadline until they have heard."""
        question, end = Question(0, wire.Allowance()), time.monotonic() + self.settings.deadline
        while time.monotonic() < end and not self.interrupted.is_set():
            remaining = [s for s in self.seats if not s.done and (s.link or self._is_due_back(s))]
            if not remaining:
                break
            for seat in remaining:
                if seat.ready and seat.question is None:
                    self.lobby.ask(seat, question, frames)
            for seat, answered, _ in self.lobby.answers(TICK):
                seat.done = answered is question
        for seat in self.seats:
            if not seat.done:
                self.audit.note("absent", seat.name, "it has not heard how the run ended")
                if seat.question is not question:
                    self.lobby.send(seat, frames)  # A slow party finds this when it looks up.

    def _end_of(self, poll: Poll) -> float:
        return time.monotonic() + max(self.settings.deadline, poll.patience)

    def _ask(self, poll: Poll, waiting: bool) -> bool:
        """Ask those who can be asked now; says whether any answer is worth waiting for."""
        question, awaited = poll.question, False
        for seat in poll.seats:
            party = seat.index
            if party in poll.answers or (question.layout and (seat.lost or seat.spent)):
                continue
            if not seat.ready:
                awaited |= seat.prompt and self._is_due_back(seat)
                continue
            fresh = seat.question is None and question.asked.get(party) is not seat.link
            # A run that is stuck gives a faulty party another chance on a new connection.
            if fresh and (waiting or party not in question.faulty):
                question.faulty.discard(party)
                self.lobby.ask(seat, question, poll.frames_for(seat))
            awaited |= seat.question is not None and seat.prompt
        return awaited

    def _is_due_back(self, seat: Seat) -> bool:
        """Rounds can be so short that a run would end in the time that it takes to dial again."""
        return seat.broke_at is not None and time.monotonic() < seat.broke_at + self.settings.grace

    def _enough(self, poll: Poll) -> bool:
        replies = len(poll.answers)
        excused = min(len(poll.question.faulty), poll.excusable) if replies else 0
        if replies + excused < poll.least:
            return False
        # A round may need no reply, but with nobody there it would only use up the run.
        least = self.settings.least or (0 if replies else 1)
        return not least or poll.question.layout is None or self.present() >= least

    def _shortfall(self, poll: Poll) -> str:
        if len(poll.answers) < poll.least:
            return f"{len(poll.answers)} replied, and {poll.least} are needed"
        return f"{self.present()} are connected, and {self.settings.least or 1} are needed"

    def _give_up_if_hopeless(self, poll: Poll, overdue: bool) -> None:
        """Too few have replied. Raise if waiting is not the way on."""
        round = poll.question.round
        if poll.question.layout is None:
            return
        for seat in poll.seats:
            if seat.lost and seat.repeated != round:
                seat.repeated = round
                raise Abandoned(repeat=True)
        if sum(not seat.spent for seat in self.seats) < poll.least:
            raise BudgetSpent("too few parties have any privacy budget left")
        if not poll.cohort:
            return
        # If nobody has ever met the deadline, then it is too short, and skipping would not help.
        if overdue and any(seat.timely for seat in self.seats):
            self._name_absent(poll, [s for s in poll.seats if s.question and s.prompt], overdue)
        hopeful = sum(s.prompt and bool(s.question or self._is_due_back(s)) for s in poll.seats)
        able = sum(seat.ready and seat.prompt for seat in self.seats)
        if len(poll.answers) + hopeful < poll.least and able >= max(poll.least, self.least):
            self.audit.note("skipped", None, "too few of the cohort replied", round)
            raise Abandoned(repeat=False)

    def _name_absent(self, poll: Poll, seats: Sequence[Seat], overdue: bool) -> None:
        for seat in seats:
            if seat.index not in poll.answers and seat.index not in poll.question.faulty:
                late = seat.question is not None
                seat.prompt &= not (late and overdue)
                event = "late" if late else "missing"
                self.audit.note(event, seat.name, poll.name, poll.question.round)

    def _listen(self, timeout: float, poll: Poll | None) -> None:
        for seat, question, message in self.lobby.answers(timeout):
            if question.layout is not None and not self._is_usable(seat, question, message):
                continue
            if question.asynchronous:
                self.early[seat.index] = question, message
            elif poll is not None and question is poll.question:
                poll.answers[seat.index] = question, message

    def _is_usable(self, seat: Seat, question: Question, message: wire.Message) -> bool:
        """Take note of an answer in a round."""
        assert question.layout is not None
        if message.kind == "lost":
            seat.lost, seat.held = True, {}
            self.audit.note("lost its state", seat.name, "it starts afresh", question.round)
        elif message.kind == "spent":
            seat.spent = True
            self.audit.note("spent its budget", seat.name, round=question.round)
        elif not question.layout.fits(message.arrays):
            question.faulty.add(seat.index)
            self.audit.note("malformed", seat.name, "not the arrays asked for", question.round)
        else:
            seconds = time.monotonic() - seat.asked_at
            seat.timely = seconds <= self.settings.deadline
            seat.prompt |= seat.timely or question.asynchronous
            seat.replies, seat.seconds = seat.replies + 1, seat.seconds + seconds
            self.on_reply(question.layout, message)
            return True
        return False
