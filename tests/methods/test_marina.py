import numpy as np
import pytest
import torch

import phalanx
from tests.problems import (
    FACTORS,
    classification,
    quadratic,
    scalar_model,
    trajectory,
    weights,
)

VERSIONS = ["byz-vr-marina", "byz-vr-marina-2"]
NEVER = 1e-15
A9A_MINIMUM = 0.48710015900128784


def fit(parties, method, rounds=30, **settings):
    settings = {"aggregator": "mean", "byzantine": 0, "objective": {"l2": 0.1}} | settings
    model = {"name": "logistic", "bias": False}
    return weights(phalanx.train(model, parties, method=method, rounds=rounds, **settings)).numpy()


def gradient(x, rows):
    features, labels = rows
    return features.T @ (1 / (1 + np.exp(-features @ x)) - labels) / len(labels) + 0.1 * x


def descent(parties, combine, lr, rounds=30):
    x = np.zeros(parties[0][0].shape[1])
    for _ in range(rounds):
        x = x - lr * combine([gradient(x, rows) for rows in parties], axis=0)
    return x


def single_rows():
    """With one row for each party, every batch is a full batch."""
    return classification(parties=5, rows=1, shift=1.0, seed=3)


@pytest.mark.parametrize(
    ("method", "factors", "expected"),
    [
        ({"name": "sgd"}, None, [-1 / 32, -35 / 256, -361 / 2048]),
        ({"name": "byz-vr-marina", "p": NEVER}, FACTORS, [-5 / 16, -19 / 32, -103 / 128]),
        ({"name": "byz-vr-marina-2", "p": NEVER}, FACTORS, [7 / 16, 13 / 32, 25 / 64]),
        (
            {"name": "br-sgdm", "momentum": 0.5, "start": "gradient"},
            None,
            [-17 / 64, -515 / 1024, -8633 / 16384],
        ),
    ],
)
def test_exact_trajectory(method, factors, expected):
    assert trajectory(method, factors) == pytest.approx(expected, abs=1e-14)


@pytest.mark.parametrize("name", VERSIONS)
def test_p_of_one_is_robust_descent_for_any_compressor(name):
    parties = classification(shift=1.0)
    method = {"name": name, "p": 1.0, "lr": 0.3}
    x = fit(parties, method, aggregator="median", compressor="rand-k")
    np.testing.assert_allclose(x, descent(parties, np.median, 0.3), atol=1e-13)


def test_versions_agree_under_the_mean():
    parties = classification(shift=1.0)
    compressor = {"name": "rand-k", "fraction": 0.5}
    runs = [
        fit(parties, {"name": name, "p": 0.2, "batch_size": 4}, compressor=compressor)
        for name in VERSIONS
    ]
    np.testing.assert_allclose(*runs, atol=1e-13)


@pytest.mark.parametrize("name", [*VERSIONS, "sgd"])
def test_full_batches_and_the_mean_give_gradient_descent(name):
    method = {"name": name, "lr": 0.2} | ({} if name == "sgd" else {"p": 0.1})
    np.testing.assert_allclose(
        fit(single_rows(), method), descent(single_rows(), np.mean, 0.2), atol=1e-13
    )


def test_only_the_second_version_is_robust_descent_on_full_batches():
    expected = descent(single_rows(), np.median, 0.2)
    first, second = (
        fit(single_rows(), {"name": name, "lr": 0.2, "p": 0.1}, aggregator="median")
        for name in VERSIONS
    )
    np.testing.assert_allclose(second, expected, atol=1e-13)
    assert np.abs(first - expected).max() > 1e-3


@pytest.mark.parametrize("name", VERSIONS)
def test_one_party_runs_page(name):
    from phalanx.core.random import Key
    from phalanx.kernels.sampling import uniform_rows

    (rows,) = classification(parties=1)
    key, zero = Key.from_seed(0), np.zeros(1, np.int64)
    x = previous = estimate = np.zeros(6)
    for round in range(30):
        if round == 0 or key.uniform("coin", round) < 0.2:
            estimate = gradient(x, rows)
        else:
            drawn = uniform_rows(key.seed("batch", round), zero, zero, zero + 40, 4)[0]
            batch = rows[0][drawn], rows[1][drawn]
            estimate = estimate + gradient(x, batch) - gradient(previous, batch)
        previous, x = x, x - 0.2 * estimate
    method = {"name": name, "lr": 0.2, "p": 0.2, "batch_size": 4}
    np.testing.assert_allclose(fit([rows], method), x, atol=1e-13)


