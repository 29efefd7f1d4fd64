"""Large populations, long runs and lopsided splits."""

import gc
import tracemalloc

import numpy as np
import pytest
import torch

import phalanx
from tests.federated import PARTIES, scalar_run
from tests.problems import classification, weights


def live_tensor_bytes():
    tensors = (item for item in gc.get_objects() if type(item) is torch.Tensor)
    return sum(tensor.nbytes for tensor in tensors if tensor.layout is torch.strided)


@pytest.mark.parametrize("name", ["fedadam", "cc-fedadam"])
def test_a_party_costs_far_less_memory_than_a_model(name, tmp_path):
    count, rng, seen = 100_000, np.random.default_rng(0), []
    features = rng.standard_normal((count, 8), np.float32)
    np.savez(tmp_path / "rows.npz", x=features, y=features[:, 0] > 0)
    experiment = {
        "rounds": 10,
        "eval_every": 5,
        "data": {"train": str(tmp_path / "rows.npz")},
        "parties": {"count": count},
        "model": "mlp",
        "method": {"name": name, "cohort": 100, "local_steps": 2, "lr": 0.1},
    }
    result = phalanx.run(experiment, callback=lambda _: seen.append(live_tensor_bytes()))
    assert result.history[-1]["sample_gradients"] == 10 * 100 * 2 * 32
    assert result.history[-1]["loss"] < result.history[0]["loss"]
    assert max(seen) - seen[0] < 0.01 * count * weights(result).nbytes


@pytest.mark.parametrize("name", ["scaffold", "cc-fedadam"])
def test_memory_does_not_grow_with_the_rounds(name):
    seen = []

    def measure(row):
        gc.collect(1)
        seen.append(tracemalloc.get_traced_memory()[0])

    method = {"name": name, "cohort": 3, "local_steps": 1}
    scalar_run(method, 2, PARTIES * 5, clock={"dropout": 0.2})
    tracemalloc.start()
    try:
        scalar_run(
            method, 200, PARTIES * 5, clock={"dropout": 0.2}, eval_every=100, callback=measure
        )
    finally:
        tracemalloc.stop()
    # Keeping even one small array a round would take 100 bytes.
    assert seen[2] - seen[1] < 100 * 100


def test_what_ran_before_changes_nothing():
    def train(name):
        method = {"name": name, "fewest_steps": 1, "cohort": 3}
        settings = {"method": method, "clock": {"jitter": 0.5}, "rounds": 10, "eval_every": 10}
        return weights(phalanx.train("mlp", classification(8), **settings))

    first = train("cc-fedadam")
    torch.rand(3), train("scaffold")
    assert torch.equal(train("cc-fedadam"), first)


@pytest.mark.parametrize("name", ["fednova", "scaffold", "cc-fedadam"])
def test_parties_with_a_row_or_two_take_part(name):
    data = {"train": "builtin:iris", "test_fraction": 1 / 3, "split": "dirichlet", "alpha": 0.01}
    result = phalanx.run(
        {
            "rounds": 60,
            "eval_every": 60,
            "data": data | {"scale": "standard"},
            "parties": {"count": 20},
            "method": {"name": name, "cohort": 10, "local_epochs": 2, "batch_size": 4},
            "clock": {},
        }
    )
    assert result.summary["participation"]["heard"] == 20
    assert result.history[-1]["loss"] < result.history[0]["loss"]
