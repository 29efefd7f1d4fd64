"""What crosses the wire, and how much of it."""

import gc
import json
import tracemalloc

import numpy as np
import pytest
import torch

from phalanx.runners.network.link import Link
from tests.consortium import NAMES, PATIENCE, free_address
from tests.problems import classification, weights


@pytest.fixture
def ward(tmp_path):
    """A table with a common diagnosis, a rare one, and a name and a number unique to each row."""
    rng = np.random.default_rng(0)
    diagnoses = ["flu"] * 41 + ["gout"] * 10 + ["kuru"] * 9
    rows = [
        f"patient-{i},{d},{7000.125 + 17 * i},{rng.choice(['home', 'stay'])}"
        for i, d in enumerate(diagnoses)
    ]
    path = tmp_path / "ward.csv"
    path.write_text("\n".join(["name,diagnosis,dose,outcome", *rows]))
    return path


@pytest.fixture
def sent(monkeypatch):
    """All that the parties send, before encryption."""
    send, content = Link.send, bytearray()

    def recorded(link, frames):
        if not link.sock.server_side:
            content.extend(b"".join(frames))
        send(link, frames)

    monkeypatch.setattr(Link, "send", recorded)
    return content


def test_rows_and_rare_names_stay_and_the_dry_run_shows_what_leaves(
    consortium, command, ward, sent
):
    consortium.serve({"rounds": 3}, count=1)
    identity = consortium.identities / "ann"
    shown = command("join", consortium.address, "--identity", identity, "--data", ward, "--dry-run")
    assert "3 rounds" in shown.stdout
    assert "60 training rows" in shown.stdout
    assert b"diagnosis" not in sent
    assert not consortium.events("joined")
    assert not (identity / "ledger.jsonl").exists()

    party = consortium.join("ann", ward, test=ward)
    assert party.result(PATIENCE).predictor.predict(ward).shape == (60,)
    mean = str(7000.125 + 17 * 29.5)
    for text in (shown.stdout, sent.decode("latin-1")):
        assert all(word in text for word in ("flu", "gout", mean))
        assert not any(word in text for word in ("kuru", "patient-", "7017.125"))
    assert np.float64(7017.125).tobytes() not in sent
    assert b'["scores","float64",[1024]]' in sent


def test_a_dry_run_without_a_coordinator_still_checks_the_file(consortium, command, ward):
    arguments = "join", free_address(), "--identity", consortium.identities / "ann", "--dry-run"
    done = command(*arguments, "--data", ward)
    assert "No coordinator answers" in done.stdout
    assert '"gout"' in done.stdout
    ward.write_text(ward.read_text() + "\npatient-60,flu,1,\n")
    done = command(*arguments, "--data", ward)
    assert (done.returncode, "ward.csv" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("compressor", "reply"), [("none", 8 * 2000), ({"name": "rand-k", "fraction": 0.1}, 8 * 201)]
)
def test_counted_bytes_match_the_sockets(consortium, relay, compressor, reply):
    marks = []
    table = {"rounds": 40, "method": {"name": "sgd", "lr": 0.01}, "compressor": compressor}
    consortium.serve(table, count=2, callback=lambda row: marks.append((line.up, line.down)))
    line = relay()
    consortium.join_all(classification(parties=2, features=1999), address=line.address)
    last = consortium.result().history[-1]
    assert (last["bytes_up"], last["bytes_down"]) == (80 * reply, 80 * 16_000)
    # Between the marks lie the rounds and one evaluation: two models down and a gradient up.
    up, down = np.diff(marks, axis=0)[0] - [2 * 16_000, 4 * 16_000]
    assert 0 < up - last["bytes_up"] < 84 * 150
    assert 0 < down - last["bytes_down"] < 84 * 250


def test_a_model_far_larger_than_any_buffer(consortium):
    """40 MB: ten times gRPC's default limit on a message, and 2,400 TLS records."""
    table = {
        "rounds": 1,
        "model": {"name": "mlp", "hidden": [10_000]},
        "method": {"name": "sgd", "lr": 0.01},
    }
    consortium.serve(table, count=1)
    party = consortium.join("ann", classification(parties=1, rows=8, features=1000)[0])
    result = consortium.result()
    assert result.history[-1]["bytes_up"] > 40e6
    assert result.history[-1]["loss"] < result.history[0]["loss"]
    assert torch.equal(weights(party.result(PATIENCE)), weights(result))


def test_memory_does_not_grow_with_the_rounds(consortium):
    def mark(row):
        if row["round"] == 100:
            tracemalloc.start()
        if row["round"] in (200, 500):
            gc.collect()
            marks.append(tracemalloc.get_traced_memory()[0])

    marks = []
    table = {"rounds": 500, "eval_every": 100, "method": {"name": "sgd"}}
    consortium.serve(table, count=2, callback=mark, parties=NAMES[:2])
    consortium.join_all(classification(parties=2))
    try:
        consortium.result()
    finally:
        tracemalloc.stop()
    assert marks[1] - marks[0] < 300 * 64
    assert json.loads((consortium.out / "summary.json").read_text())["rounds"] == 500
