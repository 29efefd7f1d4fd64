"""Each nested objective's gradient, against finite differences and direct formulas."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn
from torch.nn import functional

import phalanx
from phalanx import InputError
from phalanx.kernels.noise import normals
from phalanx.objectives import onto_simplex
from tests.nested import set_up
from tests.problems import classification, weights

OBJECTIVES = {
    "auroc": {"name": "auroc"},
    "auprc": {"name": "auprc"},
    "worst-class": {"name": "worst-class"},
    "per-row": {"name": "adversarial"},
    "shared": {"name": "adversarial", "perturbation": "shared", "cost": 0.3},
    "invariant": {"name": "invariant-logistic", "inner_samples": 3, "nonconvex": 0.1},
    "maml": {"name": "maml", "steps": 2},
    "episodes": {"name": "maml", "ways": 2, "shots": 2, "queries": 2},
}
MODELS = {
    "linear": lambda: nn.Linear(6, 2),
    "layered": lambda: nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 2)),
    "mapped": lambda: nn.Sequential(nn.Linear(6, 4), nn.LayerNorm(4), nn.Linear(4, 2)),
    "looped": lambda: nn.Sequential(
        nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Tanh(), nn.Linear(4, 2)
    ),
}


def built(model):
    torch.manual_seed(0)
    return MODELS[model]().double()


def oracle_and_space(parties, model, objective):
    training = set_up(parties, model=model, objective=objective)
    return training.runner.site.oracle, training.coordinator.space


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_gradients_match_differences_and_do_not_depend_on_placement(objective, model):
    parties = np.arange(4)
    oracle, space = oracle_and_space(
        classification(4), built(model), OBJECTIVES[objective] | {"l2": 0.1}
    )
    point, direction = space.start + 0.1 * torch.randn(2, len(space.start)).double()
    _, gradient = oracle.evaluate(point, parties)
    if space.ascending is not None:
        gradient[space.ascending] *= -1
    up, down = (oracle.evaluate(point + h * direction, parties)[0] for h in (1e-7, -1e-7))
    assert (up - down) / 2e-7 == pytest.approx(float(gradient @ direction), abs=1e-6)

    points = point + 0.1 * torch.randn(4, len(point)).double()
    stacked = oracle.gradients(points, oracle.draw(parties, 5, 7))
    alone = oracle.gradients(points[2:3], oracle.draw(parties[2:3], 5, 7))
    torch.testing.assert_close(alone[0], stacked[2])


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_model_with_buffers_and_dropout_trains_repeatably_by_default(objective):
    *parties, test = classification(4)
    first, second = (
        phalanx.train(
            built("looped"),
            parties,
            objective=OBJECTIVES[objective],
            method={"batch_size": 4},
            test=test,
            rounds=2,
            eval_every=every,
        )
        for every in (1, 2)
    )
    assert torch.equal(weights(first), weights(second))
    assert not torch.equal(
        weights(first), nn.utils.parameters_to_vector(built("looped").parameters())
    )
    assert first.model[1].running_mean.abs().min() > 0
    assert np.isfinite(list(first.history[-1].values())).all()


def test_a_large_share_is_ranked_whole():
    oracle, space = oracle_and_space(classification(1, 9000), built("layered"), "auprc")
    in_two_passes = oracle.evaluate(space.start, np.arange(1))
    oracle.chunks = lambda rows: [rows]
    torch.testing.assert_close(in_two_passes, oracle.evaluate(space.start, np.arange(1)))


@given(st.lists(st.floats(-5, 5), min_size=1, max_size=8))
def test_the_simplex_projection_meets_the_optimality_conditions(values):
    vector = torch.tensor(values, dtype=torch.float64)
    nearest = onto_simplex(vector)
    assert nearest.min() >= 0
    assert nearest.sum() == pytest.approx(1)
    assert ((torch.eye(len(vector)) - nearest) @ (vector - nearest)).max() < 1e-9


def test_class_losses_are_everyones_even_when_parties_lack_classes():
    ((x, y),) = classification(1, 120, classes=3)
    order = y.argsort()
    parties = [(x[rows], y[rows]) for rows in np.split(order, 3)]
    model = nn.Linear(6, 3).double()
    oracle, space = oracle_and_space(parties, model, "worst-class")
    value, gradient = oracle.evaluate(space.start, np.arange(3))
    losses = functional.cross_entropy(model(torch.tensor(x)), torch.tensor(y), reduction="none")
    by_class = torch.stack([losses[y == c].mean() for c in range(3)]).detach()
    torch.testing.assert_close(-gradient[-3:], by_class)
    assert value == pytest.approx(by_class.mean())


def test_worst_class_training_lifts_a_rare_class():
    rng = np.random.default_rng(0)
    labels = rng.choice(3, (6, 500), p=[0.49, 0.49, 0.02])
    *parties, test = [(rng.normal(size=(500, 3)) + 1.5 * np.eye(3)[y], y) for y in labels]
    plain, fair = (
        phalanx.train("logistic", parties, method=method, test=test, rounds=30, eval_every=30)
        for method in ("fedavg", "fedsgda-plus")
    )
    assert fair.history[-1]["test_worst_class_accuracy"] == min(fair.summary["class_accuracy"])
    assert min(fair.summary["class_accuracy"]) > 0.6 > 0.4 > min(plain.summary["class_accuracy"])


def test_the_attack_on_a_linear_model_is_the_known_worst_case():
    ((x, y),) = parties = classification(1, 200)
    torch.manual_seed(0)
    model = nn.Linear(6, 1).double()
    objective = {"name": "adversarial", "epsilon": 0.2}
    first = phalanx.train(model, parties, objective=objective, test=(x, y), rounds=0).history[0]
    margins = (
        model(torch.tensor(x))[:, 0] * torch.tensor(2 * y - 1) - 0.2 * model.weight.abs().sum()
    )
    assert first["loss"] == pytest.approx(functional.softplus(-margins).mean().item())
    assert first["test_adversarial_accuracy"] == pytest.approx((margins > 0).double().mean())


def test_features_outside_the_bounds_are_refused():
    with pytest.raises(InputError, match=r"outside objective\.bounds"):
        phalanx.train("mlp", classification(), objective={"name": "adversarial", "bounds": [0, 1]})


def test_noise_is_standard_normal():
    draws = normals(np.arange(3), 3333)
    assert stats.kstest(draws.ravel(), "norm").pvalue > 0.01
    assert abs(np.corrcoef(draws)[np.triu_indices(3, 1)]).max() < 0.06


@pytest.mark.parametrize("model", [nn.Linear(6, 1), nn.Sequential(nn.Linear(6, 1))])
def test_the_inner_mean_goes_inside_the_loss(model):
    parties = [(np.zeros((256, 6)), np.arange(256) % 2) for _ in range(20)]
    objective = {"name": "invariant-logistic", "noise": 2, "inner_samples": 6, "nonconvex": 0.5}
    oracle, _ = oracle_and_space(parties, model, objective)
    value, _ = oracle.evaluate(torch.tensor([1.0] * 6 + [0]).to(oracle.model.start), np.arange(20))
    expected = stats.norm(scale=2).expect(lambda z: np.logaddexp(0, z))
    assert value == pytest.approx(expected + 0.5 * 6 * 10 / 11, abs=0.06)


@pytest.mark.parametrize("outputs", [1, 2])
def test_the_kernel_for_noisy_linear_rows_agrees_with_backpropagation(outputs):
    objective = {"name": "invariant-logistic", "inner_samples": 1, "l2": 0.1}
    layer, parties = nn.Linear(6, outputs).double(), np.arange(5)
    points = torch.randn(5, 7 * outputs, dtype=torch.float64)
    oracles = [
        oracle_and_space(classification(), model, objective)[0]
        for model in (layer, nn.Sequential(layer, nn.Identity()))
    ]
    torch.testing.assert_close(*(o.gradients(points, o.draw(parties, 3, 7)) for o in oracles))


def test_episodes_hold_different_classes_and_rows_in_any_order():
    parties = [(np.zeros((40, 1)), np.arange(40) % 5 + 3 * i) for i in range(2)]
    objective = {"name": "maml", "ways": 3, "shots": 2, "queries": 4}
    oracle, _ = oracle_and_space(parties, "mlp", objective)
    rows = oracle.draw(np.arange(2), 500, 0).rows.reshape(2, 500, 6, 3)
    labels = oracle.shares.labels[rows]
    assert (rows // 40 == np.arange(2)[:, None, None, None]).all()
    assert (labels == labels[:, :, :1]).all()
    assert (np.diff(np.sort(rows.reshape(1000, -1))) > 0).all()
    assert (np.diff(np.sort(labels[:, :, 0])) > 0).all()
    assert stats.chisquare(np.bincount(rows[0, :, 0, 2])).pvalue > 0.001
    with pytest.raises(InputError, match="has 0 such classes"):
        phalanx.train("mlp", parties, objective=objective | {"queries": 7})


def test_maml_learns_to_tell_new_classes_apart():
    rng = np.random.default_rng(0)

    def clusters(first):
        labels = np.arange(200) % 20
        signal = rng.normal(size=(20, 3))[labels] + 0.1 * rng.normal(size=(200, 3))
        return np.hstack([signal, rng.normal(size=(200, 8))]), labels + first

    result = phalanx.train(
        {"name": "mlp", "hidden": [32]},
        [clusters(20 * party) for party in range(4)],
        objective={"name": "maml", "ways": 3, "shots": 1, "queries": 5},
        method={"name": "fcsg-m", "batch_size": 8},
        test=clusters(100),
        rounds=30,
        eval_every=30,
    )
    before, after = (row["test_adapted_accuracy"] for row in result.history)
    assert after > before + 0.15
