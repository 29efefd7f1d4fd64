"""Unrolled local steps give what one step at a time gives."""

import pytest
import torch
from torch import nn

import phalanx
from phalanx.objectives.unrolled import unrolled
from tests.problems import classification, weights

MODELS = {
    "relu": lambda: nn.Sequential(nn.Linear(200, 100), nn.ReLU(), nn.Linear(100, 3)),
    "deep": lambda: nn.Sequential(
        nn.Linear(200, 100, bias=False), nn.Tanh(), nn.Linear(100, 7), nn.Sigmoid(), nn.Linear(7, 3)
    ),
    "bare": lambda: nn.Sequential(nn.Linear(200, 100), nn.Linear(100, 3, bias=False)),
}


@pytest.mark.parametrize(
    ("model", "method"),
    [
        ("relu", {"name": "fedavg"}),
        ("relu", {"name": "fedavg", "local_steps": 1}),
        ("deep", {"name": "fedprox", "mu": 2, "fewest_steps": 2}),
        ("bare", {"name": "cc-fedadam", "cohort": 3, "fewest_steps": 1}),
        ("deep", {"name": "fedasync", "cohort": 3, "mu": 1}),
    ],
)
def test_it_agrees_with_stepping(model, method, monkeypatch):
    torch.manual_seed(0)
    module, parties, calls = MODELS[model](), classification(5, 10, 200, 3), []

    def train():
        settings = {"lr": 0.05, "batch_size": 3, "local_steps": 4, **method}
        return phalanx.train(
            module.double(), parties, method=settings, rounds=4, eval_every=4, dtype="float64"
        )

    monkeypatch.setattr("phalanx.objectives.unrolled._SLICE_VALUES", 5000)
    monkeypatch.setattr(
        "phalanx.protocols.local.descent.unrolled",
        lambda *given: calls.append(1) or unrolled(*given),
    )
    fast = train()
    monkeypatch.setattr("phalanx.protocols.local.descent.pays", lambda *given: False)
    plain = train()
    assert len(calls) == 4
    torch.testing.assert_close(weights(fast), weights(plain), atol=1e-12, rtol=0)
    assert fast.history[-1]["sample_gradients"] == plain.history[-1]["sample_gradients"]
