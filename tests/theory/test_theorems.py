import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import sparse, stats
from torch import nn

import phalanx
from phalanx.aggregators import Aggregator
from phalanx.aggregators.defence import Defence
from phalanx.core.facts import Facts
from phalanx.core.random import Key
from phalanx.theory import theorems
from phalanx.theory.cohorts import honest_cohorts
from phalanx.theory.constants import Constants, measure_constants
from phalanx.theory.robustness import c_delta
from tests.methods.test_robust import HALF, LINEAR, play, replicated, training_of
from tests.problems import classification

# L = 1, Lg = 0.5, Ll = 2.
KNOWN = Constants(True, False, 10, 1.0, 1.5, 2.0, 3.0, 0.25, 4.0, 0.01, 1.0)
SETTING = theorems.Setting(KNOWN, honest=4, c_delta=0.2, omega=3.0)


def constants_of(training, importance=False):
    oracle, parties = training.runner.site.oracle, training.runner.honest
    measured = measure_constants(oracle, training.coordinator.state["point"], parties)
    facts = training.agreement.facts
    return Constants.of(replace(facts, measured=facts.measured | measured), importance)


def test_the_worked_example():
    bounds = theorems.MarinaBounds(SETTING, p=0.25, batch_size=4)
    assert bounds.variance == pytest.approx(478.2375)
    assert bounds.nonconvex_lr == pytest.approx(0.0437280011, abs=1e-10)
    assert bounds.pl_lr == pytest.approx(0.0313215207, abs=1e-10)
    assert bounds.pl_floor(1.0) == pytest.approx(24 * 0.2 / (0.25 * 0.01))
    assert replace(bounds, p=1.0).nonconvex_lr == 1.0


def test_round_counts_are_the_first_that_meet_the_target():
    bounds = theorems.MarinaBounds(SETTING, p=0.25, batch_size=4)
    for rounds, excess in [
        (bounds.pl_rounds, bounds.pl_excess),
        (bounds.nonconvex_rounds, bounds.nonconvex_excess),
    ]:
        needed = rounds(1e-3, 2.0, 0.5)
        assert excess(needed, 2.0, 0.5) <= 1e-3 < excess(needed - 1, 2.0, 0.5)


def test_the_second_version_agrees_with_its_authors_special_case():
    known = replace(KNOWN, local_variance=0.0, global_variance=1.5**2 - 1)
    eta = 3**2 * 1.5**2 * (1 / 2 + math.sqrt(1.6)) ** 2
    lr = theorems.marina_2_lr(replace(SETTING, constants=known), p=1 / 4, batch_size=1)
    assert lr == pytest.approx(1 / (1 + math.sqrt(eta)))


def test_cohort_chances_are_hypergeometric():
    assert honest_cohorts(20, 5, 1, 0) == pytest.approx((15 / 20, 1 / 15))
    law, held = stats.hypergeom(1000, 900, 30), np.arange(26, 31)
    chance = law.pmf(held).sum()
    expected = chance, law.pmf(held) @ held / chance / 900
    assert honest_cohorts(1000, 100, 30, 4) == pytest.approx(expected)


@pytest.mark.parametrize(
    "rule",
    [
        {"name": "median", "bucket_size": 2},
        {"name": "geometric-median"},
        {"name": "trimmed-mean", "pre": ["nnm"]},
        {"name": "krum", "extra_neighbour": True},
    ],
)
def test_no_attack_exceeds_c_delta(rule):
    rule, rng = Aggregator.make(rule), np.random.default_rng(0)
    defence = Defence(rule, 2, Key.from_seed(0))
    for shift in (1.0, 3.0, 1e6):
        errors = []
        for round in range(50):
            vectors = rng.normal(size=(11, 3))
            vectors[9:] = shift
            aggregate = defence.aggregate(torch.from_numpy(vectors), round).numpy()
            errors.append(np.sum((aggregate - vectors[:9].mean(axis=0)) ** 2))
        assert 0 < np.mean(errors) <= c_delta(rule, 11, 2) * 2 * 3


