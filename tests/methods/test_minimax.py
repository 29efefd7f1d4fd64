import numpy as np
import pytest
import torch

import phalanx
from phalanx import InputError
from phalanx.experiment.schema import Experiment
from phalanx.objectives import Minimax, onto_simplex
from tests.nested import SADDLE, ByHand, QuadraticSaddle, Scalar, final_point, set_up
from tests.problems import classification, weights

METHODS = [
    *("local-sgda", "local-sgda-plus", "fedsgda-plus", "momentum-local-sgda", "fedsgda-m"),
    *("coda-plus", "codasca", "d-coda"),
]


def solve(name, lr, local_steps, rounds, objective=ByHand, **method):
    method = {"name": name, "lr": lr, "dual_lr": lr, "local_steps": local_steps, **method}
    return final_point(SADDLE, model=Scalar(), objective=objective(), method=method, rounds=rounds)


@pytest.mark.parametrize("objective", [QuadraticSaddle, ByHand])
@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("local-sgda", {}, (0.941226, -0.2301)),
        ("fedsgda-m", {"momentum": 0}, (0.941226, -0.2301)),
        ("local-sgda-plus", {"snapshot_every": 2}, (0.95631, -0.267045)),
        ("fedsgda-plus", {"snapshot_every": 2, "server": {"lr": 1.5}}, (1.37422125, -0.202314375)),
        ("fedsgda-m", {"momentum": 0.9}, (0.983625, -0.184857)),
        ("fedsgda-m", {"dual_momentum": 0.9, "first_batch_size": 9}, (0.983625, -0.184857)),
        ("momentum-local-sgda", {"momentum": 0.9}, (1.146861106, -0.494475983)),
    ],
)
def test_three_exchanges(name, settings, expected, objective):
    np.testing.assert_allclose(solve(name, 0.1, 2, 3, objective, **settings), expected, atol=1e-9)


def by_the_paper(alpha, beta, average_previous=False):
    """FedSGDA-M as a plain loop: six steps, with an exchange after every second."""
    a, b, c, p, q = np.concatenate([rows for rows, _ in SADDLE]).T

    def gradient(z):
        return np.array([a * z[0] + b * z[1] + p, b * z[0] - c * z[1] - q])

    z = previous = np.zeros((2, 2))
    u = gradient(z)
    for step in range(1, 7):
        u = gradient(z) + (1 - np.array([[alpha], [beta]])) * (u - gradient(previous))
        previous, z = z, z + np.array([[-0.1], [0.1]]) * u
        if step % 2 == 0:
            z, u = (v.mean(axis=1, keepdims=True).repeat(2, axis=1) for v in (z, u))
            previous = previous.mean(axis=1, keepdims=True) if average_previous else previous
    return z[:, 0]


def test_each_block_has_its_own_momentum_and_the_previous_point_is_never_averaged():
    np.testing.assert_allclose(by_the_paper(0.1, 0.1, True), (0.881826, -0.289014), atol=1e-9)
    found = solve("fedsgda-m", 0.1, 2, 3, momentum=0.9, dual_momentum=0.4)
    np.testing.assert_allclose(found, by_the_paper(0.1, 0.6))


def test_each_block_has_its_own_server_step():
    plain = solve("fedsgda-plus", 0.1, 2, 1)
    found = solve("fedsgda-plus", 0.1, 2, 1, server={"lr": 1.5}, dual_server_lr=0.5)
    np.testing.assert_allclose(found, plain * [1.5, 0.5])


def test_storm_tracks_the_mean_gradient_exactly():
    method = {"name": "fedsgda-m", "lr": 0.1, "dual_lr": 0.1, "local_steps": 2}
    training = set_up(SADDLE, model=Scalar(), objective=ByHand(), method=method, rounds=3)
    training.run()
    site = training.runner.site
    previous = site.memory.snapshot()["values/previous"]
    exact = site.oracle.gradients(previous, site.oracle.draw(np.arange(2), 1, 0))
    torch.testing.assert_close(training.coordinator.state["estimate"], exact.mean(dim=0))


@pytest.mark.parametrize(
    ("name", "settings"),
    [("fedsgda-m", {}), ("fedsgda-plus", {"snapshot_every": 5, "server": {"lr": 1.5}})],
)
def test_one_local_step_reaches_the_saddle(name, settings):
    np.testing.assert_allclose(solve(name, 0.05, 1, 2000, **settings), (5 / 3, 1 / 3), atol=1e-8)


