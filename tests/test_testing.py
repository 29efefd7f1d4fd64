"""The conformance checks pass every built-in part, and catch each fault that they look for."""

import pytest
import torch

from phalanx.aggregators import Aggregator, Median
from phalanx.attacks import Attack
from phalanx.compressors import Compressor, Dense, RandK, TopK
from phalanx.core.parts import Trait
from phalanx.testing import check_aggregator, check_attack, check_compressor


@pytest.mark.parametrize("name", Aggregator.members())
def test_every_aggregator_conforms(name):
    check_aggregator(name)


@pytest.mark.parametrize("pre", [["nnm"], ["bucketing"], ["arc", "bucketing", "nnm"]])
def test_chains_conform(pre):
    check_aggregator({"name": "geometric-median", "pre": pre})


@pytest.mark.parametrize("name", Attack.members())
def test_every_attack_conforms(name):
    check_attack(name)


@pytest.mark.parametrize("name", Compressor.members())
def test_every_compressor_conforms(name):
    check_compressor(name)


def uncentred_krum(vectors):
    squares = vectors.square().sum(dim=1)
    distances = squares + squares[:, None] - 2 * vectors @ vectors.T
    return vectors[distances.sort().values[:, : len(vectors) - 2].sum(dim=1).argmin()]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda v: v.mean(dim=0), "from the honest mean"),
        (uncentred_krum, "float32 of spread 1e-05 .* from the honest mean"),
        (lambda v: v.mul_(2)[0], "changed its input"),
        (lambda v: v[torch.randint(len(v), ())], "global generator"),
        (lambda v: v[:1], "gave shape"),
        (lambda v: v[0].float(), "gave torch.float32"),
        (lambda v: v[0].numpy(), "not a tensor"),
        (lambda v: v[0] / 0, "not finite"),
    ],
)
def test_a_faulty_aggregator_is_caught(function, message):
    class Faulty(Aggregator):
        def aggregate(self, vectors, byzantine):
            return function(vectors)

    with pytest.raises(AssertionError, match=message):
        check_aggregator(Faulty())


def test_a_subclass_of_a_built_in_rule_is_the_one_checked():
    class Doubled(Median):
        def aggregate(self, vectors, byzantine):
            return 2 * super().aggregate(vectors, byzantine)

    with pytest.raises(AssertionError, match="from the honest mean"):
        check_aggregator(Doubled())


def test_an_attack_with_hidden_state_is_caught():
    calls = []

    class Counting(Attack):
        def forge(self, view):
            calls.append(None)
            return view.honest[0] * len(calls)

    with pytest.raises(AssertionError, match="two results"):
        check_attack(Counting())


class Boastful(RandK):
    def variance(self, size):
        return super().variance(size) / 2


class SecretlyBiased(TopK):
    def offers(self):
        return frozenset({Trait.UNBIASED_COMPRESSOR})


class OneStream(RandK):
    def compress(self, vectors, seed, parties):
        return super().compress(vectors, seed, parties - parties[0])


class Trusting(Dense):
    def decompress(self, message, size):
        if message["values"].isnan().any():
            raise ValueError
        return message["values"]


class Oversized(Dense):
    def compress(self, vectors, seed, parties):
        return {"values": vectors.double()}


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (Boastful, "above variance"),
        (SecretlyBiased, "is biased"),
        (OneStream, "depend on the others"),
        (Trusting, "arbitrary bytes"),
        (Oversized, "in values, gave torch.float64"),
    ],
)
def test_a_faulty_compressor_is_caught(faulty, message):
    with pytest.raises(AssertionError, match=message):
        check_compressor(faulty())
