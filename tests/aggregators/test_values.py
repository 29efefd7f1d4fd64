"""Each rule against worked values, its plain definition and ByzFL, on both code paths."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import phalanx
from benchmarks.peer_byzfl import byzfl
from phalanx.aggregators import Aggregator, Arc, Bucketing, Clipping, Krum, Nnm
from phalanx.aggregators.cloud import Cloud, cloud_of
from tests.aggregators.definitions import RULES, STEPS, clip
from tests.devices import elsewhere

ROWS = np.array([(0, 0), (1, 0), (0, 2), (3, 1), (2, 4), (5, 3), (40, -30)], float)
HONEST_MEAN = (11 / 6, 5 / 3)
CLIPPING = {"name": "centered-clipping", "radius": 2, "start": "zero"}

on_any_device = pytest.mark.parametrize("place", [torch.as_tensor, elsewhere])
on_either_cloud = pytest.mark.parametrize("make", [cloud_of, Cloud])


def scattered(count, size, seed=0):
    """Rows of unequal spread, so that no rule meets a tie."""
    rng = np.random.default_rng(seed)
    return 0.5 + rng.normal(size=(count, size)) * rng.uniform(0.5, 3, (count, 1))


def run(place, rows, rule, byzantine, **settings):
    return phalanx.aggregate(place(rows), rule, byzantine=byzantine, **settings).numpy(force=True)


@on_any_device
@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("mean", (51 / 7, -20 / 7)),
        ("median", (2, 1)),
        ("trimmed-mean", (2.2, 1.2)),
        ("krum", (0, 2)),
        ({"name": "krum", "extra_neighbour": True}, (3, 1)),
        ({"name": "multi-krum", "keep": 4}, (1, 0.75)),
        *((name, HONEST_MEAN) for name in ("multi-krum", "meamed", "mda", "smea", "monna")),
        (
            {"name": "geometric-median", "start": "zero", "smoothing": 0.1, "iterations": 8},
            (1.939364651, 1.048485677),
        ),
        (CLIPPING | {"iterations": 1}, (1.015254234, 0.607185918)),
        (CLIPPING | {"iterations": 200, "tolerance": 1e-12}, (1.905394421, 1.211689567)),
        ("bulyan", (1 / 3, 1 / 3)),
        ("caf", (1.845805413, 1.662535933)),
    ],
)
def test_worked_values(place, rule, expected):
    assert_allclose(run(place, ROWS, rule, 1), expected, atol=1e-9, rtol=0)


@on_any_device
def test_worked_geometric_median(place):
    expected = (2.167950397, 1.119306545)
    assert_allclose(run(place, ROWS, "geometric-median", 1), expected, atol=3e-7, rtol=0)
    tight = run(place, ROWS, "geometric-median", 1, tolerance=1e-12)
    assert_allclose(tight, expected, atol=1e-9, rtol=0)


@on_either_cloud
def test_worked_scores_and_steps(make):
    def after(step):
        return step.apply(make(torch.from_numpy(ROWS)), 1, 1, 0).vectors()

    scores = Krum().scores(make(torch.from_numpy(ROWS)), 1)
    assert scores.tolist() == [35, 28, 27, 33, 45, 69, 9565]
    assert_allclose(after(Nnm()), [HONEST_MEAN] * 6 + [(8.5, -11 / 3)])
    assert_allclose(after(Arc()), [*ROWS[:6], (4.664761516, -3.498571137)], atol=1e-9)


def test_every_rule_has_a_definition():
    assert RULES.keys() == Aggregator.members().keys()


@on_any_device
@pytest.mark.parametrize("name", RULES)
def test_rules_follow_their_definitions(place, name):
    for count, size, byzantine in ((3, 5, 0), (8, 3, 1), (11, 70, 2), (20, 33, 2)):
        rows = scattered(count, size)
        expected = RULES[name](rows, byzantine)
        assert_allclose(run(place, rows, name, byzantine), expected, atol=1e-6)
        single = run(place, rows.astype(np.float32), name, byzantine)
        assert single.dtype == np.float32
        assert_allclose(single, expected, atol=2e-5)


@pytest.mark.parametrize(
    ("name", "count"), [("caf", 70), ("geometric-median", 260), ("median", 2050), ("meamed", 2050)]
)
def test_many_inputs_take_another_algorithm_to_the_same_result(name, count):
    rows = scattered(count, 40)
    expected = RULES[name](rows, count // 5)
    assert_allclose(phalanx.aggregate(rows, name), expected, atol=1e-6)
    assert_allclose(phalanx.aggregate(np.ones((count, 2)), name), 1)


@on_any_device
@pytest.mark.parametrize("name", ["median", "geometric-median", "caf", "centered-clipping", "mean"])
@pytest.mark.parametrize(
    "chain", ["arc nnm", "nnm arc", "nnm nnm", "clipping bucketing nnm", "nnm bucketing arc"]
)
def test_steps_chain_in_any_order(place, name, chain):
    rows = expected = scattered(21, 37)
    for step in chain.split():
        if step == "bucketing":
            mixing = buckets_of(len(expected), 2, seed=4)
            expected = mixing @ expected
        else:
            expected = clip(expected, 9) if step == "clipping" else STEPS[step](expected, 4)
    pre = [Clipping(radius=9) if step == "clipping" else step for step in chain.split()]
    result = run(place, rows, name, 4, pre=pre, seed=4)
    assert_allclose(result, RULES[name](expected, 4), atol=1e-5)


def buckets_of(count, size, seed):
    """The matrix by which `phalanx.aggregate` buckets, as a rule of our own sees it."""
    seen = []

    class Spy(Aggregator):
        def aggregate(self, vectors, byzantine):
            seen.append(vectors.numpy().copy())
            return vectors[0]

    phalanx.aggregate(np.eye(count), Spy(bucket_size=size), byzantine=0, seed=seed)
    return seen[0]


def test_buckets_partition_the_inputs_and_divide_by_their_true_size():
    matrix = buckets_of(7, 3, seed=0)
    assert (matrix > 0).sum(axis=0).tolist() == [1] * 7
    assert_allclose(np.sort(matrix)[:, -3:], [[1 / 3] * 3, [1 / 3] * 3, [0, 0, 1]])


def test_buckets_are_uniform_and_unforeseeable_without_a_seed():
    alone = [buckets_of(5, 2, seed)[-1].argmax() for seed in range(200)]
    assert np.bincount(alone).min() > 22
    assert not np.array_equal(buckets_of(40, 2, None), buckets_of(40, 2, None))


@on_either_cloud
def test_steps_reduce_as_they_should(make):
    rows = torch.from_numpy(scattered(6, 4))
    assert_allclose(Bucketing().apply(make(rows), 0, 1, 0).vectors(), rows)
    assert_allclose(Bucketing().apply(make(rows), 0, 6, 0).vectors(), rows.mean(0)[None])
    assert_allclose(Nnm().apply(make(rows), 0, 1, 0).vectors(), rows.mean(0).expand(6, -1))
    assert_allclose(Arc().apply(make(rows), 0, 1, 0).vectors(), rows)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"name": "mean"}, lambda peer, f: peer.Average()),
        ({"name": "median"}, lambda peer, f: peer.Median()),
        ({"name": "trimmed-mean"}, lambda peer, f: peer.TrMean(f)),
        ({"name": "meamed"}, lambda peer, f: peer.Meamed(f)),
        ({"name": "krum", "extra_neighbour": True}, lambda peer, f: peer.Krum(f)),
        ({"name": "multi-krum", "extra_neighbour": True}, lambda peer, f: peer.MultiKrum(f)),
        ({"name": "monna", "trusted": 3}, lambda peer, f: peer.MoNNA(f, 3)),
        ({"name": "mda"}, lambda peer, f: peer.MDA(f)),
        (
            {"name": "geometric-median", "start": "zero", "smoothing": 0.1, "iterations": 3},
            lambda peer, f: peer.GeometricMedian(),
        ),
        (CLIPPING | {"iterations": 3}, lambda peer, f: peer.CenteredClipping(L=3, tau=2.0)),
        ({"name": "mean", "pre": ["nnm"]}, lambda peer, f: then_mean(peer.NNM(f))),
        ({"name": "mean", "pre": ["arc"]}, lambda peer, f: then_mean(peer.ARC(f))),
        (
            {"name": "mean", "pre": [{"name": "clipping", "radius": 2}]},
            lambda peer, f: then_mean(peer.Clipping(2.0)),
        ),
    ],
)
def test_agreement_with_byzfl(ours, theirs):
    peer = byzfl("aggregators")
    for seed, (count, size, byzantine) in enumerate([(7, 2, 1), (10, 100, 2), (13, 9, 3)]):
        rows = scattered(count, size, seed)
        expected = theirs(peer, byzantine)(rows.copy())
        assert_allclose(phalanx.aggregate(rows, ours, byzantine=byzantine), expected, atol=1e-10)


def then_mean(step):
    return lambda rows: step(rows).mean(axis=0)


def test_smea_agrees_with_byzfl_where_one_power_step_is_exact():
    rows = scattered(9, 1)
    assert_allclose(
        phalanx.aggregate(rows, "smea", byzantine=2), byzfl("aggregators").SMEA(2)(rows)
    )


@on_any_device
def test_ties_go_to_the_lowest_index(place):
    square = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)], float)
    assert run(place, square, "krum", 0).tolist() == [0, 1]
    line = np.array([[0.0], [1.0], [-1.0]])
    for name in ("mda", "smea", "monna"):
        assert run(place, line, name, 1).tolist() == [0.5]
