import pytest

from phalanx.runners.network.line import Line
from tests.consortium import Consortium, Relay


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
