"""Whatever `f` rows hold, a robust rule stays within its bound of the honest mean."""

import itertools

import numpy as np
import pytest
import torch

import phalanx
from phalanx.aggregators import Aggregator
from phalanx.aggregators.defence import Defence
from phalanx.core.random import Key
from tests.devices import elsewhere

ROBUST = [name for name, rule in Aggregator.members().items() if rule.robust]
CHAINS = [[], ["nnm"], ["arc", "nnm"], ["bucketing"]]
POISONS = [np.nan, np.inf, -np.inf, 1e38, -1e38, 1e15]


def kappa(name, pre, count, byzantine):
    """The published coefficient, or for a rule without a tighter one, the median's or Krum's."""
    if pre == ["bucketing"]:
        # Buckets of two vary at most n / (n - 2f - 1) times as much as their members do.
        inner = kappa(name, [], -(-count // 2), byzantine)
        return (inner + 1) * 2 * count / (count - 2 * byzantine - 1)
    w = byzantine / (count - 2 * byzantine)
    own = {
        "trimmed-mean": 6 * w * (1 + w),
        "median": 4 * (1 + w) ** 2,
        "geometric-median": 4 * (1 + w) ** 2,
        "smea": 4 * byzantine / (count - byzantine) * (1 + w) ** 2,
        "caf": 6 * byzantine / (count - byzantine) * (1 + w) ** 2,
    }.get(name, max(6 * (1 + w), 4 * (1 + w) ** 2))
    if "nnm" in pre:
        own = 8 * byzantine / (count - byzantine) * (own + 1)
    return own + 2 * w * ("arc" in pre)


def assert_within_bound(result, honest, coefficient):
    assert np.isfinite(result).all()
    rounding = 8 * np.finfo(honest.dtype).eps * np.linalg.norm(abs(honest).max(axis=0))
    honest = honest.astype(float)
    bound = (coefficient * honest.var(axis=0).sum()) ** 0.5
    assert np.linalg.norm(result - honest.mean(axis=0)) <= bound + rounding


def lie(rng, honest):
    """One bad row: far, near, non-finite in part or in whole, or too large to square."""
    mean, spread, size = honest.mean(axis=0), honest.std(axis=0), honest.shape[1]
    choices = [
        mean + rng.choice([-1, 1]) * 10 ** rng.uniform(-1, 3) * spread,
        rng.normal(size=size) * 10 ** rng.uniform(-40, 37),
        np.full(size, rng.choice(POISONS)),
        np.where(np.arange(size) == rng.integers(size), rng.choice(POISONS), mean),
        np.full(size, rng.choice([-1, 1]) * np.finfo(honest.dtype).max),
        np.full(size, rng.choice([-1, 1]) * np.finfo(honest.dtype).max ** 0.45),
        np.zeros(size),
    ]
    return choices[rng.integers(len(choices))]


@pytest.mark.parametrize(
    ("name", "pre"),
    [pair for pair in itertools.product(ROBUST, CHAINS) if pair != ("monna", ["bucketing"])],
    ids=str,
)
def test_any_bad_rows_leave_the_result_within_its_bound(name, pre):
    rng = np.random.default_rng(0)
    for trial in range(40):
        byzantine, size = int(rng.integers(1, 4)), rng.choice([1, 2, 9, 70])
        count = Aggregator.make(name).least_inputs(byzantine) + int(rng.choice([0, 1, 6]))
        count *= 2 if "bucketing" in pre else 1
        spread = rng.choice([1, 1e-5, 0])
        rows = rng.normal(size=size) + spread * rng.normal(size=(count, size))
        rows = (rows * 10 ** rng.uniform(-6, 6)).astype(rng.choice([np.float32, np.float64]))
        bad = rng.choice(np.arange(int(name == "monna"), count), byzantine, replace=False)
        honest = np.delete(rows, bad, axis=0)
        rows[bad] = [lie(rng, honest) for _ in bad] if trial % 3 else lie(rng, honest)
        vectors = (torch.tensor if trial % 4 else elsewhere)(rows.copy())
        result = phalanx.aggregate(vectors, name, byzantine=byzantine, pre=pre, seed=trial)
        assert np.array_equal(vectors.numpy(force=True), rows, equal_nan=True)
        assert_within_bound(result.numpy(force=True), honest, kappa(name, pre, count, byzantine))


@pytest.mark.parametrize("name", ROBUST)
def test_poison_in_every_position(name):
    clean = np.random.default_rng(1).normal(size=(7, 3)).astype(np.float32)
    for row, column, poison in itertools.product(range(7), range(3), POISONS[:4]):
        rows, honest = clean.copy(), np.delete(clean, row, axis=0)
        rows[row, column] = poison
        result = phalanx.aggregate(rows, name, byzantine=1)
        assert_within_bound(result, honest, kappa(name, [], 7, 1))
        if row or name != "monna":
            # The poisoned row is dropped, and it uses up the one that is tolerated.
            np.testing.assert_allclose(
                result, phalanx.aggregate(honest, name, byzantine=0), atol=1e-6
            )


@pytest.mark.parametrize("name", ["median", "caf", "monna"])
@pytest.mark.parametrize("poison", [np.nan, 1e38])
def test_poison_is_found_in_the_last_span_of_a_large_input(name, poison):
    rows = np.random.default_rng(2).standard_normal((9, 90_001), np.float32)
    rows[4, -1] = poison
    expected = phalanx.aggregate(np.delete(rows, 4, axis=0), name, byzantine=1)
    np.testing.assert_allclose(phalanx.aggregate(rows, name, byzantine=2), expected, atol=1e-5)


@pytest.mark.parametrize("name", ROBUST)
def test_equal_honest_rows_give_exactly_that_row(name):
    row = np.random.default_rng(3).standard_normal(70, np.float32)
    rows = np.tile(row, (11, 1))
    rows[[1, 7]] = [[-3], [1e9]]
    assert np.array_equal(phalanx.aggregate(rows, name, byzantine=2), row)


@pytest.mark.parametrize("place", [torch.as_tensor, elsewhere])
@pytest.mark.parametrize("huge", [None, 1e4, 1e13, 1e38])
def test_krum_sees_a_small_outlier_in_float32(place, huge):
    rng = np.random.default_rng(4)
    noise = rng.standard_normal((220, 10_000), np.float32)
    for trial in range(200 if place is torch.as_tensor else 5):
        rows = 1 + np.float32(1e-5) * noise[trial : trial + 10]
        outlier, other = rng.choice(10, 2, replace=False)
        rows[outlier] = 1 + np.float32(1e-4) * noise[-1]
        rows[other] = huge or rows[other]
        picked = phalanx.aggregate(place(rows), "krum", byzantine=2).numpy(force=True)
        assert (picked - 1).std() == pytest.approx(1e-5, rel=0.1)
        assert abs(picked.mean() - 1) < 1e-6


@pytest.mark.parametrize("name", ["krum", "geometric-median", "caf", "smea"])
def test_attackers_who_imitate_the_sampled_columns_do_not_become_the_centre(name):
    rows = 1 + 1e-5 * np.random.default_rng(5).standard_normal((7, 1600), np.float32)
    rows[:2] = [[1e6], [1.0001]]
    rows[0, ::100] = np.median(rows[:, ::100], axis=0)
    coefficient = kappa(name, [], 7, 2)
    assert_within_bound(phalanx.aggregate(rows, name, byzantine=2), rows[2:], coefficient)
    defence = Defence(Aggregator.make(name), 2, Key.from_seed(0))
    assert_within_bound(defence.aggregate(torch.from_numpy(rows), 0).numpy(), rows[2:], coefficient)


@pytest.mark.parametrize("pre", [[], ["arc"], [{"name": "clipping", "radius": 1}]])
@pytest.mark.parametrize("name", ROBUST)
def test_zero_updates_divide_by_nothing(name, pre):
    assert not phalanx.aggregate(np.zeros((7, 3)), name, byzantine=1, pre=pre).any()


def test_a_small_constant_does_not_pass_the_geometric_median_near_convergence():
    rows = 1e-9 * np.random.default_rng(6).normal(size=(5, 123))
    rows[4] = 0.005
    assert abs(phalanx.aggregate(rows, "geometric-median")).max() < 1e-8
    published = phalanx.aggregate(rows, "geometric-median", smoothing=0.1, start="zero")
    np.testing.assert_allclose(published, 0.001, rtol=1e-4)
