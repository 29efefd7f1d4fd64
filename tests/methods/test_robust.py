"""The methods of Byz-VR-MARINA's comparison table, and its successors."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

import phalanx
from phalanx.attacks import Attack
from phalanx.compressors import Dense
from phalanx.core.parts import Trait
from phalanx.core.random import Key
from phalanx.data.arrays import from_python
from phalanx.data.read import Loaded
from phalanx.experiment.schema import Experiment
from phalanx.experiment.simulate import prepare
from phalanx.experiment.training import Options
from phalanx.kernels.sampling import uniform_rows
from phalanx.protocols.drawn import adopt_drawn, keep_drawn
from phalanx.protocols.evaluation.surveys import evaluate
from tests.methods.test_marina import NEVER, descent, fit, gradient, single_rows
from tests.problems import FACTORS, classification, quadratic, scalar_model, trajectory, weights

HALF = {"name": "rand-k", "fraction": 0.5}
LINEAR = {"name": "logistic", "bias": False}
DESCENT = [-1 / 32, -35 / 256, -361 / 2048]
SHIFTED = {"shift_rate": 0.5, "start": "gradient"}


class Largest(Dense):
    """Top-1, written out."""

    def compress(self, vectors, seed, parties):
        return {"values": vectors * nn.functional.one_hot(vectors.abs().argmax(1), 6)}

    def variance(self, size):
        return 1 - 1 / size

    def offers(self):
        return frozenset()


class NotANumber(Attack):
    trains = True

    def forge(self, view):
        return view.own * torch.nan


class Huge(Attack):
    trains = True

    def forge(self, view):
        return view.own * 1e6


def training_of(parties, /, **table):
    """A run that is set up, so that a test can play its rounds and look inside."""
    table = {"model": LINEAR, "objective": {"l2": 0.1}, "parties": {"count": len(parties)}} | table
    sources = [from_python(rows, "party") for rows in parties]
    return prepare(Experiment.make(table), Loaded(sources, []), Options())


def play(training, rounds=1):
    for _ in range(rounds):
        training.agreement.protocol.round(training.coordinator)
        training.coordinator.round += 1
    return training.coordinator.state


def lose_replies(training, chance=0.5):
    """From round 0 on, one random party's reply often never arrives."""
    exchange, rng = training.runner.exchange, np.random.default_rng(1)

    def lossy(request):
        replies = exchange(request)
        if request.round == 0 or rng.random() < chance:
            replies = replies.without(rng.integers(len(replies.parties), size=1))
            replies.faulty = 0
        return replies

    training.runner.exchange = lossy


def batch_of(round, size, rows=40):
    zero = np.zeros(1, np.int64)
    return uniform_rows(Key.from_seed(0).seed("batch", round), zero, zero, zero + rows, size)[0]


@pytest.mark.parametrize(
    ("method", "factors", "expected"),
    [
        ({"name": "br-mvr"}, None, DESCENT),
        ({"name": "byrd-saga"}, None, DESCENT),
        ({"name": "byrd-svrg", "period": 100}, None, DESCENT),
        (
            {"name": "byz-dasha-page", "p": NEVER, "correction": 1 / 3},
            FACTORS,
            [7 / 16, 3 / 16, -5 / 64],
        ),
        ({"name": "br-diana", **SHIFTED}, FACTORS, [7 / 16, -1 / 32, -43 / 128]),
        ({"name": "broadcast", **SHIFTED}, FACTORS, [7 / 16, -1 / 32, -43 / 128]),
        ({"name": "byz-ef21"}, [(0.5,) * 3] * 3, [-17 / 64, -515 / 1024, -8633 / 16384]),
        (
            {"name": "byz-vr-marina-pp", "p": NEVER, "cohort": 4, "clip": 3.0},
            FACTORS,
            [-5 / 16, -85 / 128, -475 / 512],
        ),
    ],
)
def test_exact_trajectory(method, factors, expected):
    assert trajectory(method, factors) == pytest.approx(expected, abs=1e-13)


