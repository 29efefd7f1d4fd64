"""Each compressor's distribution, its bytes, and what it makes of messages that are not valid."""

import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.stats import chisquare

import phalanx
from phalanx import InputError
from phalanx.aggregators.defence import screen
from phalanx.compressors import Compressor, Natural, Qsgd, RandK, TopK
from tests.devices import elsewhere
from tests.problems import classification

LOSSY = [RandK(fraction=0.3), TopK(fraction=0.3), Qsgd(levels=5), Natural()]
DRAWS = 20_000

each_compressor = pytest.mark.parametrize("compressor", LOSSY, ids=lambda part: part.name)
each_type = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def normal(*shape, dtype=torch.float64):
    return torch.from_numpy(np.random.default_rng(0).normal(size=shape)).to(dtype)


def encode(compressor, vectors, seed=0):
    return compressor.compress(vectors, seed, np.arange(len(vectors)))


def round_trip(compressor, vectors, seed=0):
    return compressor.decompress(encode(compressor, vectors, seed), vectors.shape[1])


def draws(compressor, values, dtype=torch.float64):
    vector = torch.tensor(values, dtype=dtype)
    decoded = round_trip(compressor, vector.repeat(DRAWS, 1)).double()
    return decoded, (decoded - vector).square().sum(dim=1).mean().item()


def test_rand_k_is_uniform_over_subsets_and_meets_its_variance_with_equality():
    vector, compressor = np.array([1.0, -2, 3, 4, 5]), RandK(fraction=0.4)
    outcomes, counts = np.unique(draws(compressor, vector)[0], axis=0, return_counts=True)
    assert np.count_nonzero(outcomes, axis=1).tolist() == [2] * 10
    assert chisquare(counts).pvalue > 1e-3
    assert_allclose(outcomes.mean(axis=0), vector)
    assert compressor.variance(5) == 1.5
    assert ((outcomes - vector) ** 2).sum(axis=1).mean() == pytest.approx(1.5 * 55)


@each_type
def test_qsgd_with_one_level(dtype):
    decoded, error = draws(Qsgd(levels=1), [3, -4], dtype)
    assert decoded.unique().tolist() == [-5, 0, 5]
    assert_allclose(decoded.mean(dim=0), [3, -4], atol=0.06)
    assert error == pytest.approx(10, rel=0.02)


@pytest.mark.parametrize("levels", [1, 2, 127, 128, 2**14, 2**23 - 1])
def test_qsgd_rounds_to_a_neighbouring_level(levels):
    vectors = normal(3, 101)
    vectors[0, 1:] = 0
    step = vectors.norm(dim=1, keepdim=True) / levels
    rounded = round_trip(Qsgd(levels=levels), vectors) / step
    assert_allclose(rounded, rounded.round(), atol=1e-6, rtol=0)
    assert (rounded - vectors / step).abs().max() < 1


@each_type
def test_natural_compression_at_its_worst_and_on_powers_of_two(dtype):
    decoded, error = draws(Natural(), [-4 / 3], dtype)
    assert decoded.unique().tolist() == [-2, -1]
    assert error == pytest.approx(2 / 9, rel=0.02)
    assert Natural().variance(1) * (4 / 3) ** 2 == pytest.approx(2 / 9)
    assert draws(Natural(), [0, 1, -0.25, 2.0**100, 2.0**-100], dtype)[1] == 0


@pytest.mark.parametrize("compressor", [Natural(), Qsgd(levels=300)], ids=lambda part: part.name)
def test_roundings_are_independent_across_coordinates_parties_and_seeds(compressor):
    vectors = torch.full((3, 40_000), 1.5)
    rows = torch.cat([round_trip(compressor, vectors, seed) for seed in (0, 1)]).numpy()
    assert_allclose(rows.mean(axis=1), 1.5, atol=0.01)
    shifted = [np.roll(rows[0], lag) for lag in (1, 2, 64, 2**15)]
    assert_allclose(np.corrcoef([*rows, *shifted]), np.eye(10), atol=0.025)


def test_top_k_on_equal_magnitudes_keeps_exactly_the_first():
    decoded, error = draws(TopK(fraction=0.3), [1.0] * 10)
    assert decoded[0].tolist() == [1] * 3 + [0] * 7
    assert error == 7 == pytest.approx(10 * TopK(fraction=0.3).variance(10))


