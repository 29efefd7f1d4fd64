"""Runs and sweeps on one real Ray cluster, and the strategy for Flower in Flower itself.

The cluster lives in a sandboxed child process, where the `on_the_cluster` scenarios run.
"""

import os
import signal
import socket
import sys
import tempfile
import traceback
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

import phalanx
from phalanx import InputError
from tests.combinations import METHODS, accepts, crossings, experiment
from tests.problems import classification
from tests.sandbox import leave, run_sandboxed

pytestmark = pytest.mark.skipif(find_spec("ray") is None, reason="needs the ray extra")

SHARES = classification(rows=60, shift=0.5)
IRIS = {"rounds": 20, "data": {"train": "builtin:iris", "scale": "standard"}}
RUNS = {
    "central": {
        "method": {"name": "byz-vr-marina-2", "p": 0.2},
        "compressor": {"name": "rand-k", "fraction": 0.3},
        "attack": "alie",
    },
    "tables": {"method": "byrd-saga", "attack": "label-flip"},
    "local": {"method": {"name": "scaffold", "cohort": 3}},
    "dropouts": {"method": "br-diana", "clock": {"dropout": 0.2}},
    "asynchronous": {"method": {"name": "fedbuff", "cohort": 3}, "clock": {"spread": 5}},
    "gossip": {"method": {"name": "d-psgd", "tracking": True}},
    "gossip under attack": {"method": "d-psgd", "byzantine": 1, "attack": "dissensus"},
    "butterfly": {"method": "btard-sgd", "attack": "sign-flip", "parties": SHARES[:1] * 5},
    "masking": {"method": "sgd", "privacy": {"secure_aggregation": True}, "attack": "sign-flip"},
}
LOSS_THAT_KILLS_ONCE = """
import os, pathlib, torch
def loss(outputs, labels):
    mark = pathlib.Path({mark!r})
    if any(mark.parent.glob("sweep/*/checkpoint.safetensors")) and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), 9)
    return torch.nn.functional.mse_loss(outputs[:, 0], labels.to(outputs))
"""
SCENARIOS = {}


def on_the_cluster(scenario):
    SCENARIOS[scenario.__name__] = scenario


@cache
def cluster():
    return phalanx.Cluster(os.environ["HEAD"], jobs=2)


def train(name, **more):
    settings = {"parties": SHARES, "rounds": 12, "eval_every": 4, **RUNS[name], **more}
    return phalanx.train(settings.pop("model", "logistic"), **settings)


def assert_same(spread, local):
    assert max(weight.abs().max() for weight in local.model.parameters()) > 1e-4
    torch.testing.assert_close(spread.model.state_dict(), local.model.state_dict())
    ignored = {"seconds": 0}
    if "btard" in local.summary["guarantee"]:  # judges in one process share their recomputing
        ignored["sample_gradients"] = 0
    for ours, theirs in zip(spread.history, local.history, strict=True):
        assert ours | ignored == pytest.approx(theirs | ignored)


def worker_ids():
    calls = [worker.__ray_call__.remote(lambda _: os.getpid()) for worker in cluster().workers]
    return cluster().ray.get(calls)


def kill_a_worker(row):
    if row["round"] == 8:
        os.kill(worker_ids()[0], signal.SIGKILL)


@on_the_cluster
def a_sweep_survives_a_killed_worker():
    Path("own.py").write_text(LOSS_THAT_KILLS_ONCE.format(mark=str(Path("killed").resolve())))
    table = IRIS | {"checkpoint_seconds": 0, "sweep": {"seed": [0, 1]}}
    table |= {"objective": {"name": "own.py:loss"}, "method": {"name": "sgd", "lr": 0.01}}
    spread = phalanx.sweep(table, out="sweep", jobs=1, ray=cluster())
    assert Path("killed").exists()
    assert [outcome.status for outcome in spread] == ["finished"] * 2
    for outcome in phalanx.sweep(table, out="local", jobs=1):
        models = (Path(out, outcome.cell.name, "model.safetensors") for out in ("sweep", "local"))
        assert len({model.read_bytes() for model in models}) == 1


@on_the_cluster
def every_protocol_gives_the_model_of_one_process():
    for name in RUNS:
        print(name, file=sys.stderr)
        assert_same(train(name, ray=cluster()), train(name))
    assert len({os.getpid(), *worker_ids()}) == 3


@on_the_cluster
def crossed_settings_give_the_model_of_one_process():
    [(features, labels)] = classification(parties=1, rows=660, features=30)
    np.savez("rows.npz", x=features, y=labels)
    for method in METHODS[::5]:
        chosen = next(crossings(method, ("objective", "aggregator", "compressor", "clock")))
        if accepts(method, **chosen):
            print(method, chosen, file=sys.stderr)
            table = experiment(method, **chosen)
            assert_same(phalanx.run(table, ray=cluster()), phalanx.run(table))


