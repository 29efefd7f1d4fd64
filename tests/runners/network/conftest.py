import pytest

from phalanx.runners.network.line import Line
from tests import processes
from tests.consortium import Consortium, Relay, until


@pytest.fixture
def consortium(tmp_path):
    members = Consortium(tmp_path)
    yield members
    members.close()


@pytest.fixture
def relay(consortium):
    """Starts a relay to the consortium's coordinator."""
    started = []

    def start():
        started.append(Relay(consortium.address))
        return started[-1]

    yield start
    for each in started:
        each.close()


@pytest.fixture
def tamper(monkeypatch):
    """Makes a party dishonest: `change(line, request, header, arrays)` gives what it sends."""
    receive, send, liars = Line.receive, Line.send, {}

    def remember(line, *arguments, **options):
        message = receive(line, *arguments, **options)
        line.request = message.header
        return message

    def changed(line, header, arrays=None):
        change = liars.get(line.board.identity.member.name)
        if change is not None and header["kind"] == "reply":
            header, arrays = change(line, line.request, header, arrays) or (header, arrays)
        send(line, header, arrays)

    monkeypatch.setattr(Line, "receive", remember)
    monkeypatch.setattr(Line, "send", changed)
    return liars.__setitem__


@pytest.fixture(scope="session")
def nursery():
    with processes.nursery() as pool:
        yield pool


@pytest.fixture
def spawn(nursery, tmp_path):
    """Starts a real process in the test's folder, and ends it with the test."""
    started = []

    def start(task):
        started.append(processes.Process(nursery, task, tmp_path / f"{len(started)}.log"))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        until(process.ended)
