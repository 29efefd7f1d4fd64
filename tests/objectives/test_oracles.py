import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge
from torch import nn
from torch.nn import functional

import phalanx
from phalanx.data.shares import Shares
from phalanx.models.flat import FlatModel
from phalanx.objectives import rowloss
from phalanx.objectives.linear import LinearOracle
from phalanx.objectives.network import NetworkOracle
from phalanx.objectives.penalty import Penalty
from tests.problems import classification

CPU = torch.device("cpu")
LOSSES = {
    "logistic": (rowloss.LOGISTIC, 1, lambda o, y: functional.softplus(o[:, 0]) - y * o[:, 0]),
    "softmax": (rowloss.SOFTMAX, 4, lambda o, y: functional.cross_entropy(o, y, reduction="none")),
    "squared": (rowloss.SQUARED, 1, lambda o, y: (o[:, 0] - y) ** 2 / 2),
}


@pytest.mark.parametrize("kind", [LinearOracle, NetworkOracle])
@pytest.mark.parametrize("name", LOSSES)
@given(
    layout=st.sampled_from(["dense", "sparse", "pattern"]),
    bias=st.booleans(),
    importance=st.booleans(),
    size=st.sampled_from([6, 150]),
    seed=st.integers(0, 1000),
)
def test_gradients_match_autograd(kind, name, layout, bias, importance, size, seed):
    loss, outputs, row_losses = LOSSES[name]
    rng = np.random.default_rng(seed)
    present = rng.random((12, 5)) < 0.5
    features = present * rng.normal(size=(12, 1 if layout == "pattern" else 5))
    labels = rng.normal(size=12) if name == "squared" else rng.integers(max(outputs, 2), size=12)
    stored = features if layout == "dense" else sparse.csr_array(features)
    shares = Shares(stored, labels, np.array([0, 4, 0]), np.array([4, 8, 4]), CPU)
    model = FlatModel(nn.Linear(5, outputs, bias=bias), (5,), torch.float64, CPU)
    oracle = kind(model, shares, loss, Penalty(model, 0.3, 0.2))

    def objective(x, rows, factors=1.0):
        weight = x[: 5 * outputs]
        scores = torch.tensor(features[rows]) @ weight.view(outputs, 5).T
        scores = scores + x[5 * outputs :] if bias else scores
        mean = (
            row_losses(scores, torch.tensor(labels[rows])) * torch.tensor(factors, dtype=x.dtype)
        ).mean()
        return mean + 0.15 * weight.square().sum() + 0.2 * (weight**2 / (1 + weight**2)).sum()

    def gradient(x, *batch):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(objective(x, *batch), x)[0]

    parties = np.arange(3)
    points, shared = (
        torch.tensor(rng.normal(size=(3, model.size))),
        torch.tensor(rng.normal(size=model.size)),
    )
    batch = oracle.draw(parties, size, seed, importance)
    factors = batch.factors if importance else np.ones((3, size))
    now = torch.stack([gradient(points[i], batch.rows[i], factors[i]) for i in parties])
    before = torch.stack([gradient(shared, batch.rows[i], factors[i]) for i in parties])
    torch.testing.assert_close(oracle.gradients(points, batch), now)
    torch.testing.assert_close(oracle.differences(points, shared, batch), now - before)

    full = torch.stack([gradient(shared, shares.rows_of(i)) for i in parties])
    torch.testing.assert_close(oracle.full_gradients(shared, parties, 0), full)
    value, slope = oracle.evaluate(shared, parties)
    assert value == pytest.approx(np.mean([objective(shared, shares.rows_of(i)) for i in parties]))
    torch.testing.assert_close(slope, full.mean(dim=0))
    assert oracle.samples == 9 * size + 16

    for stepper in (oracle, kind(model, shares, loss, Penalty(model, 0.0, 0.0))):
        moved = points.clone()
        stepper.descend(moved, batch, 0.3)
        torch.testing.assert_close(moved, points - 0.3 * stepper.gradients(points, batch))


@pytest.mark.parametrize("classes", [2, 4])
def test_logistic_regression_agrees_with_scikit_learn(classes):
    parties = classification(classes=classes)
    features, labels = map(np.concatenate, zip(*parties, strict=True))
    peer = LogisticRegression(C=1 / (0.05 * len(labels)), tol=1e-12).fit(features, labels)
    ours = phalanx.train(
        "logistic", parties, objective={"l2": 0.05}, aggregator="mean", rounds=2000, eval_every=2000
    ).model
    np.testing.assert_allclose(ours.weight.detach(), peer.coef_, atol=1e-6)
    np.testing.assert_allclose(ours.bias.detach(), peer.intercept_, atol=1e-6)


def test_least_squares_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    features, labels = rng.normal(size=(100, 4)), 5 + rng.normal(size=100)
    peer = Ridge(alpha=0.1 * 100).fit(features, labels)
    rows, objective = (features, labels), {"name": "squared-error", "l2": 0.1}
    result = phalanx.train("linear", [rows] * 5, objective=objective, attack="ipm", test=rows)
    np.testing.assert_allclose(result.model.weight.detach()[0], peer.coef_, atol=1e-8)
    error = np.mean((peer.predict(features) - labels) ** 2)
    assert result.summary["final"]["test_mse"] == pytest.approx(error)


def test_huge_logits_give_a_finite_loss():
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, 1000.0)
    rows = np.array([[1.0], [1.0]]), np.array([0, 1])
    final = phalanx.train(model, [rows], rounds=0).summary["final"]
    assert final == pytest.approx({"loss": 500.0, "grad_norm": 0.5})