@on_the_cluster
def own_code_and_buffers_travel():
    # Wide enough for the replies to go through Ray's object store.
    layers = torch.nn.Linear(6, 999), torch.nn.BatchNorm1d(999), torch.nn.Linear(999, 1)
    Path("own.py").write_text(LOSS_THAT_KILLS_ONCE.format(mark="never"))
    own = {"model": torch.nn.Sequential(*layers).double(), "objective": "own.py:loss"}
    own |= {"method": {"name": "br-sgdm", "lr": 0.002}}
    assert_same(train("tables", ray=cluster(), **own), train("tables", **own))


@on_the_cluster
def workers_add_privacy_noise_and_may_be_lost():
    declared = {"features": 6, "classes": [0, 1]}
    private = {"privacy": {"epsilon": 3, "delta": 1e-5, "rows": 60}, "data": declared}
    first, second, local = (
        phalanx.train("logistic", SHARES, rounds=12, ray=ray, callback=callback, **private)
        for ray, callback in ((cluster(), None), (cluster(), kill_a_worker), (None, None))
    )
    assert not torch.allclose(first.model.weight, second.model.weight)
    assert first.summary["final"]["epsilon"] == local.summary["final"]["epsilon"]


@on_the_cluster
def a_run_survives_a_killed_worker():
    from phalanx.runners.cluster import remote

    remote._JOURNAL_BYTES = 2000  # so that the new worker needs both a copy and the journal
    undisturbed, before = train("gossip", ray=cluster()), worker_ids()
    disturbed = train("gossip", ray=cluster(), callback=kill_a_worker)
    assert worker_ids()[0] != before[0]
    assert torch.equal(disturbed.model.weight, undisturbed.model.weight)


@on_the_cluster
def a_run_resumes_on_fewer_workers():
    table = IRIS | {"method": "byrd-saga"}
    phalanx.run(table, out="run", ray=cluster(), callback=lambda row: row["round"] == 10)
    with pytest.raises(InputError, match="as it began: with --ray"):
        phalanx.run(table, out="run", resume=True)
    cluster().jobs = 1
    resumed = phalanx.run(table, out="run", resume=True, ray=cluster())
    assert_same(resumed, phalanx.run(table))


@on_the_cluster
def gpus_are_not_awaited_for_ever():
    with pytest.raises(InputError, match="has no GPU"):
        cluster().gpus_for("cuda")


@on_the_cluster
def the_command_joins_and_leaves():
    from phalanx.cli import app

    cluster().close()
    arguments = "run", "data.train=builtin:iris", "rounds=20", "--out", "run", "--jobs", "1"
    app([*arguments, "--ray", os.environ["HEAD"]], standalone_mode=False)
    assert not cluster().ray.is_initialized()
    local = phalanx.run("run/experiment.toml")
    torch.testing.assert_close(phalanx.load("run").model.weight, local.model.weight)


def test_on_a_real_cluster():
    """One test, so that the scenarios share a cluster however the tests are dealt out."""
    assert run_sandboxed(__file__) == dict.fromkeys(SCENARIOS, "passed")


@pytest.mark.skipif(find_spec("flwr") is None, reason="needs Flower")
def test_the_flower_strategy_withstands_a_liar():
    found = run_sandboxed(Path(__file__).with_name("flower_app.py"))
    # The median of moves 0 to 3 is 2 beside a huge one, and 1.5 once a faulty one is dropped.
    assert found["robust"] == {"weights": [2 + 1.5 + 1.5] * 2, "steps": 3, "loss": 2**9}
    assert min(found["plain"]) > 9e5


@pytest.mark.parametrize("verb", ["run", "sweep"])
@pytest.mark.parametrize("address", ["local", "", "somewhere", "closed"])
def test_no_cluster_is_ever_started(command, verb, address):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = address.replace("closed", f"127.0.0.1:{deaf.getsockname()[1]}")
        grid = ["sweep.seed=[0, 1]"] * (verb == "sweep")
        done = command(verb, "data.train=builtin:iris", *grid, "--out", "out", "--ray", address)
    assert done.returncode == 2
    assert "cannot join a Ray cluster" in done.stderr
    assert not Path("out").exists()


def test_a_missing_extra_gives_the_install_line(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    done = command("run", "data.train=builtin:iris", "--ray", "auto")
    assert (done.returncode, "pip install 'phalanx[ray]'" in done.stderr) == (2, True)


def main():
    from ray.cluster_utils import Cluster

    head = Cluster(True, head_node_args={"num_cpus": 2, "include_dashboard": False})
    os.environ["HEAD"], results = head.address, {}
    try:
        for name, scenario in SCENARIOS.items():
            os.chdir(tempfile.mkdtemp(dir=Path.home()))
            try:
                scenario()
                results[name] = "passed"
            except Exception:
                traceback.print_exc()
    finally:
        cluster().close()
        head.shutdown()
    leave(results)


if __name__ == "__main__":
    main()
