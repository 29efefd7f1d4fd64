"""A party follows the plan that it was offered, and nothing that a coordinator says adds to it."""

import ssl
from contextlib import suppress

import numpy as np
import pytest

import phalanx
from phalanx.data.schema import Schema
from phalanx.protocols.plan import Plan
from phalanx.runners.network.offer import offer_of
from tests.consortium import PATIENCE
from tests.problems import classification
from tests.runners.network.callers import Host, frame

SHARE = classification()[0]
PLAN = offer_of(
    Plan.make({"rounds": 5, "parties": {"count": 1}, "method": {"name": "sgd", "lr": 0.1}})
)
WELCOME = {"kind": "welcome", "run": "0" * 32, "party": 0, "names": ["ann"], "deadline": 9}
ASK = {
    "kind": "ask",
    "name": "estimate",
    "round": 0,
    "settings": {},
    "tag": 0,
    "next": 1,
    "reuse": {},
}
POINT = {"point": np.zeros(7)}


@pytest.fixture
def call(consortium):
    """Has Ann dial a host that shows the certificate of `name`."""

    def start(name="coordinator", **options):
        host = Host(consortium.identities / name)
        return consortium.join("ann", SHARE, host.address, **options), host

    return start


def set_up(line, method=None):
    schema = phalanx.train("logistic", [SHARE], rounds=0).predictor.schema
    line.send(WELCOME | {"plan": PLAN})
    for name, settings in [
        ("summarise", {}),
        ("measure", {"schema": Schema.table(schema), "seed": 0}),
        ("start", {"method": method or {}, "objective": {}}),
    ]:
        line.send(
            {"kind": "set-up", "name": name, "round": 0, "settings": settings, "reply": False}
        )


def test_a_party_cannot_pose_as_the_coordinator(call):
    party, host = call("bob")
    with suppress(ssl.SSLError), host.accept():
        pass
    with pytest.raises(phalanx.InputError, match="not this consortium's coordinator"):
        party.result(PATIENCE)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: {"model": {"name": f"{path}:build"}}, "names code"),
        (lambda path: {"objective": {"name": f"{path}:build"}}, "names code"),
        (lambda path: {"aggregator": {"name": "mean", "pre": [f"{path}:build"]}}, "names code"),
        (lambda path: {"model": {"name": "custom"}}, "name your own copy with --model"),
        (lambda path: {"model": {"name": "custom", "weights": path}}, "takes only numbers"),
        (lambda path: {"data": {"train": path}}, "may not name a party's files"),
        (lambda path: {"data": {"test": path}}, "may not name a party's files"),
        (lambda path: {"out": path}, "unknown key out"),
    ],
)
def test_a_plan_cannot_name_code_or_paths(call, tmp_path, change, message):
    code = tmp_path / "code.py"
    code.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\ndef build(): pass\n")
    party, host = call()
    with host.accept() as line:
        line.send(WELCOME | {"plan": PLAN | change(str(code))})
        with pytest.raises(phalanx.InputError, match=message):
            party.result(PATIENCE)
        assert [line.receive().kind, line.receive().kind] == ["hello", "leave"]
    assert not (tmp_path / "ran").exists()


def test_the_plan_cannot_be_changed_once_agreed(call):
    party, host = call()
    with host.accept() as line:
        set_up(line, method={"batch_size": 1})
        with pytest.raises(phalanx.RunError, match=r"changed method\.batch_size"):
            party.result(PATIENCE)


def often(line):
    for _ in range(10):
        line.send(ASK, POINT)
        line.receive()


@pytest.mark.parametrize(
    ("misstep", "message"),
    [
        (lambda line: line.send(ASK, {"point": np.zeros(8)}), r"shape \(8,\)"),
        (lambda line: line.send(ASK, {"point": np.zeros(7, np.int64)}), "int64"),
        (lambda line: line.sock.sendall(frame(ASK, [["point", "float64", [2**37]]])), "allowed"),
        (lambda line: line.send(ASK | {"round": 6}, POINT), "in a plan of 5"),
        (lambda line: line.send(ASK | {"reuse": {"point": "rows"}}), "never sent"),
        (lambda line: line.send(ASK | {"kind": "survey", "name": "summarise"}), "out of turn"),
        (lambda line: line.send(ASK | {"kind": "survey", "name": "rows"}), "cannot answer"),
        (lambda line: line.send({"kind": "save", "tag": "../up"}), "valid 'tag'"),
        (lambda line: line.send({"kind": "finish"}, {"point": np.zeros(8)}), r"shape \(8,\)"),
        (often, "asked too often"),
    ],
)
def test_requests_outside_the_plan_end_the_partys_run(call, misstep, message):
    party, host = call()
    with host.accept() as line:
        set_up(line)
        line.send({"kind": "roll-call"})
        line.receive("ready")
        line.send(ASK, POINT)
        assert line.receive().arrays["values"].shape == (7,)
        with suppress(OSError):
            misstep(line)
        with pytest.raises(phalanx.RunError, match=message):
            party.result(PATIENCE)