@pytest.mark.parametrize(
    ("method", "same", "compressor"),
    [
        ({"name": "br-mvr", "momentum": 0.0}, {"name": "sgd"}, None),
        ({"name": "br-csgd"}, {"name": "sgd"}, None),
        ({"name": "br-csaga"}, {"name": "byrd-saga"}, None),
        ({"name": "saga"}, {"name": "byrd-saga"}, None),
        ({"name": "broadcast", "shift_rate": 0.3}, {"name": "byrd-saga"}, None),
        ({"name": "br-diana", "shift_rate": 0.3}, {"name": "sgd"}, None),
        ({"name": "broadcast", "shift_rate": 0.0}, {"name": "br-csaga"}, HALF),
        ({"name": "br-diana", "shift_rate": 0.0}, {"name": "br-csgd"}, HALF),
        (
            {"name": "byz-dasha-page", "p": 0.2, "correction": 0.3},
            {"name": "byz-vr-marina-2", "p": 0.2},
            None,
        ),
        ({"name": "byz-ef21-bc", "downlink": "none"}, {"name": "byz-ef21"}, HALF),
        (
            {"name": "byz-vr-marina-pp", "p": 0.2, "cohort": 5, "clip": 1e100},
            {"name": "byz-vr-marina", "p": 0.2},
            HALF,
        ),
        ({"name": "vr-marina", "p": 0.2}, {"name": "byz-vr-marina", "p": 0.2}, HALF),
        ({"name": "geom-sarah", "period": 5}, {"name": "page", "p": 0.2}, None),
    ],
)
def test_one_method_reduces_to_another(method, same, compressor):
    parties, shared = classification(shift=1.0), {"lr": 0.1, "batch_size": 4}
    settings = {"aggregator": "median", "byzantine": 1, "attack": "alie", "compressor": compressor}
    first, second = (fit(parties, m | shared, **settings) for m in (method, same))
    np.testing.assert_allclose(first, second, atol=1e-12)
    assert np.abs(first).max() > 0.1


@pytest.mark.parametrize(
    ("method", "parties"),
    [
        ({"name": "br-mvr", "momentum": 0.7}, single_rows()),
        ({"name": "byrd-saga"}, single_rows()),
        ({"name": "byrd-svrg", "period": 1}, classification(shift=1.0)),
        ({"name": "byrd-svrg", "period": 1, "loopless": True}, classification(shift=1.0)),
        ({"name": "byz-ef21"}, classification(shift=1.0)),
        ({"name": "sarah", "period": 1}, classification(shift=1.0)),
        ({"name": "page", "p": 1.0}, classification(shift=1.0)),
    ],
)
def test_reduces_to_robust_descent(method, parties):
    x = fit(parties, method | {"lr": 0.2}, aggregator="median")
    np.testing.assert_allclose(x, descent(parties, np.median, 0.2), atol=1e-13)


def test_mvr_without_forgetting_is_sarah_without_restarts():
    rows = np.ones((20, 1)), np.linspace(-1, 1, 20)
    (mvr, sarah) = (
        training_of(
            [rows], objective="squared-error", method={"lr": 0.1, "batch_size": 2, **method}
        )
        for method in ({"name": "br-mvr", "momentum": 1 - 1e-15}, {"name": "sarah", "period": 99})
    )
    for training in (mvr, sarah):
        training.coordinator.state["point"] = torch.ones(1).double()
        play(training)
    mvr.runner.site.memory.restore(sarah.runner.site.memory.snapshot())
    mvr.coordinator.state["point"] = sarah.coordinator.state["point"]
    torch.testing.assert_close(play(mvr, 20)["point"], play(sarah, 20)["point"])


@pytest.mark.parametrize("name", ["sarah", "geom-sarah", "page", "byrd-svrg"])
def test_a_shared_hessian_makes_the_estimate_exact(name):
    rows = np.ones((50, 1)), np.random.default_rng(0).normal(size=50)
    method = {"name": name, "lr": 0.1, "batch_size": 2}
    result = phalanx.train(
        scalar_model(3.0), [rows], objective="squared-error", method=method, rounds=40
    )
    centre = rows[1].mean()
    assert result.model.weight.item() == pytest.approx(centre + (3 - centre) * 0.9**40, abs=1e-13)


