"""All of one member's connections, served by the thread that waits on them."""

import selectors
import socket
import time
from collections import deque
from collections.abc import Iterator

from phalanx.core.errors import InputError
from phalanx.runners.network import wire
from phalanx.runners.network.identity import COORDINATOR, PARTY, Identity, Member
from phalanx.runners.network.link import Link

Event = tuple[Link, wire.Message | None]
"""A message, or `None` if the link has closed."""

TICK = 0.2
"""The longest that a member waits on its sockets before it looks up."""

_CONNECT_SECONDS = 10.0
_GREETING_SECONDS = 120.0
_MOST_STRANGERS = 256
_READ, _BOTH = selectors.EVENT_READ, selectors.EVENT_READ | selectors.EVENT_WRITE


def parse_address(address: str) -> tuple[str, int]:
    """The host and port of `HOST:PORT`.

    >>> parse_address("[::1]:7443")
    ('::1', 7443)
    """
    host, _, port = address.rpartition(":")
    valid = host and "/" not in host and port.isascii() and port.isdigit() and len(port) < 6
    if not valid or int(port) > 65535:
        raise InputError(f"{address!r} should have the form HOST:PORT")
    return host.strip("[]"), int(port)


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class Switchboard:
    """Sockets are used directly: no proxy is consulted, and a port is never shared."""

    def __init__(self, identity: Identity) -> None:
        self.identity = identity
        self._selector = selectors.DefaultSelector()
        self._listener: socket.socket | None = None
        self._links: dict[Link, bool] = {}
        """Whether each open link is watched for writing."""
        self._strangers: dict[Link, float] = {}
        """When each link that has yet to send a message began, oldest first."""
        self._due: deque[Link] = deque()
        self._closed: deque[Link] = deque()

    def listen(self, address: str) -> str:
        """Start accepting connections; returns the address, with the real port in place of 0."""
        host, port = parse_address(address)
        self._context = self.identity.context(listening=True)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._listener = socket.create_server((host, port), family=family, backlog=1024)
        except (OSError, TypeError) as error:
            reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
            raise InputError(f"cannot listen on {address}: {reason}") from None
        self._listener.setblocking(False)
        self._selector.register(self._listener, _READ)
        return format_address(host, self._listener.getsockname()[1])

    def dial(self, address: str, name: str, patience: float = _CONNECT_SECONDS) -> Link:
        """Connect to the member `name`. Raises `OSError` if nobody is there."""
        host, port = parse_address(address)
        role = COORDINATOR if name == COORDINATOR else PARTY

        def vet(peer: Member) -> None:
            if (peer.role, peer.name) != (role, name):
                raise wire.WireError(f"the member there is {peer.name}, not {name}")
            if self.identity.is_revoked(peer):
                raise wire.WireError(f"the certificate of {name} has been revoked")

        context = self.identity.context(listening=False)
        context.check_hostname = role == COORDINATOR  # Parties' certificates name no host.
        try:
            raw = socket.create_connection((host, port), patience)
        except UnicodeError:
            raise OSError("not a host name") from None
        with raw:
            # With nobody listening on this machine, TCP can connect a socket to itself.
            if raw.getsockname() == raw.getpeername():
                raise ConnectionRefusedError("Connection refused")
            raw.setblocking(False)
            sock = context.wrap_socket(raw, server_hostname=host, do_handshake_on_connect=False)
        return self._add(Link(sock, address, vet))

    def send(self, link: Link, frames: wire.Frames) -> None:
        """Queue a message. A failure shows up later, as the link's closing."""
        if link.closed:
            return
        try:
            link.send(frames)
        except OSError as error:
            self.drop(link, error)
        else:
            self._watch(link)

    def trust(self, link: Link) -> None:
        """Let a link stay although it has sent nothing."""
        self._strangers.pop(link, None)

    def drop(self, link: Link, failure: Exception) -> None:
        if not link.closed:
            self._selector.unregister(link.sock)
            del self._links[link]
            self._strangers.pop(link, None)
            link.close()
            # Its traceback would keep a half-read message alive.
            link.failure = failure.with_traceback(None)
            self._closed.append(link)

    def events(self, timeout: float) -> Iterator[Event]:
        """What has happened, waiting up to `timeout` for something. One may stop at any event."""
        if not (self._due or self._closed):
            for key, _ in self._selector.select(min(max(timeout, 0), TICK)):
                if key.data is None:
                    self._accept()
                else:
                    self._due.append(key.data)
        for _ in range(len(self._due)):
            link = self._due.popleft()
            if not link.closed and (message := self._advance(link)) is not None:
                yield link, message
        if self._strangers:
            oldest, since = next(iter(self._strangers.items()))
            if time.monotonic() - since > _GREETING_SECONDS:
                self.drop(oldest, TimeoutError("it connected and said nothing"))
        while self._closed:
            yield self._closed.popleft(), None

    def drop_all(self, but: Link | None = None) -> None:
        for link in self._links.keys() - {but}:
            self.drop(link, ConnectionAbortedError("the run is over"))

    def close(self) -> None:
        self.drop_all()
        if self._listener is not None:
            self._listener.close()
        self._selector.close()

    def _advance(self, link: Link) -> wire.Message | None:
        try:
            message = link.advance()
        except (OSError, wire.WireError) as error:
            self.drop(link, error)
            return None
        self._watch(link)
        if message is not None:
            self._strangers.pop(link, None)
            if link.sock.pending():  # Bytes that TLS has already taken wake no selector.
                self._due.append(link)
        return message

    def _accept(self) -> None:
        assert self._listener is not None
        try:
            raw, address = self._listener.accept()
            with raw:
                raw.setblocking(False)
                sock = self._context.wrap_socket(raw, True, do_handshake_on_connect=False)
            self._add(Link(sock, format_address(*address[:2])))
        except OSError:
            return  # The caller has already gone.
        if len(self._strangers) > _MOST_STRANGERS:
            self.drop(next(iter(self._strangers)), TimeoutError("too many silent connections"))

    def _add(self, link: Link) -> Link:
        self._selector.register(link.sock, _READ, link)
        self._links[link] = False
        self._strangers[link] = time.monotonic()
        self._due.append(link)
        return link

    def _watch(self, link: Link) -> None:
        if self._links[link] != link.wants_write:
            self._links[link] = link.wants_write
            self._selector.modify(link.sock, _BOTH if link.wants_write else _READ, link)
