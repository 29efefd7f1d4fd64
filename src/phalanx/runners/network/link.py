"""One TLS connection that carries messages and never blocks."""

import socket
import ssl
from collections import deque
from collections.abc import Callable

from cryptography import x509

from phalanx.runners.network import wire
from phalanx.runners.network.identity import Member

_AGAIN = (ssl.SSLWantReadError, ssl.SSLWantWriteError)
# The kernel sends and answers these probes, so a long local step cannot trip them. A dead path
# is noticed within half a minute.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}
_MOST_UNSENT = 10_000
_ALERTS = {
    "TLSV1_ALERT_UNKNOWN_CA": "its certificate and ours are from different authorities",
    "PEER_DID_NOT_RETURN_A_CERTIFICATE": "no certificate",
    "WRONG_VERSION_NUMBER": "it does not speak TLS",
    "HTTP_REQUEST": "it does not speak TLS",
}


class Link:
    """`peer` is set once the handshake is done. Until then nothing is sent or read.

    Methods raise `OSError` or `WireError`, after which the link is of no more use.
    """

    _room: memoryview
    """Where the next bytes go."""

    def __init__(
        self, sock: ssl.SSLSocket, address: str, vet: Callable[[Member], None] | None = None
    ) -> None:
        self.sock, self.address = sock, address
        self.peer: Member | None = None
        self.allowance = wire.Allowance()
        self.closed = False
        self.failure: Exception | None = None
        self.queued = self.sent = self.received = 0
        self.wants_write = False
        self._vet = vet
        self._outbox: deque[memoryview] = deque()
        self._begin_message()
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEP_ALIVE.items():
            if hasattr(socket, option):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    @property
    def backlog(self) -> int:
        """The bytes that are still to be sent."""
        return self.queued - self.sent

    def send(self, frames: wire.Frames) -> None:
        if len(self._outbox) > _MOST_UNSENT:
            raise ConnectionAbortedError("it does not read what it is sent")
        self._outbox.extend(map(memoryview, frames))
        self.queued += sum(map(len, frames))
        if self.peer is not None:
            self._flush()

    def advance(self) -> wire.Message | None:
        """Do what can be done without waiting. Reads no further than the end of one message."""
        if self.peer is None and not self._shake_hands():
            return None
        if self._outbox:
            self._flush()
        try:
            while count := self.sock.read(len(self._room), self._room):
                assert isinstance(count, int)
                self.received += count
                self._room = self._room[count:] or next(self._decoder)
        except _AGAIN:
            return None
        except StopIteration as end:
            self._begin_message()
            message: wire.Message = end.value
            return message
        raise ConnectionResetError("the connection was closed")

    def _begin_message(self) -> None:
        self._decoder = wire.decoder(lambda: self.allowance)
        self._room = next(self._decoder)

    def _flush(self) -> None:
        outbox = self._outbox
        try:
            while outbox:
                count = self.sock.send(outbox[0])
                self.sent += count
                if count == len(outbox[0]):
                    outbox.popleft()
                else:
                    outbox[0] = outbox[0][count:]
        except _AGAIN:
            pass
        self.wants_write = bool(outbox)

    def _shake_hands(self) -> bool:
        try:
            self.sock.do_handshake()
        except _AGAIN as blocked:
            self.wants_write = isinstance(blocked, ssl.SSLWantWriteError)
            return False
        self.wants_write = False
        certificate = self.sock.getpeercert(binary_form=True)
        assert certificate is not None
        peer = Member.of(x509.load_der_x509_certificate(certificate))
        if self._vet is not None:
            self._vet(peer)
        self.peer = peer
        return True

    def close(self) -> None:
        self.closed = True
        self._outbox.clear()
        self._decoder.close()
        self._room = memoryview(b"")
        self.sock.close()


def explain(failure: Exception | None) -> str:
    """Why a link closed, in words for a log."""
    if isinstance(failure, ssl.SSLCertVerificationError):
        foreign = failure.verify_code in (7, 18, 19, 20, 21)  # OpenSSL's X509_V_ERR_ numbers
        return "a certificate from another authority" if foreign else failure.verify_message
    if isinstance(failure, ssl.SSLError):
        reason: str = getattr(failure, "reason", None) or "TLS_FAILED"
        return _ALERTS.get(reason) or reason.lower().replace("_", " ")
    return str(getattr(failure, "strerror", None) or failure)