def test_saga_follows_its_definition_when_rows_repeat():
    ((features, labels),) = parties = classification(parties=1)
    x = np.zeros(6)

    def of_rows(x):
        return features * (1 / (1 + np.exp(-features @ x)) - labels)[:, None]

    table = of_rows(x)
    for round in range(30):
        drawn, fresh = batch_of(round, 16), of_rows(x)
        x = x - 0.2 * ((fresh - table)[drawn].mean(axis=0) + table.mean(axis=0) + 0.1 * x)
        table[drawn] = fresh[drawn]
    actual = fit(parties, {"name": "saga", "lr": 0.2, "batch_size": 16})
    np.testing.assert_allclose(actual, x, atol=1e-13)


@pytest.mark.parametrize("name", ["byrd-svrg", "sarah"])
def test_periodic_methods_follow_their_definitions(name):
    (rows,) = classification(parties=1)
    x = anchor = estimate = exact = np.zeros(6)
    for round in range(30):
        batch = tuple(column[batch_of(round, 4)] for column in rows)
        if round % 7 == 0:
            anchor, estimate = x, gradient(x, rows)
            exact = estimate
        else:
            estimate = exact + gradient(x, batch) - gradient(anchor, batch)
        if name == "sarah":
            anchor, exact = x, estimate
        x = x - 0.2 * estimate
    method = {"name": name, "lr": 0.2, "period": 7, "batch_size": 4}
    np.testing.assert_allclose(fit([rows], method), x, atol=1e-13)


class Opaque(nn.Module):
    """Hides a model's structure, so that only whole gradients can be stored."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, rows):
        return self.inner(rows)


@pytest.mark.parametrize(("hidden", "width"), [(False, 3), (True, 5 + 5 + 3)])
def test_compact_tables_give_the_same_run_as_whole_gradients(hidden, width):
    torch.manual_seed(0)
    model = (
        nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)) if hidden else nn.Linear(6, 3)
    )
    parties, method = classification(3, classes=3), {"name": "saga", "lr": 0.2, "batch_size": 8}
    compact, whole = (
        training_of(parties, model=m, method=method, objective={}, dtype="float64")
        for m in (model, Opaque(model))
    )
    torch.testing.assert_close(play(compact, 8)["point"], play(whole, 8)["point"])
    assert compact.runner.site.memory.tables["saga/entries"].shape == (120, width)
    tables = whole.runner.site.memory.tables
    torch.testing.assert_close(tables["saga/entries"].view(3, 40, -1).mean(1), tables["saga/means"])


def test_a_table_that_will_not_fit_is_refused():
    rows = np.zeros((3000, 1, 28, 28), np.float32), np.arange(3000) % 10
    with pytest.raises(phalanx.InputError, match=r"431,080 numbers .* 4\.82 GiB.*byrd-svrg"):
        phalanx.train("cnn", [rows], method="byrd-saga")


def test_saga_refuses_batch_normalisation():
    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    with pytest.raises(phalanx.InputError, match="batch normalisation"):
        phalanx.train(model, classification(), method="broadcast")


@pytest.mark.parametrize("name", ["br-csgd", "br-csaga", "br-diana", "broadcast", "byz-dasha-page"])
def test_a_biased_compressor_is_refused(name):
    with pytest.raises(phalanx.InputError, match=Trait.UNBIASED_COMPRESSOR.value):
        fit(classification(), name, compressor=Largest())


def frozen(method, compressor, copies=2000):
    """Many parties with one row, at a point that does not move, and that row's gradient."""
    rows = single_rows()[0][0], np.ones(1)
    table = {"method": method | {"lr": 1e-300}, "compressor": compressor, "aggregator": "mean"}
    training = training_of([rows] * copies, objective="squared-error", **table)
    return training, torch.from_numpy(-rows[0][0])


def test_shifts_close_on_a_fixed_gradient_at_the_rate_of_rand_k():
    training, target = frozen({"name": "br-diana"}, HALF)
    for round in range(1, 4):
        error = (play(training)["mirror"] - target).square().sum(dim=1).mean()
        assert error / target.square().sum() == pytest.approx(0.5**round, rel=0.1)


def test_dasha_forgets_an_error_at_its_rate():
    training, target = frozen({"name": "byz-dasha-page", "correction": 0.25, "p": NEVER}, HALF)
    state, memory = play(training), training.runner.site.memory
    state["mirror"] = state["mirror"] + 1
    memory.restore(memory.snapshot() | {"values/shift": state["mirror"]})
    assert (play(training, 2)["mirror"] - target).mean().item() == pytest.approx(0.75**2, rel=0.03)


