"""These draws have no seed, so each bound fails by chance less than once in a million runs."""

import numpy as np
import pytest
import torch
from scipy import stats

from phalanx.privacy.entropy import Entropy


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_noise_is_gaussian_on_a_grid_that_ignores_the_value(dtype):
    values = np.full(200_000, 1 / 3, dtype)
    Entropy().add_noise(values, 3.0, scale=0.5)
    assert stats.kstest(values, "norm", (1 / 6, 1.5)).pvalue > 1e-7
    assert 0.8 < np.mean(np.abs(values - 1 / 6) > 1.5 * 2.576) / 0.01 < 1.2
    assert abs(np.corrcoef(values[:16384], values[16384:32768])[0, 1]) < 0.05
    assert not (values * 2.0**19 % 1).any()


def test_no_seed_repeats_it():
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        np.random.seed(0)  # noqa: NPY002
        entropy = Entropy()
        rows, _ = entropy.sample(np.array([0]), np.array([1000]), 0.5)
        draws.append((entropy.noised(torch.zeros(9), 1.0).tolist(), rows.tolist()))
    assert draws[0][0] != draws[1][0]
    assert draws[0][1] != draws[1][1]


def test_each_row_is_sampled_independently():
    entropy, trials, rate = Entropy(), 4000, 0.3
    starts, counts = np.array([10, 20]), np.array([3, 1])
    patterns = np.zeros(16)
    for _ in range(trials):
        rows, offsets = entropy.sample(starts, counts, rate)
        assert offsets.tolist() == [0, (rows < 20).sum(), len(rows)]
        patterns[sum({10: 1, 11: 2, 12: 4, 20: 8}[row] for row in rows.tolist())] += 1
    chosen = np.array([pattern.bit_count() for pattern in range(16)])
    expected = trials * rate**chosen * (1 - rate) ** (4 - chosen)
    assert stats.chisquare(patterns, expected).pvalue > 1e-7


def test_large_samples_have_binomial_sizes_and_a_rate_of_one_takes_every_row():
    entropy, spans = Entropy(), (np.arange(2000) * 500, np.full(2000, 500))
    rows, offsets = entropy.sample(*spans, 0.1)
    assert (np.diff(rows) > 0).all()
    assert np.diff(offsets).mean() == pytest.approx(50, abs=0.9)
    assert np.diff(offsets).var() == pytest.approx(45, rel=0.2)
    assert entropy.sample(np.array([5]), np.array([4]), 1.0)[0].tolist() == [5, 6, 7, 8]
