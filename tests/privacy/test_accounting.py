import math

import pytest
from scipy import stats

import phalanx
from phalanx.privacy import accounting
from phalanx.privacy.mechanism import UNPROTECTED, Mechanism
from tests.private_runs import DECLARED
from tests.problems import classification


def opacus_epsilon(rate, noise, steps, delta):
    accountant = pytest.importorskip("opacus.accountants").PRVAccountant()
    accountant.history = [(noise, rate, steps)]
    return accountant.get_epsilon(delta)


@pytest.mark.filterwarnings("ignore:Optimal order")
@pytest.mark.parametrize(
    ("rate", "noise", "steps", "delta"),
    [(0.03, 1.5, 1000, 1e-5), (0.005, 0.8, 777, 1e-6), (0.25, 6.0, 50, 1e-5), (0.1, 0.9, 99, 1e-4)],
)
def test_epsilon_agrees_with_opacus(rate, noise, steps, delta):
    ours = accounting.epsilon({Mechanism(rate, noise): steps}, delta)
    assert ours == pytest.approx(opacus_epsilon(rate, noise, steps, delta), rel=0.02)


@pytest.mark.parametrize(("method", "steps"), [("br-sgdm", 40), ("fedavg", 400)])
def test_a_run_reports_what_opacus_does_for_its_settings(method, steps):
    result = phalanx.train(
        "logistic",
        classification(rows=300),
        data=DECLARED,
        method=method,
        rounds=40,
        eval_every=20,
        privacy={"epsilon": 3.0},
    )
    terms, spent = result.summary["privacy"], result.metrics["epsilon"]
    theirs = opacus_epsilon(terms["sampling_rate"], terms["noise_multiplier"], steps, 1e-5)
    assert spent.iloc[-1] == pytest.approx(theirs, rel=0.02)
    assert 0 < spent[0] < spent[1] < 2.98 < spent[2] <= 3


def test_releases_without_sampling_meet_the_closed_form():
    """Balle and Wang (2018), theorem 8."""
    epsilon = accounting.epsilon({Mechanism(1.0, 10.0): 16, Mechanism(1.0, 5.0): 5}, 1e-5)
    mu = math.sqrt(16 / 100 + 5 / 25)
    delta = stats.norm.cdf(mu / 2 - epsilon / mu)
    delta -= math.exp(epsilon) * stats.norm.cdf(-mu / 2 - epsilon / mu)
    assert delta == pytest.approx(1e-5, rel=1e-4)


@pytest.mark.parametrize(("rate", "steps", "budget"), [(0.02, 300, 1), (1.0, 50, 8), (0.5, 3, 0.1)])
def test_calibration_spends_the_budget_and_no_more(rate, steps, budget):
    spent = {Mechanism(1.0, 400.0): 1}
    noise = accounting.calibrate(rate, steps, spent, budget, 1e-5)
    total = accounting.epsilon({**spent, Mechanism(rate, noise): steps}, 1e-5)
    assert 0.99 * budget < total <= budget
    allowed = accounting.most_steps(Mechanism(rate, noise), spent, budget, 1e-5, cap=10_000)
    assert steps <= allowed <= 1.01 * steps
    assert accounting.epsilon({**spent, Mechanism(rate, noise): allowed + 1}, 1e-5) > budget


def test_nothing_costs_nothing_and_no_noise_costs_everything():
    assert accounting.epsilon({Mechanism(0.1, 1.0): 0}, 1e-5) == 0
    assert accounting.epsilon({Mechanism(0.1, 1.0): 1, UNPROTECTED: 1}, 1e-5) == math.inf
