import numpy as np
import pytest
import torch
from torch.testing import assert_close

from phalanx.aggregators.cloud import cloud_of
from phalanx.kernels import rows


@pytest.fixture(params=[(1, 1), (5, 7), (12, 3000), (3, 300_001)], ids=str)
def vectors(request):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(request.param, generator=generator, dtype=torch.float64)


def test_distances(vectors):
    centre = vectors.mean(dim=0) + 1
    distances = np.sqrt(cloud_of(vectors).squared_distances(centre))
    np.testing.assert_allclose(distances, (vectors - centre).norm(dim=1))


def test_mean_plus_deviations(vectors):
    deviation = vectors.std(dim=0, correction=int(len(vectors) > 1))
    expected = -2 * vectors.mean(dim=0) + 1.5 * deviation
    assert_close(rows.mean_plus_deviations(vectors, -2.0, 1.5), expected)


@pytest.mark.parametrize(("a", "b"), [(0.25, 0.75), (1.0, -3.0), (2.0, 0.5)])
def test_mix(vectors, a, b):
    for second in (vectors.flip(0), vectors[0]):
        assert_close(rows.mix(vectors, a, second, b), a * vectors + b * second)


def test_append_rows(vectors):
    assert_close(rows.append_rows(vectors, -vectors, len(vectors)), torch.cat([vectors, -vectors]))
    assert_close(rows.append_rows(vectors, vectors[0], 2), torch.cat([vectors, vectors[[0, 0]]]))


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e200])
def test_oversized_rows(vectors, value):
    assert rows.oversized_rows(vectors, 1e30).tolist() == []
    vectors[::2, -1] = value
    assert rows.oversized_rows(vectors, 1e30).tolist() == list(range(0, len(vectors), 2))
