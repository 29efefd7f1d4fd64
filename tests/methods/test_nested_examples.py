"""The nested examples in small, and the stacked methods against a plain loop over parties."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

import phalanx
from benchmarks.plain_loop import Loop, auroc_loss, precision_loss
from phalanx.experiment.file import table_of
from phalanx.experiment.sweeps.grid import cells_of
from tests.nested import held, set_up
from tests.problems import classification, weights

EXAMPLES = Path(__file__).parents[2] / "examples/nested"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["compare"]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("slate", {}),
        ("slate-m", {"momentum": 0.8}),
        ("acc-fcsg-m", {"momentum": 0.8, "local_steps": 3}),
        ("fedsgda-m", {"momentum": 0.8, "local_steps": 3}),
    ],
)
def test_a_network_follows_the_plain_loop(name, settings):
    saddle, steps = name == "fedsgda-m", settings.get("local_steps", 1)
    training = set_up(
        classification(),
        model={"name": "mlp", "hidden": [4]},
        dtype="float64",
        objective={"name": "auroc", "prior": 0.3} if saddle else {"name": "auprc"},
        method={"name": name, "lr": 0.3, "batch_size": 20, **settings},
        rounds=6 // steps,
    )
    site, start = training.runner.site, training.coordinator.space.start.clone()
    loss = auroc_loss(0.3) if saddle else precision_loss(2, 0.1)
    loop = Loop(start, [6, 4, 1], 5, loss, 0.3, **settings)
    for step in range(6):
        rows = site.oracle.draw(np.arange(5), 20, site.key.seed("batch", *divmod(step, steps))).rows
        labels = site.shares.targets(rows).double()
        loop.step(list(zip(site.shares.inputs(rows), labels, strict=True)))
    training.run()
    ours = held(training)[0] if steps == 1 else training.coordinator.state["point"]
    np.testing.assert_allclose(ours, loop.points[0], atol=1e-9)
    assert not torch.allclose(start, loop.points[0], atol=1e-3)


@pytest.mark.parametrize("name", ["slate", "worst_class"])
def test_every_cell_of_the_sweeps_can_run(name):
    cells = cells_of(table_of(EXAMPLES / f"{name}.toml"))
    assert {cell.table["seed"] for cell in cells} == {0, 1, 2}


def test_more_copies_undo_the_noise():
    rows = example("invariant_logistic")(0, rounds=10, cells=[("fcsg", 2, 1), ("fcsg", 2, 100)])
    one, hundred = (row["accuracy"] for row in rows)
    assert 0.92 < one < 0.97 < hundred


def test_policy_evaluation_nears_the_pooled_solution():
    alone, *together = (row["error"] for row in example("policy_evaluation")(0, rounds=25))
    assert max(together) < 0.3 < alone


def test_adversarial_training_withstands_the_attack_better():
    features, labels = load_digits(return_X_y=True)
    train, test = ((features[i::2] / 16, labels[i::2]) for i in range(2))
    plain, robust, _ = (row["attacked"] for row in example("adversarial")(0, train, test, 20))
    assert robust > plain


def test_a_users_objective_takes_its_settings_from_an_experiment(tmp_path):
    """With no discount, the values are the least-squares fit of the rewards."""
    rows = np.random.default_rng(0).normal(size=(200, 2, 3))
    np.savez(tmp_path / "log.npz", x=rows, y=rows[:, 0] @ [1.0, -2.0, 0.5])
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def build(): return nn.Sequential(nn.Linear(3, 1, bias=False), nn.Flatten())"
    )
    tables = {
        "data": {"train": str(tmp_path / "log.npz")},
        "model": {"name": f"{tmp_path}/net.py:build"},
        "objective": {"name": f"{EXAMPLES}/policy_evaluation.py:BellmanError", "discount": 0},
    }
    result = phalanx.run(tables | {"rounds": 15, "eval_every": 15})
    np.testing.assert_allclose(weights(result), [1, -2, 0.5], atol=0.05)
