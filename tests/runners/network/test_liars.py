"""A tolerated party can say anything at any stage, and is named for it."""

import numpy as np
import pytest
import torch

import phalanx
from tests.consortium import NAMES, PATIENCE, until
from tests.problems import classification, weights

SHARES = classification(rows=60)
TABLE = {
    "rounds": 6,
    "parties": {"byzantine": 1},
    "method": {"name": "br-sgdm", "lr": 0.5},
    "aggregator": {"name": "median", "bucket_size": 1},
}


def during(stage, change):
    """A liar that changes its arrays in rounds ("ask"), or in the survey of this name."""

    def lie(line, request, header, arrays):
        if stage in (request["kind"], request.get("name")):
            return header, change(dict(arrays))
        return None

    return lie


def test_a_malformed_reply_counts_as_one_of_the_tolerated(consortium, tamper):
    forms = iter(
        [
            {"values": np.zeros(6)},
            {"values": np.zeros(7, np.float32)},
            {"value": np.zeros(7)},
            {},
            {"values": np.full(7, np.nan)},
            {"values": np.full(7, 1e300)},
        ]
    )
    tamper("eve", during("ask", lambda arrays: next(forms)))
    consortium.serve(TABLE)
    consortium.join_all(SHARES)
    result = consortium.result()
    assert [e["round"] for e in consortium.events("malformed", "eve")] == list(range(6))
    assert len(consortium.events("malformed")) == 6
    settings = {key: value for key, value in TABLE.items() if key != "parties"}
    honest = phalanx.train("logistic", SHARES[:4], byzantine=0, **settings)
    torch.testing.assert_close(weights(result), weights(honest))


def test_a_dense_reply_in_a_compressed_round_is_rejected(consortium, tamper):
    tamper("eve", during("ask", lambda arrays: {"values": np.zeros(7)}))
    consortium.serve(TABLE | {"rounds": 1, "compressor": {"name": "rand-k", "fraction": 0.25}})
    consortium.join_all(SHARES)
    assert consortium.result().history[-1]["bytes_up"] == 4 * (2 * 8 + 8)
    consortium.logged("cut off", "eve", "arrays of 56 bytes, where 24 are allowed")


def test_more_non_finite_replies_than_are_tolerated_stop_the_run(consortium, tamper):
    for name in ("dee", "eve"):
        tamper(name, during("ask", lambda arrays: {"values": np.full(7, np.inf)}))
    consortium.serve(TABLE)
    consortium.join_all(SHARES)
    for member in (consortium.coordinator, consortium.parties["ann"]):
        with pytest.raises(phalanx.DivergenceError):
            member.result(PATIENCE)
    assert [e["member"] for e in consortium.events("malformed")] == ["dee", "eve"]


def test_a_stuck_run_takes_back_a_party_that_has_been_mended(consortium, tamper):
    tamper("ann", during("ask", lambda arrays: {}))
    consortium.serve({"rounds": 3}, count=1)
    consortium.join("ann", SHARES[0])
    consortium.logged("waiting", reason="0 replied, and 1 are needed")
    consortium.leave("ann")
    tamper("ann", None)
    consortium.join("ann", SHARES[0], resume=True)
    assert consortium.result().summary["rounds"] == 3


def scaled(factor):
    return lambda arrays: {name: np.asarray(array * factor) for name, array in arrays.items()}


def replaced(name, value):
    return lambda arrays: arrays | {name: np.asarray(value)}


@pytest.mark.parametrize(
    ("stage", "change", "named"),
    [
        ("measure", scaled(1e12), False),
        ("measure", scaled(0), True),
        ("measure", replaced("rows", [[1.0, 2.0]]), True),
        ("measure", lambda arrays: {"rows": arrays["rows"]}, True),
        ("evaluate", replaced("loss", 1e30), True),
        ("evaluate", replaced("loss", np.nan), True),
        ("evaluate", replaced("samples", np.inf), True),
        ("evaluate", replaced("gradient", [1.0]), True),
        ("test", replaced("correct", [10**6, 10**6]), True),
        ("test", replaced("=cmd()", 1.0), True),
        ("test", scaled(0), True),
    ],
)
def test_a_liar_in_a_survey_cannot_stop_or_steer_the_run(consortium, tamper, stage, change, named):
    tamper("ann", during(stage, change))
    consortium.serve({"rounds": 10, "parties": {"byzantine": 1}}, count=4)
    for name, share in zip(NAMES[:4], SHARES, strict=False):
        consortium.join(name, share, test=share)
    first, last = consortium.result().history
    assert first["loss"] == pytest.approx(np.log(2))
    assert last["loss"] < 0.9 * first["loss"]
    assert 0.6 < last["test_accuracy"] < 1
    assert {e["member"] for e in consortium.events("malformed")} == ({"ann"} if named else set())


@pytest.mark.parametrize(
    "summary",
    [
        {"rows": 10**12, "shape": [10**8], "classes": list(range(5000))},
        {"rows": 60, "columns": [{"name": "\ud800", "kind": "categorical"}], "classes": ["\x1b"]},
        {"rows": -1},
        "rows",
    ],
    ids=["huge", "a table", "negative", "text"],
)
def test_a_false_summary_does_not_change_the_encoding(consortium, tamper, summary):
    def lie(line, request, header, arrays):
        if request.get("name") == "summarise":
            return header | {"settings": {"train": [summary], "test": []}}, arrays
        return None

    tamper("ann", lie)
    consortium.serve({"rounds": 1, "parties": {"byzantine": 1}}, count=4)
    consortium.join_all(SHARES[:4])
    assert consortium.result().model.weight.shape == (1, 6)


def test_a_partys_words_stay_text_in_the_log(consortium, tamper, caplog):
    def leave(line, request, header, arrays):
        return {"kind": "leave", "reason": '\x1b[2J\n{"event": "forged"}' * 100}, {}

    caplog.set_level("INFO", "phalanx.network")
    tamper("ann", leave)
    consortium.serve({}, count=1)
    consortium.join("ann", SHARES[0])
    assert len(consortium.logged("left", "ann")["reason"]) < 1000
    assert until(lambda: "forged" in caplog.text)
    assert not any("\x1b" in line or "\n" in line for line in caplog.messages)
