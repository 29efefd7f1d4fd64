"""A party on a network: one `Site`, driven by its coordinator's messages."""

import time
from collections.abc import Callable
from typing import Any, Protocol

from phalanx.core.errors import BudgetSpent, PhalanxError, RunError
from phalanx.core.messages import Arrays, Request, Statement
from phalanx.core.messages import Field as ArrayField
from phalanx.protocols.site import Site
from phalanx.runners.network import vetting, wire
from phalanx.runners.network.audit import LOGGER, printable
from phalanx.runners.network.guard import Guard
from phalanx.runners.network.line import Line
from phalanx.runners.network.neighbours import Neighbours
from phalanx.runners.network.offer import Welcome

_PROGRESS_SECONDS = 10.0


class Home(Protocol):
    """A party's own data and disk."""

    def open_site(self, welcome: Welcome) -> Site:
        """A site for the plan on offer. Raises `InputError` if the party will not follow it."""

    def begin(self, welcome: Welcome, site: Site) -> None:
        """Set-up is over."""

    def save(self, states: dict[int, Arrays], agreed: bool) -> None:
        """Keep snapshots under their tags. An agreed one goes with a coordinator's checkpoint."""

    def load(self, tag: int) -> Arrays | None: ...


class Party:
    """Answers until the run ends, across any number of connections."""

    def __init__(self, line: Line, home: Home) -> None:
        self.line, self.home = line, home
        self.site: Site
        self._welcome: Welcome | None = None
        self._guard = Guard()
        self._set_up: list[tuple[Request, list[Statement]]] = []
        self._position = 0
        self._model: wire.Layout | None = None
        self._neighbours: Neighbours | None = None
        self._held: Arrays = {}
        self._tag = 0
        """Names the committed state."""
        self._draft: int | None = None
        """Names the state behind the last reply, until that is acknowledged or passed over."""
        self._shown_at = time.monotonic()

    def run(self) -> wire.Message:
        """Returns the coordinator's last message. However it ends, the state is saved."""
        handlers: dict[str, Callable[[wire.Message], None]] = {
            "ask": self._answer,
            "survey": self._survey,
            "save": self._save,
            "welcome": self._greet,
            "set-up": self._prepare,
            "roll-call": lambda message: self.line.send({"kind": "ready"}),
        }
        finished = False
        try:
            while (message := self.line.receive()).kind != "finish":
                if message.kind not in handlers or not (self._welcome or message.kind == "welcome"):
                    raise wire.WireError(f"it sent {message.kind!r} out of turn")
                handlers[message.kind](message)
            if message.arrays:
                Guard.check_arrays(message, self._started())
            finished = True
            return message
        except wire.WireError as error:
            self.line.send({"kind": "leave", "reason": "the coordinator broke the protocol"})
            raise RunError(f"the coordinator broke the protocol: {printable(str(error))}") from None
        except PhalanxError:
            # The cause may quote this party's rows or paths, so it stays here.
            self.line.send({"kind": "leave", "reason": "it cannot follow the plan; ask it why"})
            raise
        except KeyboardInterrupt:
            self.line.send({"kind": "leave", "reason": "it was stopped"})
            raise
        finally:
            # The coordinator's last checkpoint has already had a finished run's state saved.
            if not finished:
                self._save_on_leaving()

    def _greet(self, message: wire.Message) -> None:
        welcome = Welcome.read(message, self.line.board.identity.member.name)
        known = self._welcome is not None and (
            self._welcome.replace(deadline=welcome.deadline) == welcome
        )
        if not known:
            self._open(welcome)
        self._welcome, self._guard, self._position, self._held = welcome, Guard(), 0, {}
        self.line.audit.note("joined", reason=f"{self.line.address}, as party {welcome.party}")

    def _open(self, welcome: Welcome) -> None:
        self._save_on_leaving()
        site = self.site = self.home.open_site(welcome)
        self._set_up, self._model, self._tag, self._draft = [], None, 0, None
        if site.plan.topology is not None:
            line, union = self.line, site.plan.topology.graph(len(welcome.names)).union
            line.board.drop_all(but=line.link)
            place = welcome.run, welcome.names, welcome.party, union
            site.peers = self._neighbours = neighbours = Neighbours(
                line.board, line.audit, *place, welcome.deadline, line.attend
            )
            line.others, line.notices = neighbours.hear, neighbours.learn

    def _prepare(self, message: wire.Message) -> None:
        """A survey of set-up. One that an earlier connection brought is not worked out again."""
        assert self._welcome is not None
        request, position = _request(message, {}), self._position
        self._guard.check_set_up(request, self.site)
        if position == len(self._set_up):
            statements = self._carry_out(self.site.survey, request)
            self._set_up.append((request, statements))
        elif self._set_up[position][0] != request:
            raise wire.WireError(f"it changed {request.name!r} after it was agreed")
        self._position += 1
        if self._guard.started:
            self._start(self._welcome)
        if message.get("reply", bool):
            vetting.check_size(self._set_up[position][1])
            self._state(self._set_up[position][1])

    def _start(self, welcome: Welcome) -> None:
        site = self.site
        if self._model is None:
            point = site.plan.objective.space(site.model, site.schema).start
            arrays = {"point": point, "buffers": site.model.start_buffers}
            self._model = wire.Layout(
                {k: ArrayField(v.shape, v.dtype) for k, v in arrays.items() if v is not None}
            )
            self.home.begin(welcome, site)
            plan = f"{site.plan.rounds:,} rounds of {site.plan.method.label}"
            self.line.audit.note("agreed a plan", reason=plan)
            if site.schema.notes:
                self.line.audit.note("agreed an encoding", reason=" ".join(site.schema.notes))
        self.line.allow(Guard.allowance(self._model, len(welcome.names)))
        if self._neighbours is not None:
            self._neighbours.allowance = self._model.allowance

    def _answer(self, message: wire.Message) -> None:
        request = self._checked(message)
        try:
            request.arrays |= {k: self._held[v] for k, v in message.get("reuse", dict).items()}
        except (KeyError, TypeError):
            raise wire.WireError("it referred to an array that it never sent") from None
        self._held = dict(request.arrays)
        if not self._align(message.get("tag", int)):
            self.line.audit.note("lost its state", reason="it starts afresh", round=request.round)
            self.line.send({"kind": "lost"})
            return
        header: dict[str, Any] = {"kind": "reply"}
        tag, self._draft = message.get("next", int), None
        if (neighbours := self._neighbours) is not None:
            neighbours.tag, neighbours.sent = tag, 0
        try:
            stacked = self._carry_out(self.site.answer, request)
        except BudgetSpent as spent:
            self.line.audit.note("spent its budget", reason=str(spent), round=request.round)
            self.line.send({"kind": "spent"})
            return
        self._draft = tag
        if neighbours is not None:
            header["between"] = neighbours.sent
        self.line.send(header, {k: v[0, ...] for k, v in wire.plain(stacked).items()})

    def _survey(self, message: wire.Message) -> None:
        request = self._checked(message)
        self._align(message.get("tag", int))
        self._state(self._carry_out(self.site.survey, request))
        if time.monotonic() - self._shown_at > _PROGRESS_SECONDS:
            self._shown_at = time.monotonic()
            LOGGER.info("round %s of %s", request.round, self.site.plan.rounds)

    def _state(self, statements: list[Statement]) -> None:
        statement = statements[0] if statements else Statement(self.site.hosted)
        header = {"kind": "reply", "settings": statement.settings}
        self.line.send(header, wire.plain(statement.arrays))

    def _checked(self, message: wire.Message) -> Request:
        Guard.check_arrays(message, self._started())
        request = _request(message, message.tensors(self.site.plan.device))
        self._guard.check(request, self.site)
        return request

    def _started(self) -> wire.Layout:
        if self._model is None:
            raise wire.WireError("it skipped set-up")
        return self._model

    def _carry_out(self, half: Callable[[Request, Any], Any], request: Request) -> Any:
        try:
            return half(request, self.site.hosted)
        except (KeyError, TypeError, ValueError, IndexError, AssertionError) as error:
            if isinstance(error, PhalanxError):
                raise
            problem = printable(f"{request.name!r} ({type(error).__name__}: {error})")
            raise RunError(f"cannot answer the coordinator's {problem}") from error

    def _align(self, tag: int) -> bool:
        """Take on the state that `tag` names; says whether this party still has it."""
        if tag == self._tag:
            return True
        if tag == self._draft:
            self.site.memory.commit(self.site.hosted)
        elif tag == 0:
            self.site.memory.restore({})
        elif (saved := self.home.load(tag)) is not None:
            self.site.restore(saved)
            self.line.audit.note("went back to its checkpoint")
        else:
            return False
        self._tag, self._draft = tag, None
        return True

    def _save(self, message: wire.Message) -> None:
        self._started()
        if self._align(message.get("tag", int)):
            self.home.save({self._tag: self.site.snapshot()}, agreed=True)

    def _save_on_leaving(self) -> None:
        """The last reply may or may not be acknowledged, so both states are kept."""
        if self._model is None or not (self._tag or self._draft):
            return
        states = {self._tag: {name: v.clone() for name, v in self.site.snapshot().items()}}
        if self._draft is not None:
            self._align(self._draft)
            states[self._tag] = self.site.snapshot()
        self.home.save(states, agreed=False)


def _request(message: wire.Message, arrays: Arrays) -> Request:
    name, round = message.get("name", str), message.get("round", int)
    return Request(name, round, arrays, message.get("settings", dict))
