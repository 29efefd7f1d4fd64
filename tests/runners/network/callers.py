"""Members that do not run Phalanx's own code: blocking TLS sockets that send what they are told."""

import json
import socket
import ssl
from contextlib import suppress

from phalanx.runners.network import wire
from tests.consortium import PATIENCE


def frame(header, arrays=()):
    """A message's beginning, written without the encoder. It lists `arrays` but holds none."""
    text = json.dumps({**header, "arrays": list(arrays)}).encode()
    return len(text).to_bytes(4, "little") + text


class Wire:
    def __init__(self, sock):
        self.sock = sock

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.sock.close()

    def send(self, header, arrays=None):
        self.sock.sendall(b"".join(wire.encode(header, arrays)))

    def receive(self, kind=None):
        """The next message of this kind."""
        decoder = wire.decoder(lambda: wire.Allowance(2**24, 2**30))
        try:
            for_filling = next(decoder)
            while count := self.sock.recv_into(for_filling):
                for_filling = for_filling[count:] or next(decoder)
        except StopIteration as end:
            return end.value if kind in (None, end.value.kind) else self.receive(kind)
        raise ConnectionResetError

    def wait_for_close(self):
        with suppress(ssl.SSLError, ConnectionError):
            while self.sock.recv(2**16):
                pass


class Caller(Wire):
    """Dials `address` with the certificate in the folder `identity`, or with none."""

    def __init__(self, address, identity):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if identity is not None:
            context.load_cert_chain(identity / "certificate.pem", identity / "key.pem")
        host, port = address.split(":")
        super().__init__(context.wrap_socket(socket.create_connection((host, port), PATIENCE)))

    def greet(self, **more):
        self.send({"kind": "hello", "version": wire.VERSION, "token": "caller", **more})
        return self.receive()

    def take_seat(self):
        """Join a run that has begun, and return its next request in a round."""
        self.greet()
        self.receive("roll-call")
        self.send({"kind": "ready"})
        while (message := self.receive()).kind != "ask":
            if message.kind == "survey":
                self.send({"kind": "reply"})
        return message


class Host:
    """Listens on loopback with the certificate in the folder `identity`."""

    def __init__(self, identity):
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.load_cert_chain(identity / "certificate.pem", identity / "key.pem")
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.listener.settimeout(PATIENCE)
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"

    def accept(self):
        with self.listener:
            raw = self.listener.accept()[0]
        raw.settimeout(PATIENCE)
        return Wire(self.context.wrap_socket(raw, server_side=True))
