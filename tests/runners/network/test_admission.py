"""Whoever should not be there is turned away with the reason logged, and the run goes on."""

import shutil
import socket
from contextlib import suppress

import numpy as np
import pytest

import phalanx
from phalanx.runners.network.authority import Authority
from tests.consortium import PATIENCE, events, until
from tests.problems import classification
from tests.runners.network.callers import Caller, frame

SHARES = classification()


@pytest.fixture
def running(consortium):
    """Ann, Bob and Cy train; Dee's seat is empty. Afterwards, none of the three has noticed."""
    consortium.keep_serving({"parties": {"byzantine": 1}}, count=4, wait=0)
    consortium.join_all(SHARES[:3])
    consortium.advance()
    yield consortium
    consortium.advance()
    parties = consortium.finish().summary["network"]["parties"]
    assert [p["missing"] + p["late"] + p["malformed"] for p in parties[:3]] == [0, 0, 0]


def test_bad_certificates(running, tmp_path):
    ids = running.identities
    phalanx.provision(tmp_path / "other", "127.0.0.1", ["dee"])
    Authority(ids, days=-0.5).issue("old")
    for identity, reason in [
        (None, "no certificate"),
        (tmp_path / "other/dee", "another authority"),
        (ids / "old", "expired"),
        (ids / "coordinator", "purpose"),
    ]:
        with Caller(running.address, identity) as caller:
            caller.wait_for_close()
        running.logged("refused", reason=reason)
    with socket.create_connection(running.address.split(":")) as plain:
        plain.sendall(b"GET / HTTP/1.1\r\n\r\n")
        running.logged("refused", reason="does not speak TLS")

    # A party of the other consortium is told too.
    stranger = running.join("dee", SHARES[3], identity=tmp_path / "other/dee")
    with pytest.raises(phalanx.InputError, match="not this consortium's coordinator"):
        stranger.result(PATIENCE)
    running.logged("refused", reason="different authorities")


def test_members_without_a_seat(running, tmp_path):
    def refused(name, reason, **options):
        with pytest.raises(phalanx.InputError, match=reason):
            running.join(name, SHARES[3], **options).result(PATIENCE)
        running.logged("refused", name, reason)

    refused("eve", "not one of this run's parties")
    refused("ann", "a second connection under one name", out="twin")
    with Caller(running.address, running.identities / "dee") as caller:
        assert "another version" in caller.greet(version=0).header["reason"]
    kept = shutil.copytree(running.identities / "dee", tmp_path / "kept")
    phalanx.provision(running.identities, revoke="dee")
    refused("dee", "revoked", identity=kept)


def test_revocation_takes_effect_at_once_and_a_new_certificate_works(running):
    party = running.join("dee", SHARES[3])
    until(lambda: running.server.runner.seats[3].replies)
    phalanx.provision(running.identities, revoke="dee")
    with pytest.raises(phalanx.InputError, match="revoked"):
        party.result(PATIENCE)
    running.logged("cut off", "dee", "revoked")

    phalanx.provision(running.identities, parties="dee")
    replies = running.server.runner.seats[3].replies
    running.join("dee", SHARES[3], resume=True)
    until(lambda: running.server.runner.seats[3].replies > replies)
    assert not running.events("lost its state")


def test_a_name_comes_from_the_certificate_alone(running):
    with Caller(running.address, running.identities / "dee") as caller:
        welcome = caller.greet(name="ann", party=0)
    assert welcome.header["party"] == 3


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (frame({"kind": "reply"}, [["values", "float64", [2**37]]]), "where 56 are allowed"),
        ((2**31).to_bytes(4, "little"), "a header of 2,147,483,648 bytes"),
        (frame({"kind": "ready"}), "not asked for"),
        (frame({"kind": "finish"}), "not asked for"),
        (frame({"kind": "lost"}), "not asked for"),
    ],
    ids=["large body", "large header", "flood", "as the coordinator", "flood of answers"],
)
def test_oversized_and_flooding_senders_are_cut_off(running, content, reason):
    with Caller(running.address, running.identities / "dee") as caller:
        caller.take_seat()
        with pytest.raises(OSError, match=r"reset|pipe|EOF"):  # noqa: PT012
            for _ in range(2**14):
                caller.sock.sendall(content * (2**16 // len(content)))
    running.logged("cut off", "dee", reason)


def test_silent_connections_cannot_crowd_out_a_party(running):
    silent = [socket.create_connection(running.address.split(":")) for _ in range(270)]
    running.logged("refused", reason="too many silent connections")
    running.join("dee", SHARES[3])
    running.logged("joined", "dee")
    for sock in silent:
        sock.close()
    until(lambda: running.server.runner.audit.counts[None, "refused"] == 270)
    assert len(running.events("refused")) == 102  # the first hundred, the 128th and the 256th


def test_answering_without_reading_cannot_fill_the_coordinators_memory(consortium):
    shares = classification(parties=2, rows=4, features=100_000)
    table = {"method": {"name": "sgd", "lr": 0.1}, "eval_every": 10**6}
    consortium.keep_serving(table, count=2, wait=0)
    consortium.join("ann", shares[0])
    seat = consortium.server.runner.seats[1]
    until(lambda: consortium.server.runner.seats[0].replies)
    with Caller(consortium.address, consortium.identities / "bob") as caller, suppress(OSError):
        caller.take_seat()
        for count in range(1, 200):
            caller.send({"kind": "reply"}, {"values": np.zeros(100_001)})
            until(
                lambda count=count: seat.link is None or (seat.replies == count and seat.question)
            )
    consortium.logged("cut off", "bob", "before the question had reached it")


def test_neighbours_admit_only_neighbours(consortium):
    consortium.keep_serving({"method": {"name": "d-psgd", "lr": 0.1}}, count=4)
    consortium.join_all(SHARES[:4], listen="127.0.0.1:0")
    consortium.advance()
    ann, run = consortium.server.runner.seats[0].address, consortium.server._record["run"]
    for name, hello, reason in [
        (None, None, "no certificate"),
        ("cy", {"kind": "hello", "run": run}, "not a neighbour"),
        ("bob", {"kind": "hello", "run": "another"}, "not in this run"),
    ]:
        with Caller(ann, name and consortium.identities / name) as caller:
            if hello:
                caller.send(hello)
            caller.wait_for_close()
        until(lambda r=reason: any(r in e["reason"] for e in events(consortium.folder / "ann")))
    consortium.advance()
    assert not events(consortium.folder / "ann", "missing")
