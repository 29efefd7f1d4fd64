"""The coordinator's connections: who is admitted, and who is cut off."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from phalanx.core.errors import InputError
from phalanx.runners.network import wire
from phalanx.runners.network.audit import Audit
from phalanx.runners.network.identity import PARTY
from phalanx.runners.network.link import Link, explain
from phalanx.runners.network.seats import Question, Seat
from phalanx.runners.network.switchboard import TICK, Switchboard, format_address, parse_address

_REVOKED = "its certificate has been revoked"


class Lobby:
    """A party has at most one open question, so anything else that it sends is a flood."""

    def __init__(
        self, board: Switchboard, audit: Audit, names: Sequence[str], welcome: dict[str, Any]
    ) -> None:
        self.board, self.audit = board, audit
        self.seats = [Seat(index, name) for index, name in enumerate(names)]
        self.briefing: list[wire.Frames] = []
        """The requests of set-up so far, which are replayed to whoever missed them."""
        self.serverless = "topology" in welcome["plan"]
        self._welcome = {**welcome, "kind": "welcome", "names": list(names)}
        self._by_name = {seat.name: seat for seat in self.seats}
        self._by_link: dict[Link, Seat] = {}
        self._closed_bytes = [0, 0]
        self._roster_due = 0.0

    def send(self, seat: Seat, frames: wire.Frames) -> None:
        if seat.link is not None:
            self.board.send(seat.link, frames)

    def ask(self, seat: Seat, question: Question, frames: wire.Frames) -> None:
        assert seat.link is not None
        seat.question, seat.asked_at = question, time.monotonic()
        seat.link.allowance = question.allowance
        question.asked[seat.index] = seat.link
        self.board.send(seat.link, frames)
        seat.asked_by = seat.link.queued

    def brief(self, seat: Seat) -> None:
        for frames in self.briefing[seat.briefed :]:
            self.send(seat, frames)
        seat.briefed = len(self.briefing)

    def answers(self, timeout: float) -> Iterator[tuple[Seat, Question, wire.Message]]:
        """Attend to the connections for up to `timeout`, and yield the answers that arrive."""
        self._check_roster()
        for link, message in self.board.events(timeout):
            seat = self._by_link.get(link)
            try:
                if message is None:
                    self._closed(link)
                elif seat is None:
                    self._greet(link, message)
                elif (question := self._hear(seat, link, message)) is not None:
                    yield seat, question, message
            except wire.WireError as error:
                self.board.drop(link, error)

    def socket_bytes(self) -> list[int]:
        """All that was received and sent, headers and surveys included, before encryption."""
        received, sent = self._closed_bytes
        links = self._by_link
        return [received + sum(k.received for k in links), sent + sum(k.sent for k in links)]

    def _hear(self, seat: Seat, link: Link, message: wire.Message) -> Question | None:
        kind, question = message.kind, seat.question
        if kind == "leave":
            self.board.drop(link, _Left(message.get("reason", str)))
        elif kind == "ready" and not seat.ready:
            seat.ready, seat.broke_at = True, None
            self.audit.note("joined", seat.name, link.address)
            self._introduce()
        elif kind in ("reply", "lost", "spent") and question is not None:
            # A party that answered without reading would make its requests pile up here.
            if link.sent < seat.asked_by:
                raise wire.WireError("an answer before the question had reached it")
            seat.question, link.allowance = None, wire.Allowance()
            return question
        else:
            raise wire.WireError("a message that was not asked for")
        return None

    def _greet(self, link: Link, hello: wire.Message) -> None:
        assert link.peer is not None
        if hello.kind != "hello":
            raise wire.WireError("a message before its greeting")
        self._check_roster(now=True)
        seat = self._by_name.get(link.peer.name) if link.peer.role == PARTY else None
        if refusal := self._refusal(link, seat, hello):
            self.audit.note("refused", link.peer.name, f"{refusal} ({link.address})")
            self._dismiss(link, {"kind": "refusal", "reason": refusal})
            return
        assert seat is not None
        welcome = {**self._welcome, "party": seat.index}
        if _is_dry_run(hello):
            self._dismiss(link, welcome)
            return
        token, address = hello.get("token", str), self._reachable(link, hello.header.get("listen"))
        if (old := seat.link) is not None:
            # Only a process that has been resumed a second time is still there to hear this.
            self._dismiss(old, {"kind": "refusal", "reason": "it has been resumed elsewhere"})
            old.failure = ConnectionAbortedError("it dialled again")
            self._closed(old)
        seat.link, seat.token, seat.address = link, token, address
        seat.briefed, seat.saved, seat.spent = 0, None, False
        self._by_link[link] = seat
        self.send(seat, wire.encode(welcome))
        self.brief(seat)
        self.send(seat, wire.encode({"kind": "roll-call"}))

    def _refusal(self, link: Link, seat: Seat | None, hello: wire.Message) -> str | None:
        assert link.peer is not None
        if self.board.identity.is_revoked(link.peer):
            return _REVOKED
        if seat is None:
            return "it is not one of this run's parties"
        if hello.get("version", int) != wire.VERSION:
            return "it speaks another version of the protocol; install the same Phalanx"
        taken = seat.link is not None and not seat.link.closed
        if taken and seat.token != hello.get("token", str) and not _is_dry_run(hello):
            return "a second connection under one name"
        return None

    def _reachable(self, link: Link, listen: Any) -> str | None:
        """Where neighbours are sent. A party on every interface is found where it came from."""
        if listen is None:
            return None
        try:
            host, port = parse_address(str(listen)[:300])
        except InputError:
            raise wire.WireError("an unreadable address") from None
        anywhere = host in ("0.0.0.0", "::")
        return format_address(parse_address(link.address)[0] if anywhere else host, port)

    def _introduce(self) -> None:
        """In a serverless run, tell the parties which of them are here, and where."""
        if self.serverless:
            addresses = [seat.address if seat.ready else None for seat in self.seats]
            frames = wire.encode({"kind": "neighbours", "addresses": addresses})
            for seat in self.seats:
                if seat.ready:
                    self.send(seat, frames)

    def _dismiss(self, link: Link, last_words: dict[str, Any]) -> None:
        self.board.send(link, wire.encode(last_words))
        self.board.drop(link, _Dismissed())

    def _closed(self, link: Link) -> None:
        seat, reason = self._by_link.pop(link, None), explain(link.failure)
        if seat is None:
            if not isinstance(link.failure, _Dismissed):
                name = link.peer.name if link.peer else None
                self.audit.note("refused", name, f"{reason} ({link.address})")
            return
        question = seat.question
        round = None if question is None else question.round
        if isinstance(link.failure, wire.WireError):
            self.audit.note("cut off", seat.name, reason, round)
            if question is not None:
                question.faulty.add(seat.index)
        elif not (seat.done or isinstance(link.failure, _Dismissed)):
            self.audit.note("left", seat.name, reason, round)
            if seat.ready and not isinstance(link.failure, _Left):
                seat.broke_at = time.monotonic()
        link.failure = _Dismissed()  # It has been accounted for.
        seat.link, seat.ready, seat.question, seat.held = None, False, None, {}
        self._closed_bytes[0] += link.received
        self._closed_bytes[1] += link.sent
        if not seat.done:
            self._introduce()

    def _check_roster(self, now: bool = False) -> None:
        """Revocation takes effect while the run goes on."""
        if not now and time.monotonic() < self._roster_due:
            return
        self._roster_due = time.monotonic() + TICK
        try:
            changed = self.board.identity.refresh()
        except InputError as error:
            self.audit.note("kept the old roster", reason=str(error))
            return
        for link, seat in list(self._by_link.items()) if changed else ():
            if link.peer is not None and self.board.identity.is_revoked(link.peer):
                self.audit.note("cut off", seat.name, _REVOKED)
                self._dismiss(link, {"kind": "refusal", "reason": _REVOKED})


def _is_dry_run(hello: wire.Message) -> bool:
    return hello.header.get("dry_run") is True


class _Left(Exception):
    """Closes the link of a party that said why it was going."""


class _Dismissed(Exception):
    """Closes a link whose end needs no further entry in the audit log."""
