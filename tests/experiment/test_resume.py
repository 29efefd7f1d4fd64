"""A run that is killed and resumed ends with the bits of one that was never interrupted."""

import multiprocessing
import random
import signal
import time
from dataclasses import replace

import pytest
import torch

from phalanx.experiment.simulate import options_for, prepare, with_data
from tests.combinations import METHODS
from tests.problems import weights

RAND_K = {"name": "rand-k", "fraction": 0.3}
CLOCK = {"jitter": 0.3, "dropout": 0.1, "deadline": 60.0}
PROTOCOLS = {
    "central": {"method": "byz-vr-marina", "compressor": RAND_K, "attack": "mimic"},
    "mirrored": {"method": "broadcast", "compressor": RAND_K, "aggregator": "centered-clipping"},
    "sampled": {"method": "byz-vr-marina-pp", "attack": "shift-back"},
    "local": {"method": {"name": "scaffold", "cohort": 6, "server": "adam"}, "clock": CLOCK},
    "saddle": {"method": "codasca", "model": {"name": "mlp", "hidden": [4]}},
    "asynchronous": {"method": "cc-fedadam", "clock": {"jitter": 0.3, "dropout": 0.1}},
    "gossip": {"method": "slate-m", "topology": "exponential"},
    "butterfly": {"method": "btard-sgd", "attack": "sign-flip"},
    "masked": {"method": "br-sgdm", "privacy": {"secure_aggregation": True}},
}


def train(settings, rounds, out=None, callback=None):
    split = "replicate" if settings["method"] == "btard-sgd" else "iid"
    table = {
        "rounds": rounds,
        "eval_every": 2,
        "checkpoint_seconds": 0,
        "data": {"train": "builtin:breast-cancer", "scale": "standard", "split": split},
        "parties": {"count": 10},
        **settings,
    }
    options = options_for(out, out is not None and out.exists(), callback)
    return prepare(*with_data(table), replace(options, report=False)).run()


def assert_same(resumed, whole):
    assert torch.equal(weights(resumed), weights(whole))
    for row, expected in zip(resumed.history, whole.history, strict=True):
        assert row | {"seconds": 0} == expected | {"seconds": 0}


def kill_soon_after(round, delay, settings, rounds, out):
    context = multiprocessing.get_context("fork")
    reached = context.Event()

    def watch(row):
        if row["round"] >= round:
            reached.set()
        if row["round"] == rounds:
            signal.pause()  # however late the kill comes, the run is unfinished

    process = context.Process(target=train, args=(settings, rounds, out, watch))
    process.start()
    try:
        assert reached.wait(300)
        time.sleep(delay)
    finally:
        process.kill()
        process.join()
    assert process.exitcode == -signal.SIGKILL


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_sigkill_at_random_moments(protocol, tmp_path):
    settings, rng, rounds = PROTOCOLS[protocol], random.Random(protocol), 24
    whole = train(settings, rounds)
    for round in sorted(rng.sample(range(rounds - 6), 2)):
        kill_soon_after(round, rng.uniform(0, 0.01), settings, rounds, tmp_path / "run")
    assert not (tmp_path / "run/summary.json").exists()
    assert_same(train(settings, rounds, tmp_path / "run"), whole)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_resumes(method, tmp_path):
    settings = {"method": method, "eval_every": 5}
    stopped = train(settings, 10, tmp_path / "run", lambda row: row["round"] == 5)
    assert stopped.summary["rounds"] == 5
    assert_same(train(settings, 10, tmp_path / "run"), train(settings, 10))