@pytest.mark.parametrize("wide", [False, True])
def test_least_squares_constants_are_its_eigenvalues(wide):
    rng = np.random.default_rng(0)
    x = sparse.random_array((60, 600), density=0.05, rng=rng) if wide else rng.normal(size=(60, 4))
    objective = {"name": "squared-error", "l2": 0.1}
    known = constants_of(training_of([(x, rng.normal(size=60))] * 3, objective=objective))
    x = x.toarray() if wide else x
    values, squares = np.linalg.eigvalsh(x.T @ x / 60) + 0.1, (x * x).sum(axis=1)
    assert (known.convexity, known.smoothness) == pytest.approx((values[0], values[-1]))
    assert known.largest_smoothness == pytest.approx(squares.max() + 0.1)
    assert known.local_variance == pytest.approx(
        np.linalg.norm(x * squares[:, None] ** 0.5, 2) ** 2 / 60
    )
    assert known.exact
    assert known.global_variance == known.heterogeneity == 0


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("importance", [False, True])
def test_the_defining_inequalities_hold_at_random_points(classes, importance):
    parties = classification(3, classes=classes, shift=1.0)
    training = training_of(parties, model="logistic", objective={"l2": 0.1, "nonconvex": 0.05})
    known, oracle = constants_of(training, importance), training.runner.site.oracle
    everyone, rng, tightest = np.arange(3), torch.Generator().manual_seed(0), 0.0
    for scale in [0.01, 0.1, 1.0, 10.0] * 3:
        x, y = scale * torch.randn(2, training.coordinator.size, generator=rng).double()
        here = oracle.full_gradients(x, everyone, 0)
        change, distance = here - oracle.full_gradients(y, everyone, 0), (x - y).square().sum()
        draws = [
            oracle.differences(x, y, oracle.draw(everyone, 1, s, importance)) for s in range(200)
        ]
        ratios = [
            change.mean(0).square().sum() / distance / known.smoothness**2,
            change.var(0, correction=0).sum() / distance / known.global_variance,
            (torch.stack(draws) - change).square().sum(2).mean() / distance / known.local_variance,
            here.var(0, correction=0).sum() / known.heterogeneity,
        ]
        assert max(ratios) <= 1
        tightest = max(tightest, min(ratios[:3]))
    assert tightest > 0.005
    assert known.convexity == 0


def test_estimates_find_the_curvature_of_a_hidden_linear_model():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 3)) * [3, 1, 1]
    model = nn.Sequential(nn.Linear(3, 1, bias=False), nn.Identity())
    known = constants_of(training_of([(x, x[:, 0])], model=model, objective="squared-error"))
    assert not known.exact
    assert known.smoothness == pytest.approx(np.linalg.eigvalsh(x.T @ x / 400)[-1], rel=0.25)


def test_one_liar_cannot_stall_the_step_size():
    names = "party_smoothness curvature squared_gradient rows row_squares row_largest noise"
    measured = {name: np.array([1.0, 1, 1, 1, 1e300]) for name in names.split()}
    measured |= {name: np.ones(5) for name in ("signature", "exact", "convexity")}
    assert Constants.of(Facts(measured, 1, 5, 3, 10)).smoothness < 25