@each_type
@pytest.mark.parametrize(("size", "fraction"), [(1, 0.1), (64, 1), (65, 0.5), (20_000, 0.01)])
def test_top_k_agrees_with_a_stable_sort(dtype, size, fraction):
    vectors, compressor = (4 * normal(3, size, dtype=dtype)).round(), TopK(fraction=fraction)
    top = vectors.abs().argsort(descending=True, stable=True)[:, : compressor.kept(size)]
    expected = torch.zeros_like(vectors).scatter(1, top, vectors.gather(1, top))
    assert torch.equal(round_trip(compressor, vectors), expected)


@each_type
@pytest.mark.parametrize("size", [1, 123, 1024, 1025])
def test_messages_take_the_stated_bits(dtype, size):
    float_bits, kept = 8 * dtype.itemsize, math.ceil(0.3 * size)
    bits = [
        kept * float_bits + 64,
        kept * (float_bits + max(math.ceil(math.log2(size)), 1)),
        float_bits + size * (1 + math.ceil(math.log2(5 + 1))),
        size * (9 if float_bits == 32 else 12),
    ]
    for compressor, expected in zip(LOSSY, bits, strict=True):
        message = encode(compressor, normal(1, size, dtype=dtype))
        assert sum(array.nbytes for array in message.values()) == math.ceil(expected / 8)


def test_a_run_counts_the_packed_bytes():
    method = {"name": "br-csgd", "lr": 0.1}
    shares, model = classification(features=100), torch.nn.Linear(100, 1, bias=False)
    metrics = phalanx.train(model, shares, method=method, compressor="natural", rounds=4).metrics
    assert metrics["bytes_up"].iloc[-1] == 4 * 5 * 150


@each_compressor
def test_other_devices_get_the_same_messages(compressor):
    vectors = normal(4, 50)
    message, expected = encode(compressor, elsewhere(vectors)), encode(compressor, vectors)
    for name, array in expected.items():
        assert_allclose(message[name].numpy(force=True), array)
    decoded = compressor.decompress({name: elsewhere(v) for name, v in expected.items()}, 50)
    assert_allclose(decoded.numpy(force=True), round_trip(compressor, vectors))


@each_compressor
def test_a_large_stack_is_split_over_threads_without_changing_a_row(compressor):
    vectors = normal(7, 120_001, dtype=torch.float32)
    together = round_trip(compressor, vectors)
    for party in range(7):
        alone = compressor.compress(vectors[party, None], 0, np.array([party]))
        assert torch.equal(compressor.decompress(alone, 120_001)[0], together[party])


@each_type
@pytest.mark.parametrize("compressor", LOSSY[1:], ids=lambda part: part.name)
def test_a_diverged_vector_is_not_hidden_from_the_screen(compressor, dtype):
    vectors = normal(4, 20, dtype=dtype)
    vectors[1:, 7] = torch.tensor([math.nan, -math.inf, torch.finfo(dtype).max], dtype=dtype)
    assert screen(round_trip(compressor, vectors)).tolist() == [1, 2, 3]


def test_invalid_messages_are_rejected_one_by_one():
    def packed(*rows):
        return torch.tensor(rows, dtype=torch.uint8)[:, None]

    # Two positions of three bits: in order, repeated, falling, and past the end.
    positions = packed(1 | 4 << 3, 1 | 1 << 3, 4 | 1 << 3, 1 | 5 << 3)
    decoded = TopK(fraction=0.4).decompress({"values": torch.ones(4, 2), "positions": positions}, 5)
    assert decoded[0].tolist() == [0, 1, 0, 0, 1]
    assert screen(decoded).tolist() == [1, 2, 3]
    # Level 5 with a minus sign, level 6 of 5, and a negative norm.
    message = {"norm": torch.tensor([10.0, 10, -10]), "codes": packed(11, 12, 2)}
    decoded = Qsgd(levels=5).decompress(message, 1)
    assert decoded[0] == -10
    assert screen(decoded).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"name": "top-k", "fraction": 0}, "compressor.fraction"),
        ({"name": "rand-k", "fraction": 10}, "compressor.fraction"),
        ({"name": "qsgd", "levels": 0}, "compressor.levels"),
        ({"name": "qsgd", "levels": 2**23}, "compressor.levels"),
        ("topk", "did you mean 'top-k'"),
    ],
)
def test_bad_settings_are_refused(spec, message):
    with pytest.raises(InputError, match=message):
        Compressor.make(spec)


def test_top_k_is_refused_where_a_method_needs_no_bias():
    with pytest.raises(InputError, match="unbiased"):
        phalanx.train(
            torch.nn.Linear(6, 1), classification(), method="byz-vr-marina", compressor="top-k"
        )
