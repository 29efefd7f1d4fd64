"""Parties that are late, slow or out of reach."""

import threading

import numpy as np
import pytest
import torch

import phalanx
from phalanx.experiment.checkpoint import Checkpoint
from phalanx.experiment.folder import RunFolder
from tests.consortium import NAMES, PATIENCE, events, until
from tests.problems import classification, weights

SHARES = classification(shift=0.5)
ROBUST = {"parties": {"byzantine": 1}, "aggregator": "median"}
MIRRORED = {
    "rounds": 30,
    "eval_every": 10,
    "method": {"name": "byz-ef21", "lr": 0.2},
    "compressor": {"name": "top-k", "fraction": 0.3},
}


def hold(consortium, rounds, when=lambda round: True):
    """Makes a party keep each reply back until the coordinator is `rounds` further on."""

    def slow(line, request, header, arrays):
        if request["kind"] == "ask" and when(request["round"]):
            training = consortium.training
            due = min(request["round"] + rounds, training.experiment.rounds)
            until(lambda: training.coordinator.round >= due or line.stop.is_set())

    return slow


@pytest.mark.parametrize(
    ("method", "compressor"),
    [
        ({"name": "byz-ef21", "lr": 0.2}, {"name": "top-k", "fraction": 0.5}),
        ({"name": "broadcast", "lr": 0.1}, {"name": "rand-k", "fraction": 0.5}),
        ({"name": "scaffold", "lr": 0.1, "local_steps": 3}, "none"),
    ],
    ids=lambda part: part["name"] if isinstance(part, dict) else "dense",
)
def test_mirrored_state_still_converges_when_replies_come_late(
    consortium, tamper, method, compressor
):
    """A single update that only one side kept would leave the model off the minimum for good."""
    rng = np.random.default_rng(0)
    shares = [(rng.normal(size=(1, 4)), rng.normal(size=1)) for _ in range(3)]
    x, y = map(np.concatenate, zip(*shares, strict=True))
    minimum = np.linalg.solve(x.T @ x / 3 + np.eye(4), x.T @ y / 3)
    table = {
        "rounds": 140,
        "eval_every": 1,
        "model": {"bias": False},
        "objective": {"name": "squared-error", "l2": 1.0},
        "method": method,
        "compressor": compressor,
        "aggregator": "mean",
        "parties": {"byzantine": 0},
    }
    late = {2, 5, 9, 14}

    def between_rounds(row):
        # Bob's late reply is in before the next round, which waits for him again.
        consortium.set_deadline(0.05 if row["round"] in late else PATIENCE)
        for seat in consortium.server.runner.seats:
            seat.prompt = True

    tamper("bob", hold(consortium, 1, late.__contains__))
    consortium.serve(table, count=3, callback=between_rounds)
    consortium.join_all(shares)
    np.testing.assert_allclose(weights(consortium.result()), minimum, atol=1e-6)
    assert late <= {e["round"] for e in consortium.events("late", "bob")}


@pytest.mark.parametrize("cohort", [None, 3])
def test_a_hung_party_costs_one_deadline_and_is_taken_back(consortium, tamper, cohort):
    hung, woken = threading.Event(), threading.Event()

    def hang(line, request, header, arrays):
        if request["kind"] == "ask" and request["round"] >= 4 and not woken.is_set():
            hung.set()
            woken.wait(PATIENCE)

    def between_rounds(row):
        consortium.pace(row)
        # Were the hung party waited for again, the run would stand still.
        noticed = hung.is_set() and not consortium.server.runner.seats[4].prompt
        consortium.set_deadline(10 * PATIENCE if noticed or row["round"] < 4 else 0.2)

    tamper("eve", hang)
    method = {"name": "fedavg", "lr": 0.1, "cohort": cohort}
    table = ROBUST | {"rounds": 10**7, "eval_every": 1, "method": method}
    consortium.serve(table, callback=between_rounds)
    consortium.join_all(SHARES)
    consortium.logged("late", "eve")
    assert hung.wait(PATIENCE)
    consortium.advance(20)
    assert bool(consortium.events("skipped")) or cohort is None
    woken.set()
    seat = consortium.server.runner.seats[4]
    until(lambda: seat.prompt and seat.replies > 8)


def test_steps_that_all_outlast_the_deadline_are_not_left_to_the_fastest(consortium, tamper):
    def outlast(line, request, header, arrays):
        if request["kind"] == "ask":
            consortium.logged("waiting", reason="0 replied")
            consortium.set_deadline(PATIENCE)
            if line.board.identity.member.name != "ann":
                until(lambda: consortium.server.runner.seats[0].replies)

    for name in NAMES[:3]:
        tamper(name, outlast)
    table = {"rounds": 1, "method": {"name": "sgd", "lr": 0.1}}
    consortium.serve(table, count=3, callback=lambda row: consortium.set_deadline(0.05))
    consortium.join_all(SHARES[:3])
    assert consortium.result().history[-1]["bytes_up"] == 3 * 7 * 8