def test_top_k_makes_ef21_exact_after_a_pass_over_the_coordinates():
    training, target = frozen({"name": "byz-ef21"}, Largest(), copies=1)
    training.coordinator.round = 1  # past the dense start, with the vector still zero
    assert not torch.equal(play(training, 5)["mirror"][0], target)
    torch.testing.assert_close(play(training)["mirror"][0], target, rtol=1e-14, atol=0)


def test_a_compressed_downlink_follows_its_definition_and_saves_bytes():
    parties, top = classification(3, shift=1.0), lambda v: v * (abs(v) == abs(v).max())
    x = w = np.zeros(6)
    sent = [gradient(x, rows) for rows in parties]
    for _ in range(30):
        x = x - 0.05 * np.median(sent, axis=0)
        w = w + top(x - w)
        sent = [g + top(gradient(w, rows) - g) for g, rows in zip(sent, parties, strict=True)]
    method = {"name": "byz-ef21-bc", "lr": 0.05}
    actual = fit(parties, method, compressor=Largest(), aggregator="median")
    np.testing.assert_allclose(actual, x, atol=1e-13)

    last = phalanx.train(LINEAR, parties, method=method, compressor=HALF, rounds=11).history[-1]
    assert last["bytes_down"] == last["bytes_up"] == 3 * (6 * 8 + 10 * (3 * 8 + 8))


def test_a_compressed_downlink_carries_a_large_model():
    model, parties = {"name": "mlp", "hidden": [10_000]}, classification(2)
    settings = {"method": "byz-ef21-bc", "compressor": HALF, "rounds": 4, "eval_every": 4}
    first, last = phalanx.train(model, parties, **settings).history
    assert last["loss"] < first["loss"]


CONVERGING = [
    ("byrd-saga", None),
    ("byrd-svrg", None),
    ("br-csaga", HALF),
    ("broadcast", HALF),
    ("byz-vr-marina", HALF),
    ("byz-vr-marina-2", HALF),
    ("byz-dasha-page", HALF),
    ("byz-ef21", HALF),
    ("byz-ef21-bc", HALF),
    ("byz-vr-marina-pp", HALF),
]


def replicated():
    (rows,) = classification(parties=1, rows=200)
    return [(rows[0] / np.linalg.norm(rows[0], axis=1, keepdims=True), rows[1])] * 5


@pytest.mark.parametrize(("name", "compressor"), CONVERGING)
@pytest.mark.parametrize("attack", ["alie", "ipm", "label-flip"])
def test_converges_linearly_under_attack_at_the_default_step_size(name, compressor, attack):
    settings = {"method": name, "compressor": compressor, "attack": attack, "eval_every": 100}
    result = phalanx.train(LINEAR, replicated(), objective={"l2": 0.1}, rounds=300, **settings)
    norms = [row["grad_norm"] for row in result.history]
    assert all(now < max(0.05 * before, 1e-14) for before, now in itertools.pairwise(norms))


@pytest.mark.parametrize("name", ["br-mvr", "br-diana", "br-csgd"])
def test_methods_without_full_variance_reduction_level_off(name):
    settings = {"method": name, "compressor": HALF, "attack": "alie", "rounds": 400}
    result = phalanx.train(LINEAR, replicated(), objective={"l2": 0.1}, **settings)
    assert 1e-4 < result.summary["final"]["grad_norm"] < 0.5 * result.history[0]["grad_norm"]


@pytest.mark.parametrize(("name", "compressor"), CONVERGING)
def test_converges_when_replies_are_lost_and_rejected(name, compressor):
    table = {"method": name, "compressor": compressor, "attack": NotANumber()}
    training = training_of(replicated(), **table)
    lose_replies(training)
    state = play(training, 500)
    assert np.linalg.norm(gradient(state["point"].numpy(), replicated()[0])) < 1e-7


