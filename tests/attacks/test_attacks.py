"""What each attack sends: worked values, its defining property, and ByzFL's."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import phalanx
from benchmarks.peer_byzfl import byzfl
from phalanx import InputError, RunError
from phalanx.aggregators import Aggregator
from phalanx.aggregators.defence import Defence, screen
from phalanx.attacks import Alie, Attack, LabelFlip, View
from phalanx.compressors import Dense, RandK, TopK
from phalanx.core.messages import Request
from phalanx.core.random import Key
from tests.aggregators.definitions import squared
from tests.devices import elsewhere
from tests.problems import classification, weights

WORKED = np.array([(0, 0), (1, 0), (0, 2), (3, 1), (2, 4), (5, 3)], float)
MEAN, DEVIATION = np.array([11 / 6, 5 / 3]), np.array([1.940790217, 1.632993162])
HONEST = 0.3 + np.random.default_rng(0).normal(size=(12, 30))

on_any_device = pytest.mark.parametrize("place", [torch.as_tensor, elsewhere])


def view_of(honest, attackers=3, rule="mean", own=None, state=None, round=0, **request):
    honest = torch.as_tensor(honest)
    count = len(honest) + attackers
    aggregator = Aggregator.make(rule).replace(bucket_size=1).resolve(count, attackers)
    request = Request("estimate", round, size=honest.shape[1], **{"codec": Dense()} | request)
    defence, key = Defence(aggregator, attackers, Key.from_seed(1)), Key.from_seed(0)
    state = {} if state is None else state
    return View(honest, own, np.arange(len(honest), count), request, key, state, defence)


def send(spec, view):
    attackers = len(view.attackers)
    attack = Attack.make(spec).resolve(len(view.honest) + attackers, attackers)
    return attack.send(view).numpy(force=True)


def with_attackers(forged, attackers=3):
    return np.vstack([HONEST, np.broadcast_to(forged, (attackers, HONEST.shape[1]))])


@on_any_device
@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"name": "alie", "z": 1}, (-0.107456884, 0.033673505)),
        ("min-max", MEAN - 0.969807418 * DEVIATION),
        ("min-sum", MEAN - 0.529770048 * DEVIATION),
        ("sign-flip", -MEAN),
        ({"name": "ipm", "factor": 0.1}, -0.1 * MEAN),
        ("zero-gradient", -6 * MEAN),
        ({"name": "mimic", "party": 4}, (2, 4)),
    ],
)
def test_worked_values(place, spec, expected):
    assert_allclose(send(spec, view_of(place(WORKED), 1)), expected, atol=2e-9, rtol=0)


@pytest.mark.parametrize(
    ("spec", "name", "arguments"),
    [
        ({"name": "alie", "z": -1.5}, "ALittleIsEnough", ()),
        ("ipm", "InnerProductManipulation", ()),
        ("sign-flip", "SignFlipping", ()),
        ({"name": "mimic", "party": 2}, "Mimic", (2,)),
        ({"name": "non-finite", "value": "inf"}, "Inf", ()),
    ],
)
def test_agreement_with_byzfl(spec, name, arguments):
    expected = getattr(byzfl("attacks"), name)(*arguments)(HONEST)
    assert_allclose(send(spec, view_of(HONEST)), expected)


def test_what_attacks_do_to_the_mean():
    mean, deviation = HONEST.mean(axis=0), HONEST.std(axis=0, ddof=1)
    for spec, expected in [
        ({"name": "ipm", "factor": 7}, mean * (12 - 3 * 7) / 15),
        ("zero-gradient", 0 * mean),
        ({"name": "alie", "z": 1.5}, mean - 3 / 15 * 1.5 * deviation),
    ]:
        result = with_attackers(send(spec, view_of(HONEST))).mean(axis=0)
        assert_allclose(result, expected, atol=1e-14)


@pytest.mark.parametrize(
    ("parties", "attackers", "z"),
    [(5, 1, 1), (16, 3, 1), (20, 5, 1), (25, 11, 1.405072), (50, 24, 1.750686)],
)
def test_alie_defaults_to_the_papers_z_but_always_attacks(parties, attackers, z):
    assert Alie().resolve(parties, attackers).z == pytest.approx(z, abs=1e-6)
    assert Alie(z=0).resolve(parties, attackers).z == 0


@pytest.mark.parametrize("direction", ["std", "mean", "sign"])
def test_min_max_and_min_sum_go_exactly_to_their_limit(direction):
    mean, distances = HONEST.mean(axis=0), squared(HONEST)
    away = {"std": HONEST.std(axis=0), "mean": mean, "sign": np.sign(mean)}[direction]
    for name, measure, limit in [
        ("min-max", np.max, distances.max()),
        ("min-sum", np.sum, distances.sum(axis=1).min()),
    ]:
        forged = send({"name": name, "direction": direction}, view_of(HONEST))
        assert measure(((HONEST - forged) ** 2).sum(axis=1)) == pytest.approx(limit)
        step = mean - forged
        assert_allclose(step / np.linalg.norm(step), away / np.linalg.norm(away))
        assert not send({"name": name, "direction": direction}, view_of(0 * HONEST)).any()


def test_gaussian_noise_is_independent_and_has_the_stated_moments():
    honest = np.full((2, 20_000), 5.0)
    noise = send({"name": "gaussian", "mean": "honest", "std": 30}, view_of(honest))
    later = send("gaussian", view_of(honest, round=1))
    assert_allclose([noise.mean(), noise.std()], [5, 30], atol=0.4)
    assert_allclose([later.mean(), later.std()], [0, 1], atol=0.02)
    assert_allclose(np.corrcoef([*noise, *later]), np.eye(6), atol=0.03)


@pytest.mark.parametrize("value", ["nan", float("inf"), "-inf", "largest"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_non_finite_vectors_are_screened(value, dtype):
    forged = send({"name": "non-finite", "value": value}, view_of(HONEST.astype(dtype)))
    assert np.isfinite(forged).all() == (value == "largest")
    assert screen(torch.from_numpy(forged[None])).tolist() == [0]


@on_any_device
def test_mimic_settles_on_an_end_of_the_widest_direction_and_stays(place):
    rng, state = np.random.default_rng(0), {}
    offsets = np.outer([0, 4, 1, -1, -4, 0], np.ones(30))
    spec = {"name": "mimic", "warmup": 10}
    for round in range(10):
        honest = offsets + rng.normal(size=offsets.shape)
        forged = send(spec, view_of(place(honest), state=state, round=round))
    [copied] = np.flatnonzero((honest == forged).all(axis=1))
    assert copied in (1, 4)
    assert_allclose(send(spec, view_of(place(-honest), state=state)), -honest[copied])


def test_mimic_finds_its_party_in_a_cohort():
    view = view_of(WORKED[:3], 1, parties=np.array([0, 2, 5, 6]))
    assert send({"name": "mimic", "party": 2}, view).tolist() == WORKED[1].tolist()


@pytest.mark.parametrize(
    "rule", ["krum", "trimmed-mean", "caf", {"name": "median", "pre": ["nnm"]}], ids=str
)
def test_an_optimised_attack_does_at_least_the_damage_of_the_fixed_ones(rule):
    def damage(spec):
        vectors = with_attackers(send(spec, view_of(HONEST, rule=rule)))
        return np.linalg.norm(phalanx.aggregate(vectors, rule, byzantine=3) - HONEST.mean(axis=0))

    fixed = [damage({"name": "alie", "z": z}) for z in (-10, -1.5, -0.5, 0.5, 1, 1.5, 5)]
    assert damage("optimal-alie") >= max(fixed) - 1e-12
    fixed = [damage({"name": "ipm", "factor": factor}) for factor in (0.1, 1, 2, 10)]
    assert damage("optimal-ipm") >= max(fixed) - 1e-12


def test_refinement_finds_more_than_the_grid():
    def damage(refinements):
        spec = {"name": "optimal-alie", "refinements": refinements}
        vectors = with_attackers(send(spec, view_of(HONEST, rule="mda")))
        return np.linalg.norm(phalanx.aggregate(vectors, "mda", byzantine=3) - HONEST.mean(axis=0))

    assert damage(8) > damage(0)


def test_probing_leaves_a_defence_with_memory_as_it_was():
    view = view_of(HONEST, rule="centered-clipping")
    last = view.defence.aggregate(torch.from_numpy(with_attackers(0.0)), 0).clone()
    send("optimal-ipm", view)
    assert torch.equal(*view.defence.state.values(), last)


@pytest.mark.parametrize("codec", [RandK(fraction=0.2), TopK(fraction=0.2)])
def test_an_attacker_bound_to_the_wire_format_changes_only_what_a_message_can(codec):
    base = torch.linspace(1, 2, 30, dtype=torch.float64)
    view = view_of(HONEST, codec=codec, base=base)
    free = send("sign-flip", view) - base.numpy()
    bound = send({"name": "sign-flip", "wire_format": True}, view) - base.numpy()
    assert np.count_nonzero(free) == 30
    assert np.count_nonzero(bound, axis=1).tolist() == [6, 6, 6]
    scale = 5 if isinstance(codec, RandK) else 1
    assert_allclose(bound, scale * free * (bound != 0))


def test_bit_flip_negates_the_message_and_not_its_base():
    own, base = torch.from_numpy(HONEST[:3]), torch.ones(30, dtype=torch.float64)
    assert_allclose(send("bit-flip", view_of(HONEST, own=own)), -own)
    assert_allclose(send("bit-flip", view_of(HONEST, own=own + base, base=base)), base - own)


@pytest.mark.parametrize(
    ("labels", "classes", "flipped"),
    [([0, 1], 2, [1, 0]), ([0, 3], 10, [9, 6]), ([0, 1, 4], 0, [4, 3, 0]), ([0.5], 0, [-0.5])],
)
def test_label_flip(labels, classes, flipped):
    assert LabelFlip().relabel(np.array(labels), classes).tolist() == flipped


@pytest.mark.parametrize(
    "attack",
    [
        "gaussian",
        "non-finite",
        "zero-gradient",
        "mimic",
        "min-max",
        "min-sum",
        "optimal-alie",
        "optimal-ipm",
    ],
)
@pytest.mark.parametrize("wire_format", [False, True])
def test_training_with_compression_survives(attack, wire_format):
    def trained(**settings):
        model = torch.nn.Linear(6, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        shares, options = classification(parties=1) * 7, {"rounds": 80, "eval_every": 80}
        method = {"name": "byz-vr-marina", "lr": 0.5, "batch_size": 8, "p": 0.3}
        options |= {"method": method, "compressor": "qsgd", "objective": {"l2": 0.2}}
        return weights(phalanx.train(model, shares, byzantine=1, **options, **settings))

    attacked = trained(attack={"name": attack, "wire_format": wire_format})
    assert_allclose(attacked, trained(), atol=1e-3)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"name": "mimic", "party": 4}, "the honest parties are 0 to 3"),
        ({"name": "gaussian", "std": -1}, "attack.std"),
        ({"name": "non-finite", "value": 3}, "attack.value"),
        ({"name": "min-max", "direction": "up"}, "attack.direction"),
        ({"name": "alie", "z": float("nan")}, "finite"),
        ("minmax", "did you mean 'min-max'"),
    ],
)
def test_bad_settings_are_refused(spec, message):
    with pytest.raises(InputError, match=message):
        Attack.make(spec).resolve(5, 1)


def test_an_attack_of_ones_own_with_the_wrong_shape_is_named():
    class Sideways(Attack):
        def forge(self, view):
            return view.honest.mean(dim=1)

    with pytest.raises(RunError, match=r"Sideways gave shape \[12\], not \[30\] or \[3, 30\]"):
        send(Sideways(), view_of(HONEST))
