"""The kernels under the aggregators and compressors, against plain PyTorch and brute force."""

from itertools import combinations

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from phalanx.kernels import gram, mixing, order, packing, selection
from tests.aggregators.definitions import around_median, krum_scores, squared
from tests.devices import elsewhere

each_type = pytest.mark.parametrize("dtype", [np.float32, np.float64])
# Widths on each side of a block, a tile and a strip; the last shape is split into spans.
SHAPES = [(1, 1), (2, 31), (3, 64), (4, 65), (17, 513), (100, 130), (5, 4097), (9, 90_001)]


def mixtures(count, size, dtype):
    """Stored rows, weighted pairs of them and weighted groups of five; each also written out."""
    rng = np.random.default_rng(count)
    vectors = rng.normal(size=(count, size)).astype(dtype)
    yield mixing.plain(vectors), torch.from_numpy(vectors).double()
    for shape in ((count + 1) // 2, 2), (count, 5):
        members, shares = rng.integers(count, size=shape), rng.uniform(size=shape)
        formed = torch.from_numpy(vectors[members] * shares[..., None]).sum(dim=1)
        yield (vectors, members, shares), formed


def assert_close(actual, expected, dtype):
    scale = max(float(abs(expected).max()), 1)
    assert_allclose(actual, expected, rtol=0, atol=(2e-6 if dtype is np.float32 else 1e-13) * scale)


@each_type
@pytest.mark.parametrize(("count", "size"), SHAPES)
def test_passes_over_mixed_rows(count, size, dtype):
    for rows, formed in mixtures(count, size, dtype):
        point = np.linspace(-1, 1, size, dtype=dtype)
        weights = np.random.default_rng(0).dirichlet(np.ones(len(formed)))
        gaps, centred = formed - torch.from_numpy(point), formed - formed[-1]
        assert_close(mixing.materialise(rows, False), formed, dtype)
        assert_close(mixing.materialise((rows[0].copy(), *rows[1:]), True), formed, dtype)
        assert_close(mixing.squared_distances(rows, None), formed.square().sum(dim=1), dtype)
        assert_close(mixing.squared_distances(rows, point), gaps.square().sum(dim=1), dtype)
        assert_close(mixing.blend(rows, weights, None), weights @ formed.numpy(), dtype)
        halfway = point + weights / 2 @ gaps.numpy()
        assert_close(mixing.blend(rows, weights / 2, point), halfway, dtype)
        moved, squares = mixing.blend_and_measure(rows, weights / 2, point)
        assert_close(moved, halfway, dtype)
        assert_close(squares, (formed - torch.from_numpy(halfway)).square().sum(dim=1), dtype)
        assert_close(gram.centred_gram(rows, len(formed) - 1), centred @ centred.T, dtype)
        distances = torch.cdist(formed, formed, compute_mode="donot_use_mm_for_euclid_dist")
        assert_close(gram.pairwise(gram.centred_gram(rows, -1)), distances.square(), dtype)
        drop = (len(formed) - 1) // 3
        mean, squares = order.central_mean(rows, drop, False)
        assert_close(mean, formed.sort(dim=0).values[drop : len(formed) - drop].mean(dim=0), dtype)
        assert squares == pytest.approx(float(formed.square().sum()), rel=1e-4)


@each_type
def test_order_statistics_for_every_number_of_rows(dtype):
    rng = np.random.default_rng(0)
    for count in [*range(1, 70), 127, 200]:
        # Few distinct values make ties, and they are exact in either type.
        vectors = rng.integers(-count, count + 1, (count, 70)).astype(dtype)
        ranked, tensor = np.sort(vectors, axis=0), torch.from_numpy(vectors)
        for drop in {0, count // 5, (count - 1) // 2}:
            expected = ranked[drop : count - drop].mean(axis=0), around_median(ranked, count - drop)
            for by_distance, values in zip((False, True), expected, strict=True):
                mean, _ = order.central_mean(mixing.plain(vectors), drop, by_distance)
                assert_close(mean, values, dtype)
                assert_close(order.sorted_mean(tensor, drop, by_distance), values, dtype)
        for place in (torch.as_tensor, elsewhere):
            assert_allclose(order.median(place(tensor)).numpy(force=True), np.median(ranked, 0))


@pytest.mark.parametrize("count", [15, 16, 17, 18])
def test_the_network_sorts_every_column_of_zeros_and_ones(count):
    """A network that does so sorts everything."""
    bits = (np.arange(2**count) >> np.arange(count)[:, None] & 1).astype(np.float32)
    ones = bits.sum(axis=0)
    for drop in range((count + 1) // 2):
        kept = count - 2 * drop
        mean, _ = order.central_mean(mixing.plain(bits), drop, False)
        assert abs(mean * kept - np.clip(ones - drop, 0, kept)).max() < 1e-3


def test_the_plain_sort_joins_its_chunks():
    vectors = torch.from_numpy(np.random.default_rng(0).normal(size=(5, 30_000)))
    assert torch.equal(order.sorted_mean(vectors, 2, False), vectors.median(dim=0).values)


def test_results_are_the_same_bits_on_any_number_of_threads():
    rows = mixing.plain(np.random.default_rng(0).standard_normal((9, 200_001), np.float32))

    def results():
        return gram.centred_gram(rows, -1), *order.central_mean(rows, 2, False)

    alone = results()
    torch.set_num_threads(3)
    try:
        np.testing.assert_equal(results(), alone)
    finally:
        torch.set_num_threads(1)


def test_scatter_has_the_spectrum_of_the_weighted_covariance():
    rng = np.random.default_rng(0)
    rows, shares = rng.normal(size=(7, 3)), rng.dirichlet(np.ones(7))
    covariance = np.cov(rows.T, aweights=shares, ddof=0)
    matrix, trace = gram.scatter(rows @ rows.T, shares)
    assert_allclose(trace * np.linalg.eigvalsh(matrix)[-3:], np.linalg.eigvalsh(covariance))


@pytest.mark.parametrize("seed", range(12))
def test_subset_searches_agree_with_brute_force(seed):
    rng = np.random.default_rng(seed)
    count, drop = int(rng.integers(7, 11)), int(rng.integers(4))
    rows = rng.integers(-3, 4, (count, 2)).astype(float)  # A small grid has many ties.
    distances, subsets = squared(rows), [*map(list, combinations(range(count), count - drop))]

    narrowest = min(subsets, key=lambda subset: squared(rows[subset]).max())
    found = selection.least_diameter(distances, np.argsort(-distances, axis=None), drop)
    assert found.nonzero()[0].tolist() == narrowest

    left, picked = list(range(count)), []
    while len(left) > 2 * drop:
        picked.append(left.pop(krum_scores(rows[left], max(len(left) - drop - 2, 1)).argmin()))
    assert selection.repeated_krum(distances, distances.argsort(), drop).tolist() == picked

    tops = [np.linalg.norm(rows[subset] - rows[subset].mean(axis=0), 2) ** 2 for subset in subsets]
    bound, subset, visited = np.median(tops) + 1e-6, np.array(subsets[0]), []
    while selection.next_tighter(rows @ rows.T, subset, bound):
        visited.append(subset.tolist())
    assert visited == [s for s, top in zip(subsets[1:], tops[1:], strict=True) if top < bound]


@pytest.mark.parametrize("width", range(1, 33))
def test_packing_agrees_with_numpy_and_stays_in_bounds(width):
    for count in (1, 3, 8, 13, 100):
        codes = np.random.default_rng(count).integers(2**width, size=count, dtype=np.uint32)
        expected = np.packbits(codes[:, None] >> np.arange(width) & 1, bitorder="little")
        guarded = np.full(packing.byte_count(count, width) + 8, 0xAA, np.uint8)
        packing.pack(codes, width, guarded[:-8])
        assert guarded.tolist() == [*expected, *[0xAA] * 8]
        unpacked = np.empty(count + 70, np.uint32)
        packing.unpack(guarded[:-8], width, unpacked)
        assert unpacked.tolist() == [*codes, *[0] * 70]