def test_a_party_ten_times_slower_does_not_set_an_asynchronous_pace(consortium, tamper):
    slow, released = hold(consortium, 10), []

    def halfway(row):  # so that the run cannot be over before Eve's thread has had a turn
        until(lambda: row["round"] != 50 or "ask" in released)

    tamper("eve", lambda *reply: slow(*reply) or released.append(reply[1]["kind"]))
    table = {"rounds": 100, "eval_every": 50, "method": {"name": "fedbuff", "cohort": 3}}
    consortium.serve(table, callback=halfway)
    consortium.join_all(SHARES)
    result = consortium.result()
    assert 2 <= result.summary["network"]["parties"][4]["replies"] <= 11
    assert sum(result.summary["staleness"]) == 300
    assert sum(result.summary["staleness"][10:]) >= 1
    assert result.history[-1]["loss"] < 0.8 * result.history[0]["loss"]
    assert result.history[-1]["parties_evaluated"] == 5
    assert not consortium.events("late")


def test_a_broken_connection_is_dialled_again_and_nothing_is_missed(consortium, tamper):
    def cut(line, request, header, arrays):
        if request["kind"] == "ask" and request["round"] in cuts:
            cuts.remove(request["round"])
            line.board.drop(line.link, ConnectionResetError())

    cuts = {0, 7, 19}
    tamper("bob", cut)
    consortium.serve(MIRRORED, grace=PATIENCE)
    consortium.join_all(SHARES)
    simulated = phalanx.train("logistic", SHARES, **MIRRORED)
    torch.testing.assert_close(weights(consortium.result()), weights(simulated))
    assert len(consortium.events("joined", "bob")) == 4


def saved_round(consortium):
    return int(Checkpoint.load(RunFolder(consortium.out)).arrays["coordinator/clock/round"])


def test_a_partition_that_heals(consortium, relay):
    consortium.keep_serving(ROBUST | {key: MIRRORED[key] for key in ("method", "compressor")})
    relays = {name: relay() for name in NAMES[2:]}
    for name, share in zip(NAMES, SHARES, strict=True):
        consortium.join(name, share, relays[name].address if name in relays else None)
    consortium.advance()

    relays["eve"].broken = True
    consortium.logged("missing", "eve")
    consortium.advance()
    assert saved_round(consortium) == 0

    relays["cy"].broken = relays["dee"].broken = True
    stalled = consortium.logged("waiting", reason="2 replied, and 3 are needed")["round"]
    until(lambda: saved_round(consortium) == stalled)
    assert consortium.training.coordinator.round == stalled

    for each in relays.values():
        each.broken = False
    until(lambda: len(consortium.events("joined")) == 8)
    consortium.advance()
    result = consortium.finish()
    assert not consortium.events("lost its state")
    for party in consortium.parties.values():
        assert torch.equal(weights(party.result(PATIENCE)), weights(result))


def test_network_least_holds_a_run_that_the_rule_would_let_go_on(consortium):
    consortium.keep_serving({"method": {"name": "sgd", "lr": 0.1}}, count=2, least=2)
    consortium.join_all(SHARES[:2])
    consortium.advance()
    consortium.leave("bob")
    consortium.logged("waiting", reason="1 are connected, and 2 are needed")
    consortium.join("bob", SHARES[1], resume=True)
    consortium.advance()


def test_a_party_that_comes_back_with_nothing_restarts_a_waiting_run(consortium):
    consortium.keep_serving(ROBUST | {"method": {"name": "br-sgdm", "lr": 0.1}}, count=3)
    consortium.join_all(SHARES[:3])
    consortium.advance()
    consortium.leave("cy")
    consortium.logged("waiting", reason="2 replied")
    consortium.join("cy", SHARES[2], out="elsewhere")
    consortium.logged("lost its state", "cy")
    consortium.advance()


def test_an_empty_cohort_is_survived(consortium):
    method = {"name": "byz-vr-marina-pp", "lr": 0.1, "cohort": 1, "p": 0.1}
    consortium.serve({"rounds": 30, "method": method}, least=4, wait=0)
    consortium.join_all(SHARES[:4])
    history = consortium.result().history
    assert history[-1]["loss"] < history[0]["loss"]
    assert [e for e in consortium.events("missing", "eve") if e["reason"] == "estimate"]


def test_gossip_goes_on_without_a_neighbour_and_takes_it_back(consortium):
    consortium.keep_serving({"method": {"name": "d-psgd", "tracking": True, "lr": 0.1}}, count=4)
    consortium.join_all(SHARES[:4], listen="127.0.0.1:0")
    consortium.advance()
    consortium.leave("bob")
    consortium.advance()
    assert events(consortium.folder / "ann", "missing", "bob")
    consortium.join("bob", SHARES[1], listen="127.0.0.1:0", resume=True)
    until(lambda: len(consortium.events("joined", "bob")) == 2)
    consortium.advance()
    missed = len(events(consortium.folder / "ann", "missing"))
    consortium.advance()
    assert len(events(consortium.folder / "ann", "missing")) == missed
    assert not consortium.events("lost its state")
    history = consortium.finish().history
    assert history[-1]["loss"] < history[0]["loss"]
