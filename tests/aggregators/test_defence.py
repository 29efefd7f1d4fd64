"""An aggregator in training: absent and faulty parties, state, and rules of one's own."""

import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from phalanx import RunError
from phalanx.aggregators import Aggregator
from phalanx.aggregators.cloud import Cloud
from phalanx.aggregators.defence import Defence, screen
from phalanx.core.random import Key
from phalanx.testing import check_aggregator
from tests.aggregators.definitions import RULES
from tests.devices import elsewhere

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_aggregator"
ROWS = torch.from_numpy(np.random.default_rng(0).normal(size=(20, 123)))


def defence_of(rule, count, byzantine):
    return Defence(Aggregator.make(rule).resolve(count, byzantine), byzantine, Key.from_seed(0))


@pytest.mark.parametrize("place", [torch.as_tensor, elsewhere])
@pytest.mark.parametrize(("dtype", "large"), [(torch.float32, 1e17), (torch.float64, 1e152)])
def test_the_screen_rejects_what_would_overflow_and_nothing_else(place, dtype, large):
    rows = torch.tensor([[np.nan], [0], [-np.inf], [large / 100], [large]], dtype=dtype)
    assert screen(place(rows)).tolist() == [0, 2, 4]


@pytest.mark.parametrize("name", ["median", "trimmed-mean", "geometric-median"])
@pytest.mark.parametrize(("count", "size"), [(5, 1), (5, 2), (20, 1), (20, 2), (19, 3)])
def test_the_kernel_for_small_rounds_agrees_with_plain_pytorch(name, count, size):
    defence = defence_of({"name": name, "bucket_size": size}, count, count // 6 or 1)
    for round in range(3):
        expected = defence.combine(Cloud(ROWS[:count]), round, 0, "", None)
        assert_allclose(defence.aggregate(ROWS[:count], round), expected, atol=1e-7)


def test_buckets_depend_on_the_round_alone():
    defence = defence_of("median", 20, 4)
    first, second, again = (defence.aggregate(ROWS, round) for round in (7, 8, 7))
    assert torch.equal(first, again)
    assert not torch.equal(first, second)
    assert not torch.equal(first, defence.rehearsal().aggregate(ROWS, 7))


@pytest.mark.parametrize(
    ("rule", "count", "byzantine", "size"),
    [
        ("median", 5, 1, 2),
        ("median", 4, 1, 1),
        ("median", 9, 0, 1),
        ("krum", 5, 1, 1),
        ("krum", 9, 1, 2),
        ("geometric-median", 6, 1, 1),
        ("geometric-median", 7, 1, 2),
        ("caf", 25, 5, 1),
        ("mean", 25, 5, 1),
        ({"name": "median", "pre": ["nnm"]}, 25, 5, 1),
    ],
)
def test_default_buckets(rule, count, byzantine, size):
    assert Aggregator.make(rule).resolve(count, byzantine).bucket_size == size


def test_absence_shrinks_the_buckets_and_never_the_tolerated_number():
    defence = defence_of("trimmed-mean", 20, 4)
    assert_allclose(defence.aggregate(ROWS[:12], 0), RULES["trimmed-mean"](ROWS[:12].numpy(), 4))


def test_krum_refuses_too_few_after_a_dropout_but_not_after_a_rejection():
    defence = defence_of("krum", 5, 1)
    with pytest.raises(RunError, match="krum needs 5 usable vectors, but a round had 4"):
        defence.aggregate(ROWS[:4], 0)
    assert_allclose(defence.aggregate(ROWS[:4], 0, faulty=1), RULES["krum"](ROWS[:4].numpy(), 0))


def test_monna_follows_its_trusted_party_through_absences():
    defence = defence_of({"name": "monna", "trusted": 2}, 7, 2)
    rows = torch.tensor([[0.0], [1.0], [2.0], [10.0], [11.0]])
    assert defence.aggregate(rows.flip(0), 0, parties=np.array([2, 3, 4, 5, 6])) == 23 / 3
    assert defence.aggregate(rows.flip(0), 0, parties=np.array([1, 3, 4, 5, 6])) == 1


def test_centered_clipping_remembers_each_quantity_and_a_rehearsal_changes_nothing():
    rule = {"name": "centered-clipping", "radius": 1, "iterations": 1, "start": "zero"}
    defence, rows = defence_of(rule | {"bucket_size": 1}, 3, 1), torch.full((3, 1), 10.0)
    assert defence.aggregate(rows, 0) == 1
    assert defence.rehearsal().aggregate(rows, 1) == 2
    assert defence.aggregate(-rows, 1, slot="other") == -1
    assert defence.aggregate(rows, 1) == 2


def test_the_example_rule_conforms():
    check_aggregator(f"{EXAMPLE / 'winsorised.py'}:WinsorisedMean")


def test_the_example_rule_trains_from_toml(command, tmp_path):
    shutil.copytree(EXAMPLE, tmp_path / "example")
    done = command("run", "example/experiment.toml", "--out", "own")
    assert done.returncode == 0, done.stderr
    resolved = tomllib.loads((tmp_path / "own/experiment.toml").read_text())["aggregator"]
    assert resolved["name"].endswith("winsorised.py:WinsorisedMean")
    last = np.genfromtxt(tmp_path / "own/metrics.csv", delimiter=",", names=True)[-1]
    assert last["test_accuracy"] > 0.9


@pytest.mark.parametrize("bucket_size", [1, 2])
def test_a_rule_of_ones_own_that_returns_no_vector_is_named(bucket_size):
    class Forgetful(Aggregator):
        def aggregate(self, vectors, byzantine):
            return vectors.median(dim=0)

    with pytest.raises(RunError, match=r"Forgetful gave torch\.return_types\.median, not a"):
        defence_of(Forgetful(bucket_size=bucket_size), 20, 4).aggregate(ROWS, 0)