def quadratics(apart):
    """Five parties' least squares with unit rows, their mean objective, and its gradient."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(8, 2))
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    y = x @ [2.0, -1.0] + rng.normal(size=8)
    labels = [y + apart * rng.normal(size=8) for _ in range(4)]
    hessian, slopes = x.T @ x / 8 + 0.5 * np.eye(2), np.array([x.T @ y / 8 for y in labels])
    # Equal Hessians make the heterogeneity the same at every point.
    zeta2 = slopes.var(axis=0).sum()
    return [(x, y) for y in labels], hessian, np.linalg.solve(hessian, slopes.mean(0)), zeta2


@pytest.mark.parametrize("apart", [0.0, 0.05])
@pytest.mark.parametrize(("attack", "compressor"), [("alie", HALF), ("ipm", None)])
def test_the_error_stays_under_both_bounds(apart, attack, compressor):
    parties, hessian, best, zeta2 = quadratics(apart)
    table = {
        "objective": {"name": "squared-error", "l2": 0.5},
        "parties": {"count": 5, "byzantine": 1},
        "aggregator": {"name": "trimmed-mean", "bucket_size": 1},
        "attack": attack,
        "compressor": compressor,
    }
    asked = {"name": "byz-vr-marina", "lr": "theory", "batch_size": 4}
    probe = training_of(parties, method=asked, **table)
    method = probe.experiment.method
    setting = method.setting(probe.experiment, probe.agreement.facts)
    bounds, gap = theorems.MarinaBounds(setting, method.p, 4), best @ hessian @ best / 2
    assert method.lr == bounds.pl_lr

    def errors(lr):
        """`[seeds, rounds + 1, 2]`: the iterates' distances from the minimiser."""
        runs = (
            training_of(parties, method=method.replace(lr=lr), seed=s, **table) for s in range(4)
        )
        return (
            np.array(
                [[np.zeros(2)] + [play(run)["point"].numpy() for _ in range(400)] for run in runs]
            )
            - best
        )

    away = errors(bounds.pl_lr)
    gaps = (away @ hessian * away).sum(axis=2).mean(axis=0) / 2
    limits = [bounds.pl_excess(k, gap, zeta2) + bounds.pl_floor(zeta2) for k in range(401)]
    assert np.all(gaps <= np.array(limits) + 1e-15)
    assert limits[-1] < gap / 2

    squares = np.square(errors(bounds.nonconvex_lr) @ hessian).sum(axis=2).mean(axis=0)
    floor = bounds.nonconvex_floor(zeta2)
    limits = [bounds.nonconvex_excess(k, gap, zeta2) + floor for k in range(401)]
    assert np.all(squares.cumsum() / np.arange(1, 402) <= limits)
    assert limits[-1] < squares[0] / 2


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("byz-vr-marina", {"compressor": HALF}),
        ("byz-vr-marina-2", {"compressor": HALF}),
        ("byz-dasha-page", {"compressor": HALF}),
        ("byz-ef21", {"compressor": {"name": "top-k", "fraction": 0.5}}),
        ("byz-vr-marina-pp", {}),
        ("byrd-saga", {"aggregator": {"bucket_size": 1}}),
        ("page", {"attack": None}),
        ("vr-marina", {"attack": None, "compressor": HALF}),
    ],
)
def test_each_theoretical_step_size_descends_on_a_nonconvex_loss(name, table):
    table = {"attack": "alie", "objective": {"l2": 0.1, "nonconvex": 0.15}} | table
    method = {"name": name, "lr": "theory"}
    result = phalanx.train(LINEAR, replicated(), method=method, rounds=100, eval_every=20, **table)
    assert np.all(np.diff([row["loss"] for row in result.history]) < 1e-15)
    assert result.history[-1]["loss"] < result.history[0]["loss"]
    assert 0 < result.settings["method"]["lr"] < 1 / 0.4


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"method": {"name": "br-sgdm", "lr": "theory"}}, "one of .*byz-vr-marina"),
        ({"method": {"lr": "theory"}, "aggregator": "centered-clipping"}, "known robustness"),
        ({"method": {"name": "byrd-saga", "lr": "theory"}, "aggregator": "median"}, "is for geom"),
        ({"method": {"name": "byrd-saga", "lr": "theory"}}, "objective.l2"),
    ],
)
def test_theory_is_refused_where_there_is_none(table, message):
    with pytest.raises(phalanx.InputError, match=message):
        phalanx.train(LINEAR, replicated(), **table)


def test_advice_on_a9a(public_data):
    data = f"data.train={public_data('libsvm/a9a.bz2')}"
    advice = phalanx.advise("examples/a9a.toml", [data])
    known = advice.constants
    assert (known.smoothness, known.largest_smoothness) == pytest.approx((0.1232, 0.26), abs=1e-4)
    assert known.local_variance == pytest.approx(0.0283, abs=1e-4)
    assert advice.theory_lr == advice.linear_rate.lr == pytest.approx(1.9e-3, rel=0.03)
    assert (advice.c_delta, advice.largest_bucket, advice.most_tolerated) == (6.375, 2, 2)
    assert advice.bytes_up == advice.bytes_down == 5 * 123 * 8


def test_the_command_labels_estimates_and_explains_gaps(command):
    exact = command("advise", "data.train=builtin:iris", "objective.l2=0.1", "model.bias=false")
    assert "computed from the data" in exact.stdout
    assert "Linear rate: at step size" in exact.stdout
    assert "ESTIMATED" in command("advise", "data.train=builtin:iris", "model=mlp").stdout
    other = command("advise", "data.train=builtin:iris", "aggregator=meamed", "--json")
    assert "known robustness constant" in json.loads(other.stdout)["obstacle"]
    assert command("advise", "data.train=builtin:iris", "--target", "0").returncode == 2


@pytest.mark.parametrize("method", ["btard-sgd", "byz-ef21", "d-psgd", "fedavg"])
def test_other_protocols_get_advice_too(method):
    data = {"train": "builtin:iris", "split": "replicate", "scale": "standard"}
    advice = phalanx.advise({"data": data, "method": method})
    assert advice.bytes_up >= 4 * 15 * 8
    assert advice.constants.same_data
