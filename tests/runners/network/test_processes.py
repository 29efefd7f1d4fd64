"""Members as real processes, which can really be killed."""

import os
import signal
from functools import partial

import pytest
import safetensors.torch
import torch

import phalanx
from phalanx.core.random import Key
from phalanx.runners.network.line import Line
from tests.consortium import NAMES, PATIENCE, events, free_address, until
from tests.problems import classification, weights

SHARES = classification(parties=4, shift=0.5)
MIRRORED = {
    "rounds": 30,
    "eval_every": 10,
    "checkpoint_seconds": 0,
    "method": {"name": "byz-ef21", "lr": 0.2},
    "compressor": {"name": "top-k", "fraction": 0.3},
}


def serving(consortium, table, **options):
    consortium.address = free_address()
    table = table | {"network": {"parties": NAMES[:4], "deadline": PATIENCE}}
    where = {"identity": consortium.identities / "coordinator", "listen": consortium.address}
    return partial(_serve, table, out=consortium.out, key=Key.from_seed(0), **where, **options)


def _serve(table, **options):
    import phalanx.report.run

    phalanx.report.run.render_run = lambda folder: ""  # The plots would take longer than the run.
    phalanx.serve(table, **options)


def joining(consortium, name, **options):
    where = {"identity": consortium.identities / name, "out": consortium.folder / name}
    data = SHARES[NAMES.index(name)]
    return partial(
        phalanx.join, consortium.address, data=data, key=Key.from_seed(0), **where, **options
    )


@pytest.mark.parametrize(
    "table",
    [
        {"method": {"name": "byz-vr-marina", "p": 0.2}, "compressor": {"name": "rand-k"}},
        {"method": {"name": "scaffold", "cohort": 3}},
        {"method": {"name": "fedsgda-m"}},
        {"method": {"name": "slate-m"}},
    ],
    ids=["central", "local steps", "saddle", "gossip"],
)
def test_processes_give_the_simulations_model(consortium, spawn, table):
    table = table | {"rounds": 15, "eval_every": 5}
    simulated = phalanx.train("logistic", SHARES, **table)
    coordinator = serving(consortium, table)
    listen = "127.0.0.1:0" if "topology" in simulated.settings else None
    # The parties come first, and wait for their coordinator.
    tasks = [*(joining(consortium, name, listen=listen) for name in NAMES[:4]), coordinator]
    for process in [spawn(task) for task in tasks]:
        process.wait()
    assert weights(simulated).abs().max() > 1e-3
    for name in ("coordinator", *NAMES[:4]):
        saved = safetensors.torch.load_file(consortium.folder / name / "model.safetensors")
        torch.testing.assert_close(saved, dict(simulated.model.state_dict()), rtol=1e-9, atol=1e-12)


def _die_in(round, task):
    """Run a party that is killed once it has worked out its reply in this round."""
    receive, send = Line.receive, Line.send

    def watched(line):
        message = receive(line)
        if (message.kind, message.header.get("round")) == ("ask", round):
            Line.send = lambda *reply: os.kill(os.getpid(), signal.SIGKILL)
        return message

    Line.receive, Line.send = watched, send
    task()


@pytest.mark.parametrize("checkpoint_seconds", [0, 1000], ids=["saved", "unsaved"])
def test_a_party_killed_in_the_middle_of_a_round(consortium, spawn, checkpoint_seconds):
    table = MIRRORED | {"rounds": 10**7, "eval_every": 2, "checkpoint_seconds": checkpoint_seconds}
    consortium.keep_serving(table, count=4)
    consortium.join_all(SHARES[:3])
    spawn(partial(_die_in, 4, joining(consortium, "dee"))).wait(-signal.SIGKILL)
    assert consortium.logged("missing", "dee")["round"] == 4
    consortium.advance()

    party = spawn(joining(consortium, "dee", resume=True))
    seat = consortium.server.runner.seats[3]
    until(lambda: seat.replies > 8)
    result = consortium.finish()
    party.wait()
    assert bool(consortium.events("lost its state")) == bool(checkpoint_seconds)
    assert torch.equal(phalanx.load(consortium.folder / "dee").model.weight, result.model.weight)

    # Both sides hold the same vector again.
    consortium.parties["ann"].result(PATIENCE)
    state = safetensors.torch.load_file(consortium.folder / f"dee/state-{seat.tag}.safetensors")
    mirror = consortium.training.coordinator.state["mirror"]
    torch.testing.assert_close(state["memory/values/shift"][0], mirror[3])


def test_a_resumed_party_takes_over_from_a_connection_that_was_left_open(consortium, spawn):
    consortium.keep_serving(count=4)
    consortium.join_all(SHARES[:3])
    frozen = spawn(joining(consortium, "dee"))
    consortium.advance()
    frozen.kill(signal.SIGSTOP)
    consortium.join("dee", SHARES[3], resume=True)
    consortium.logged("left", "dee", "it dialled again")
    consortium.advance()


def _signal_at(round, number, row):
    if row["round"] == round:
        os.kill(os.getpid(), number)


@pytest.mark.parametrize(
    ("round", "number"), [(0, signal.SIGKILL), (20, signal.SIGKILL), (20, signal.SIGTERM)]
)
def test_a_restarted_coordinator_ends_where_it_would_have(consortium, spawn, round, number):
    first = spawn(serving(consortium, MIRRORED, callback=partial(_signal_at, round, number)))
    consortium.join_all(SHARES)
    first.wait(-number if number == signal.SIGKILL else 1)

    consortium.serve(MIRRORED, count=4, resume=True)
    result, simulated = consortium.result(), phalanx.train("logistic", SHARES, **MIRRORED)
    torch.testing.assert_close(weights(result), weights(simulated), rtol=1e-9, atol=1e-12)
    assert [row["round"] for row in result.history] == [0, 10, 20, 30]
    assert torch.equal(weights(consortium.parties["ann"].result(PATIENCE)), weights(result))
    went_back = events(consortium.folder / "ann", "went back to its checkpoint")
    assert bool(went_back) == ((round, number) == (20, signal.SIGKILL))
    for member in ("coordinator", "ann"):
        for file in (consortium.folder / member).glob("*.safetensors"):
            assert file.stat().st_mode & 0o077 == 0 or file.name == "model.safetensors"