@pytest.mark.parametrize(("alpha", "x"), [(1, 1.573647), (0.1, 1.633561), (0.01, 1.662647)])
def test_variance_reduction_shrinks_local_drift(alpha, x):
    assert solve("fedsgda-m", 0.02, 10, 300, momentum=1 - alpha)[0] == pytest.approx(x, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "expected"), [("codasca", (5 / 3, 1 / 3)), ("coda-plus", (1.572793, 0.317239))]
)
def test_only_control_variates_remove_drift(name, expected):
    found = solve(name, 0.02, 10, 800, proximal=0.5, stage_rounds=50, stage_decay=1)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_each_stage_divides_the_step_sizes():
    x, y = solve("local-sgda", 0.3, 1, 1)
    found = solve("coda-plus", 0.3, 1, 2, stage_rounds=1, proximal=5)
    np.testing.assert_allclose(found, (x - 0.1 * (x + y - 2), y + 0.1 * (x - 2 * y - 1)))


class WorseOfTwo(Minimax):
    def dual(self, shape):
        return torch.zeros(2)

    def value(self, model, dual, batch):
        return dual[0] * (model.x - 1) ** 2 + dual[1] * 4 * (model.x + 1) ** 2

    def project(self, dual):
        return onto_simplex(dual)


def test_projection_finds_the_worst_case_where_rescaling_would_not():
    method = {"name": "local-sgda", "lr": 0.02, "dual_lr": 0.005, "local_steps": 100}
    found = final_point(SADDLE[:1], model=Scalar(), objective=WorseOfTwo(), method=method, rounds=5)
    np.testing.assert_allclose(found, (-1 / 3, 2 / 3, 1 / 3), atol=1e-4)


def test_a_long_server_step_stays_feasible():
    method = {"lr": 0.02, "dual_lr": 0.5, "server": {"lr": 3}, "name": "fedsgda-plus"}
    found = final_point(SADDLE, model=Scalar(), objective=WorseOfTwo(), method=method, rounds=1)
    assert found[1:].min() >= 0
    assert found[1:].sum() == pytest.approx(1)


def test_a_users_objective_needs_no_step_sizes():
    found = final_point(
        SADDLE, model=Scalar(), objective=QuadraticSaddle(), method={"local_steps": 1}, rounds=100
    )
    np.testing.assert_allclose(found, (5 / 3, 1 / 3), atol=0.01)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_ranks_well_under_attack_with_default_settings(method):
    *parties, test = classification(8, 300)
    result = phalanx.train(
        "logistic",
        parties,
        method=method,
        attack="ipm",
        byzantine=1,
        test=test,
        rounds=100 if method == "d-coda" else 15,
        eval_every=100,
    )
    assert result.history[-1]["test_auroc"] > 0.75
    assert result.summary["within_guarantee"]


@pytest.mark.parametrize("method", ["fedsgda-plus", "fedsgda-m", "codasca"])
def test_a_resumed_run_gives_the_same_bits(method, tmp_path, monkeypatch):
    monkeypatch.setattr("phalanx.report.run.render_run", lambda path: "")
    extra = {"fedsgda-plus": {"snapshot_every": 3}, "codasca": {"stage_rounds": 3}}.get(method, {})
    parties = classification(classes=3)
    settings = {"method": {"name": method, "cohort": 3, **extra}, "objective": "worst-class"}
    whole = phalanx.train("mlp", parties, rounds=4, **settings)
    phalanx.train("mlp", parties, rounds=2, out=tmp_path, **settings)
    rest = phalanx.train("mlp", parties, rounds=4, out=tmp_path, resume=True, **settings)
    assert torch.equal(weights(whole), weights(rest))


@pytest.mark.parametrize(
    ("method", "objective", "cause"),
    [
        ("fedsgda-m", "cross-entropy", "needs an objective with a maximised block; set objective"),
        ("d-coda", "auprc", "needs an objective with a maximised block"),
        ("fedavg", "worst-class", "worst-class needs a minimax method.*fedsgda-plus"),
        ("byz-vr-marina", "auprc", "needs exact gradients"),
        ({"name": "fedsgda-m", "dual_lr": 0.1}, "adversarial", "method.dual_lr does not apply"),
        (None, {"name": "adversarial", "cost": 1}, "objective.cost does not apply"),
    ],
)
def test_pairs_that_cannot_work_are_refused(method, objective, cause):
    with pytest.raises(InputError, match=cause):
        Experiment.make({"method": method, "objective": objective})
