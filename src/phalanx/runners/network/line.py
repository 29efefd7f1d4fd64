"""A party's line to its coordinator, which it dials again for as long as it takes."""

import ssl
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from phalanx.core.errors import InputError
from phalanx.runners.network import wire
from phalanx.runners.network.audit import Audit, printable
from phalanx.runners.network.guard import WELCOME
from phalanx.runners.network.identity import COORDINATOR
from phalanx.runners.network.link import Link, explain
from phalanx.runners.network.switchboard import TICK, Switchboard, parse_address

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_MOST_QUEUED = 10_000


class Line:
    """Delivers the coordinator's messages in order. Each connection begins with a `welcome`."""

    def __init__(
        self, board: Switchboard, audit: Audit, address: str, hello: dict[str, Any]
    ) -> None:
        parse_address(address)
        self.board, self.audit, self.address = board, audit, address
        self.stop = threading.Event()
        self.others: Callable[[Link, wire.Message | None], None] = self._turn_away
        """Takes the events of all other links."""
        self.notices: Callable[[wire.Message], None] = lambda message: None
        """Takes word of the neighbours at once, even in the middle of a round."""
        self.link: Link | None = None
        self._hello = {"kind": "hello", "version": wire.VERSION, **hello}
        self._queue: deque[wire.Message] = deque()
        self._welcomed = False
        self._pause = 0.0

    def receive(self, redial: bool = True) -> wire.Message:
        """The next message. Raises `KeyboardInterrupt` once `stop` is set."""
        while not self.stop.is_set():
            if self._queue:
                message = self._queue.popleft()
                if message.kind == "refusal":
                    reason = printable(message.get("reason", str))
                    raise InputError(f"the coordinator refused this party: {reason}")
                self._welcomed, self._pause = True, _FIRST_PAUSE
                return message
            if self.link is not None:
                self.attend(TICK)
            elif self._pause and not redial:
                raise ConnectionError
            elif not self.stop.wait(self._pause):
                self._dial()
        raise KeyboardInterrupt

    def send(self, header: dict[str, Any], arrays: dict[str, Any] | None = None) -> None:
        """Send on the current connection. If that is gone, the coordinator will ask again."""
        if self.link is not None:
            self.board.send(self.link, wire.encode(header, arrays))

    def allow(self, allowance: wire.Allowance) -> None:
        if self.link is not None:
            self.link.allowance = allowance

    def attend(self, timeout: float) -> bool:
        """Serve every connection for up to `timeout`; says whether the line is still up."""
        for link, message in self.board.events(timeout):
            if link is not self.link:
                self.others(link, message)
            elif message is None:
                self._lost(link)
            elif message.kind == "neighbours":
                self.notices(message)
            else:
                self._queue.append(message)
                # One request is open at a time, so only small notes can pile up.
                if len(self._queue) > _MOST_QUEUED or sum(bool(m.arrays) for m in self._queue) > 2:
                    raise wire.WireError("it sent requests without waiting for replies")
        return self.link is not None and not self.stop.is_set()

    def _dial(self) -> None:
        first = not self._pause
        self._pause = min(max(2 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE)
        try:
            self.link = self.board.dial(self.address, COORDINATOR)
        except OSError as error:
            if first:
                self.audit.note("waiting", reason=f"for {self.address} ({explain(error)})")
            return
        self.link.allowance = WELCOME
        self.send(self._hello)

    def _lost(self, link: Link) -> None:
        self.link, failure, reason = None, link.failure, explain(link.failure)
        if link.peer is not None and isinstance(failure, wire.WireError):
            raise failure
        if isinstance(failure, ssl.SSLCertVerificationError | wire.WireError):
            # Once the run is known to be real, an impostor must not be able to end it.
            if not self._welcomed:
                raise InputError(f"{self.address} is not this consortium's coordinator: {reason}")
        elif link.peer is not None and "certificate" in reason:  # a TLS alert about ours
            raise InputError(f"the coordinator refused this party: {reason}")
        self._queue = deque(m for m in self._queue if m.kind in ("save", "finish", "refusal"))
        self.audit.note("lost the coordinator", reason=f"{reason}; dialling again")

    def _turn_away(self, link: Link, message: wire.Message | None) -> None:
        self.board.drop(link, ConnectionAbortedError("no run has started"))