def test_importance_sampling_is_exact_on_scaled_copies_of_one_function():
    curvatures = np.array([0.5, 1.0, 4.0, 9.0])
    rows = np.sqrt(curvatures)[:, None], np.zeros(4)
    ends = {
        sampling: phalanx.train(
            scalar_model(1.0),
            [rows],
            objective="squared-error",
            method={"lr": 0.05, "p": NEVER, "batch_size": 1, "sampling": sampling},
            rounds=10,
        ).model.weight.item()
        for sampling in ("importance", "uniform")
    }
    exact = (1 - 0.05 * curvatures.mean()) ** 10
    assert ends["importance"] == pytest.approx(exact, abs=1e-12)
    assert ends["uniform"] != pytest.approx(exact, abs=1e-3)


def test_no_momentum_is_sgd():
    parties = classification()
    momentum = fit(parties, {"name": "br-sgdm", "momentum": 0.0, "lr": 0.1})
    np.testing.assert_array_equal(momentum, fit(parties, {"name": "sgd", "lr": 0.1}))


def test_momentum_from_zero_approaches_a_constant_gradient():
    result = phalanx.train(
        scalar_model(),
        [quadratic(1, 0)],
        loss=lambda outputs, labels: 3 * outputs.mean(),
        method={"name": "br-sgdm", "lr": 1.0},
        rounds=5,
    )
    assert result.model.weight.item() == pytest.approx(-3 * sum(1 - 0.9**k for k in range(1, 6)))


def test_sgd_settles_at_its_stationary_variance():
    # Each of 200 outputs is its own copy of f = x^2 / 2 with unit gradient noise.
    noise = np.random.default_rng(0).normal(size=(500, 200))
    rows = np.ones((1000, 1)), np.concatenate([noise, -noise])
    squares = [
        weights(
            phalanx.train(
                torch.nn.Linear(1, 200, bias=False),
                [rows] * 4,
                objective="squared-error",
                method={"name": "sgd", "lr": 0.5, "batch_size": 1},
                rounds=30,
                eval_every=30,
                seed=seed,
            )
        ).square()
        for seed in range(8)
    ]
    assert torch.cat(squares).mean().item() == pytest.approx(0.5 / (4 * 1.5), rel=0.12)


def test_default_p_and_step_size():
    rows = np.full((400, 20), 0.5), np.arange(400) % 2
    for compressor, omega, p in (
        (None, 0, 32 / 400),
        ({"name": "rand-k", "fraction": 0.05}, 19, 0.05),
    ):
        model = {"name": "logistic", "bias": False}
        method = phalanx.train(model, [rows] * 5, compressor=compressor, rounds=0).settings[
            "method"
        ]
        assert method["p"] == pytest.approx(p)
        assert method["lr"] == pytest.approx(1 / (2 * (5 / 4) * (1 + omega)))


@pytest.mark.parametrize(
    ("overrides", "converges"),
    [
        ([], True),
        (["method.name=byz-vr-marina-2"], True),
        (["compressor=rand-k", "rounds=40000"], True),
        (["method.name=sgd"], False),
        (["method.name=br-sgdm"], False),
    ],
)
def test_a9a_under_attack(public_data, overrides, converges):
    data = f"data.train={public_data('libsvm/a9a.bz2')}"
    result = phalanx.run("examples/a9a.toml", [data, "eval_every=20000", *overrides])
    gap = result.summary["final"]["loss"] - A9A_MINIMUM
    assert abs(gap) < 1e-12 if converges else gap > 1e-6


@pytest.mark.parametrize(
    ("name", "minimum"),
    [("w8a.bz2", 0.39699701001436455), ("phishing.bz2", 0.533457590043638)],
)
def test_the_automatic_step_size_finds_known_minima(public_data, name, minimum):
    overrides = [
        f"data.train={public_data(f'libsvm/{name}')}",
        "method.lr=auto",
        "eval_every=20000",
    ]
    result = phalanx.run("examples/a9a.toml", overrides)
    assert result.summary["final"]["loss"] == pytest.approx(minimum, abs=1e-9)
