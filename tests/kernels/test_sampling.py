import itertools
from collections import Counter

import numpy as np
from scipy import stats

from phalanx.kernels import sampling

STARTS, COUNTS = np.array([0, 10, 10]), np.array([10, 7, 7])


def test_rows_are_uniform_within_each_span_and_differ_between_parties():
    rows = sampling.uniform_rows(1, np.arange(3), STARTS, COUNTS, 7000)
    for drawn, start, count in zip(rows, STARTS, COUNTS, strict=True):
        assert set(drawn) == set(range(start, start + count))
        assert stats.chisquare(np.bincount(drawn - start)).pvalue > 1e-3
    assert abs(np.corrcoef(rows[1], rows[2])[0, 1]) < 0.05


def test_a_partys_rows_do_not_depend_on_who_else_draws():
    alone = sampling.uniform_rows(5, np.array([2]), STARTS, COUNTS, 20)
    assert (alone[0] == sampling.uniform_rows(5, np.arange(3), STARTS, COUNTS, 20)[2]).all()


def test_weighted_rows_follow_their_weights_and_undo_them():
    weights = np.arange(1.0, 18.0)
    cumulative = np.concatenate([[0], np.cumsum(weights)])
    rows, factors = sampling.weighted_rows(3, np.array([1]), STARTS, COUNTS, 20_000, cumulative)
    chances = weights[10:] / weights[10:].sum()
    assert stats.chisquare(np.bincount(rows[0] - 10), 20_000 * chances).pvalue > 1e-3
    np.testing.assert_allclose(factors[0], 1 / (7 * chances[rows[0] - 10]))


def test_permutations_and_subsets_are_uniform():
    streams = sampling.party_streams(0, np.arange(6000))
    orders = Counter(tuple(sampling.permutation(stream, 4)) for stream in streams)
    assert set(orders) == set(itertools.permutations(range(4)))
    subsets = Counter(tuple(sorted(row)) for row in sampling.subsets(streams, 6, 3))
    assert set(subsets) == set(itertools.combinations(range(6), 3))
    for counts in (orders, subsets):
        assert stats.chisquare(list(counts.values())).pvalue > 1e-3
