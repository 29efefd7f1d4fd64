"""Synchronous local steps, against closed forms on two scalar quadratics."""

import pytest

import phalanx
from phalanx.estimators.minibatch import Minibatch, Momentum
from phalanx.estimators.recursive import Storm
from phalanx.methods.local import LocalMethod
from tests.problems import quadratic, scalar_model

PARTIES = [quadratic(1, 0), quadratic(3, 4)]


def end_point(method, rounds, parties=PARTIES, **settings):
    if isinstance(method, dict):
        method = {"lr": 0.1, "batch_size": 1, **method}
    return phalanx.train(
        scalar_model(),
        parties,
        objective="squared-error",
        method=method,
        rounds=rounds,
        eval_every=rounds,
        **settings,
    ).model.weight.item()


@pytest.mark.parametrize(
    ("method", "rounds", "expected"),
    [
        ({"name": "fedavg", "local_steps": 2}, 3, 2.11395),
        ({"name": "fedgm", "local_steps": 2, "server": {"lr": 2}}, 3, 2.0346877788),
        ({"name": "fedavg", "local_steps": 2}, 60, 2.914285714),
        ({"name": "fedgm", "local_steps": 2, "server": {"lr": 2}}, 200, 2.914285714),
        ({"name": "fedavg", "local_steps": 5}, 30, 2.680532285),
        ({"name": "fedprox", "local_steps": 5, "mu": 1}, 40, 2.691780822),
        ({"name": "scaffold", "local_steps": 5}, 50, 3),
    ],
)
def test_published_values(method, rounds, expected):
    assert end_point(method, rounds) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [(Momentum(Minibatch(1), 0.9), 3.2073594555), (Storm(1, 0.1), 2.177616)],
)
def test_an_exchange_averages_the_estimate_and_not_the_previous_point(estimator, expected):
    class Averaged(LocalMethod):
        averages_estimate = True

        def estimator(self):
            return estimator

    assert end_point(Averaged(lr=0.1, local_steps=2), 3) == pytest.approx(expected, abs=1e-9)
