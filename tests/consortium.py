"""A consortium whose members are threads, talking over real TLS sockets on loopback."""

import json
import select
import socket
import threading
import time
from concurrent.futures import Future
from contextlib import suppress

import phalanx
from phalanx.core.random import Key
from phalanx.experiment.consortium.serve import Server
from phalanx.experiment.folder import RunFolder
from phalanx.experiment.training import Options

NAMES = ["ann", "bob", "cy", "dee", "eve"]
PATIENCE = 240
"""Only a failing test waits this long."""


def until(condition):
    for _ in range(PATIENCE * 100):
        if value := condition():
            return value
        time.sleep(0.01)
    raise AssertionError("the condition never held")


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def in_thread(function):
    future = Future()

    def run():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def events(folder, event=None, member=None):
    """Entries of a member's audit log."""
    path = folder / "audit.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    entries = map(json.loads, lines)
    return [e for e in entries if event in (None, e["event"]) and member in (None, e["member"])]


class Consortium:
    """Every member has the key of a simulation with seed 0."""

    def __init__(self, folder):
        self.folder, self.identities = folder, folder / "identities"
        self.out = folder / "coordinator"
        self.address = "127.0.0.1:0"
        self.parties, self.stops, self._ends = {}, {}, []
        self.round, self._over = 0, False
        phalanx.provision(self.identities, "127.0.0.1", NAMES)

    def serve(self, table, count=5, resume=False, callback=None, **network):
        network = {"parties": NAMES[:count], "deadline": PATIENCE, "grace": 0, **network}
        options = Options(RunFolder(self.out), resume, report=False, callback=callback)
        server = self.server = Server(
            {"eval_every": 1000, **table, "network": network},
            self.identities / "coordinator",
            self.address,
            options,
            Key.from_seed(0),
        )
        self.address = server.address

        def run():
            with server:
                self.training = server.prepare()
                return self.training.run()

        self.coordinator = in_thread(run)
        self._ends.append((server.stop, self.coordinator))
        return self.coordinator

    def keep_serving(self, table=None, **options):
        """A run that goes on, at a gentle pace, until `finish` is called."""
        table = {"rounds": 10**7, "eval_every": 2, "method": {"lr": 0.1}, **(table or {})}
        return self.serve(table, callback=self.pace, **options)

    def pace(self, row):
        self.round = row["round"]
        time.sleep(0.01)
        return self._over

    def advance(self, rounds=4):
        """Wait until `keep_serving` has completed some more rounds."""
        target = self.round + rounds
        until(lambda: self.round >= target or self.coordinator.done())
        assert not self.coordinator.done(), self.coordinator.result()

    def finish(self):
        self._over = True
        return self.result()

    def set_deadline(self, seconds):
        deadlines = self.server.runner.deadlines
        deadlines.settings = deadlines.settings.replace(deadline=seconds)

    def join(self, name, data, address=None, out=None, **options):
        stop = self.stops[name] = threading.Event()
        options = {"identity": self.identities / name, "key": Key.from_seed(0), **options}
        out, address = self.folder / (out or name), address or self.address
        future = in_thread(lambda: phalanx.join(address, data=data, out=out, stop=stop, **options))
        self.parties[name] = future
        self._ends.append((stop.set, future))
        return future

    def join_all(self, shares, **options):
        for name, share in zip(NAMES, shares, strict=False):
            self.join(name, share, **options)

    def leave(self, name):
        self.stops[name].set()
        assert isinstance(self.parties[name].exception(PATIENCE), KeyboardInterrupt)

    def result(self):
        return self.coordinator.result(PATIENCE)

    def events(self, event=None, member=None):
        return events(self.out, event, member)

    def logged(self, event, member=None, reason=""):
        """Wait for an entry of the coordinator's audit log."""
        return until(lambda: [e for e in self.events(event, member) if reason in e["reason"]])[0]

    def close(self):
        for stop, _ in self._ends:
            stop()
        for _, future in self._ends:
            future.exception(PATIENCE)


class Relay:
    """A TCP relay that counts bytes, and can hold them back or break its connections."""

    def __init__(self, address):
        host, port = address.split(":")
        self.target, self.listener = (host, int(port)), socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.open, self.broken, self.closed = threading.Event(), False, False
        self.open.set()
        self.delay = lambda: 0
        """Seconds by which to hold back the party's next bytes."""
        self.up = self.down = 0
        self._thread = in_thread(self._run)

    def _run(self):
        other, inner = {}, set()
        while not self.closed:
            if not self.open.wait(0.05):
                continue
            for sock in select.select([self.listener, *other], [], [], 0.05)[0]:
                with suppress(OSError, KeyError):
                    if sock is self.listener:
                        with sock.accept()[0] as party:
                            if not self.broken:
                                pair = socket.create_connection(self.target), party.dup()
                                other |= dict([pair, pair[::-1]])
                                inner.add(pair[0])
                                for end in pair:
                                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                        continue
                    content = b""
                    with suppress(OSError):
                        content = sock.recv(2**16)
                    if not content or self.broken:
                        other.pop(other[sock]).close()
                        other.pop(sock).close()
                        continue
                    if sock in inner:
                        self.down += len(content)
                    else:
                        self.up += len(content)
                        time.sleep(self.delay())
                    other[sock].sendall(content)
        for sock in (self.listener, *other):
            sock.close()

    def close(self):
        self.closed = True
        self._thread.result(PATIENCE)