@pytest.mark.parametrize("name", ["br-diana", "broadcast", "byz-dasha-page", "byz-ef21-bc"])
def test_both_sides_keep_the_same_shift_when_replies_are_lost(name):
    training = training_of(classification(shift=1.0), method=name, compressor=HALF)
    lose_replies(training)
    mirror = play(training, 60)["mirror"]
    held = training.runner.site.memory.snapshot()["values/shift"]
    torch.testing.assert_close(mirror, held, rtol=0, atol=1e-13)
    assert mirror.abs().amax(dim=1).min() > 1e-3


@pytest.mark.parametrize("name", [name for name, _ in CONVERGING] + ["br-mvr", "br-diana", "sarah"])
def test_a_network_trains_and_resumes_to_the_same_bits(name):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))
    parties = classification(classes=3)
    table = {"model": model, "method": name, "compressor": HALF, "attack": "shift-back"}
    whole, first, second = (training_of(parties, **table) for _ in range(3))
    play(first, 10)
    for part in ("coordinator", "runner"):
        snapshot = getattr(first, part).snapshot()
        getattr(second, part).restore({name: value.clone() for name, value in snapshot.items()})
    assert torch.equal(play(whole, 20)["point"], play(second, 10)["point"])
    losses = [evaluate(training.coordinator)[0]["loss"] for training in (first, whole)]
    assert losses[1] < losses[0]


def test_a_cohort_of_attackers_moves_the_aggregate_no_further_than_the_clip():
    method = {"name": "byz-vr-marina-pp", "cohort": 1, "p": NEVER, "clip": 3.0, "lr": 0.05}
    training = training_of(replicated(), method=method, attack=Huge())
    state, ratios = play(training), []
    for _ in range(60):
        before = state["aggregate"]
        ratios.append(float((play(training)["aggregate"] - before).norm() / before.norm()))
    assert max(ratios) == pytest.approx(3 * 0.05)


@pytest.mark.parametrize(("clip", "converges"), [(None, True), (1e100, False)])
def test_only_clipping_survives_shift_back(clip, converges):
    method = {"name": "byz-vr-marina-pp", "cohort": 4, "lr": 0.3, "clip": clip, "p": 0.1}
    result = phalanx.train(
        LINEAR,
        replicated()[:1] * 20,
        objective={"l2": 0.1},
        method=method,
        aggregator="median",
        byzantine=5,
        attack={"name": "shift-back", "factor": 3.0},
        rounds=1000,
    )
    late = max(row["grad_norm"] for row in result.history[-30:])
    assert late < 1e-7 if converges else late > 1e-2


def test_a_cohort_of_rejected_replies_does_not_stop_the_run():
    method = {"name": "byz-vr-marina-pp", "cohort": 1}
    result = phalanx.train(
        LINEAR, replicated(), objective={"l2": 0.1}, method=method, attack=NotANumber(), rounds=600
    )
    assert result.summary["final"]["grad_norm"] < 1e-6


def test_the_full_cohort_must_outvote_the_tolerated():
    with pytest.raises(phalanx.InputError, match="needs at least 3"):
        fit(
            replicated(),
            {"name": "byz-vr-marina-pp", "full_cohort": 2},
            aggregator="median",
            byzantine=1,
        )
    with pytest.raises(phalanx.InputError, match=r"method\.cohort <= "):
        phalanx.train(LINEAR, replicated(), method={"name": "byz-vr-marina-pp", "cohort": 6})


def test_the_drawn_iterate_is_uniform_and_is_the_model_returned():
    def run(seed):
        method = {"name": "sgd", "lr": 0.5}
        settings = {"objective": "squared-error", "method": method, "rounds": 3, "eval_every": 3}
        return phalanx.train(
            scalar_model(1.0), [quadratic(1, 0)], output="drawn", seed=seed, **settings
        )

    for result in map(run, range(8)):
        x = 0.5 ** result.summary["drawn_round"]
        assert weights(result).item() == x
        assert result.summary["final"]["loss"] == x * x / 2

    coordinator, drawn = training_of(single_rows()).coordinator, []
    for seed in range(2000):
        coordinator.key, coordinator.state = Key.from_seed(seed), {"point": torch.zeros(1)}
        for coordinator.round in range(5):
            keep_drawn(coordinator)
        drawn.append(adopt_drawn(coordinator))
    np.testing.assert_allclose(np.bincount(drawn) / 2000, [0.2] * 5, atol=0.03)
