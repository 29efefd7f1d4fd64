from dataclasses import replace

import numpy as np
import pytest
import torch
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import phalanx
from phalanx.compressors.base import DENSE
from phalanx.core.errors import RunError
from phalanx.core.messages import Request
from phalanx.privacy.bonawitz import Accusation, Member, Refusal
from phalanx.privacy.buckets import Buckets
from phalanx.privacy.masks import FixedPoint
from phalanx.protocols.private.rules import METHODS
from tests.private_runs import prepared, tap
from tests.problems import classification, weights

MASKED = {"secure_aggregation": True}
STAGES = ["estimate", "mask-share", "mask-send", "mask-reveal"]


def gather(vectors, change=None, privacy=None, **table):
    """What the coordinator gets when the parties' vectors are these, and what crossed the wire."""
    settings = {"method": {"name": "sgd", "lr": 1.0}, **table}
    training = prepared(classification(len(vectors)), privacy=MASKED | (privacy or {}), **settings)
    coordinator, masker = training.coordinator, training.runner.site.guard._masker
    point = coordinator.state["point"]
    masker._terms = replace(masker._terms, tamper=lambda _, asked, __: vectors[asked].to(point))
    seen = tap(training, change)
    request = Request("estimate", 0, {"point": point}, codec=DENSE, size=vectors.shape[1])
    return coordinator.gather(request), seen, coordinator.details()["privacy"]


def dropping(lost):
    """Loses the replies of `lost[stage]`."""

    def change(request, replies):
        rows = np.flatnonzero(np.isin(replies.parties, lost.get(request.name, [])))
        return replace(replies.without(rows), faulty=0)

    return change


def random_vectors(count, size=50):
    return torch.randn(count, size, generator=torch.Generator().manual_seed(0)).double()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "lost",
    [
        {},
        *({stage: [1, 8]} for stage in STAGES),
        {stage: [2 * i] for i, stage in enumerate(STAGES)},
    ],
    ids=["nobody", *STAGES, "every stage"],
)
def test_masked_sums_equal_plain_sums(lost, dtype):
    vectors = random_vectors(9).clamp(-1, 1)
    vectors[:, :4] = torch.tensor([4.0, -4.0, 1e30, -5.0])
    replies, _, terms = gather(vectors, dropping(lost), {"limit": 4.0}, dtype=dtype)
    absent = [party for stage in STAGES[:3] for party in lost.get(stage, [])]
    plain = vectors[np.setdiff1d(range(9), absent)].clamp(-4, 4).mean(dim=0)
    rounding = 8 * torch.finfo(replies.vectors.dtype).eps
    assert (replies.vectors[0] - plain).abs().max() <= terms["resolution"] / 2 + rounding
    assert terms["resolution"] <= 2.0 ** (-24 if dtype == "float32" else -56)


@given(
    st.sampled_from([4, 8]), st.floats(1e-6, 1e12), st.integers(3, 127), st.sampled_from([-1, 1])
)
def test_sums_at_the_limit_cannot_overflow(itemsize, limit, members, sign):
    code = FixedPoint(itemsize, limit, members)
    words = code.encode(np.array([sign * limit, sign * 1e300]), code.blank(1, 2)[0])
    total = code.decode(np.tile(words, (members, 1)).sum(axis=0, dtype=words.dtype))
    assert total == pytest.approx(
        [sign * limit * members] * 2, abs=members * code.resolution, rel=1e-15
    )


def test_one_masked_message_looks_uniform():
    _, seen, _ = gather(torch.zeros(3, 60_000), dtype="float32")
    messages = seen[2][1].extras["payload"].numpy()
    for words in (messages[0], messages[0] + messages[1], messages.sum(axis=0, dtype=np.int32)):
        assert stats.kstest(words / 2.0**32 + 0.5, "uniform").pvalue > 1e-8
        for byte in words.view(np.uint8).reshape(-1, 4).T:
            assert stats.chisquare(np.bincount(byte, minlength=256)).pvalue > 1e-8
        assert abs(np.corrcoef(words[:-32768], words[32768:])[0, 1]) < 0.04


ROBUST = {"aggregator": "median", "parties": {"byzantine": 1}}


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("garbage", ["random", "zeros"])
def test_garbage_spoils_only_its_own_bucket(stage, garbage):
    def change(request, replies):
        if request.name == stage:
            row = replies.extras["payload"][0].numpy().view(np.uint8)
            row[:] = np.random.default_rng(0).integers(256, size=row.shape) * (garbage == "random")
        return replies

    vectors = random_vectors(9)
    replies, _, _ = gather(vectors, change, **ROBUST)
    assert (replies.parties.tolist(), replies.faulty) == ([1, 2], 1)
    expected = torch.stack([vectors[1::3].mean(dim=0), vectors[2::3].mean(dim=0)])
    torch.testing.assert_close(replies.vectors, expected)


def test_a_non_finite_vector_is_screened_with_its_bucket():
    vectors = random_vectors(9)
    vectors[4, 7] = torch.nan
    replies, _, _ = gather(vectors, **ROBUST)
    assert (replies.parties.tolist(), replies.faulty) == ([0, 2], 1)


def test_buckets_of_unequal_size_still_give_the_mean():
    vectors = random_vectors(10)
    replies, _, _ = gather(vectors, dropping({"mask-send": [0]}), {"bucket_size": 3})
    torch.testing.assert_close(replies.vectors[0], vectors[1:].mean(dim=0))


@pytest.mark.parametrize("stage", STAGES)
def test_too_few_parties_release_nothing(stage):
    asked, lose = [], dropping({stage: [0, 1]})

    def change(request, replies):
        asked.append(request.name)
        return lose(request, replies)

    with pytest.raises(RunError, match="too few parties are left to unmask round 0: 2 of 4"):
        gather(random_vectors(4), change)
    assert asked.count("mask-reveal") == (stage == "mask-reveal")


def test_a_party_that_restarts_mid_round_counts_as_absent():
    training = prepared(classification(4), privacy=MASKED, method="sgd", rounds=1)

    def restart(request, replies):
        if request.name == "mask-share":
            del training.runner.site.guard._masker._members[2]
        return replies

    seen = tap(training, restart)
    assert training.run().summary["status"] == "finished"
    assert seen[-1][0].parties.tolist() == [0, 1, 3]


class Signer:
    def __init__(self, keys, party):
        self.keys, self.party = keys, party

    def sign(self, message):
        return self.keys[self.party].sign(message)

    def verify(self, party, message, proof):
        try:
            self.keys[party].public_key().verify(proof, message)
        except InvalidSignature:
            return False
        return True


def test_substituted_or_replayed_keys_are_refused():
    keys = [Ed25519PrivateKey.generate() for _ in range(4)]

    def member(party, signer=None, context=b"round 1"):
        return Member(party, range(3), context, Signer(keys, party if signer is None else signer))

    def share_with(third):
        first = member(0)
        return first.share({0: first.advertise(), 1: member(1).advertise(), 2: third.advertise()})

    assert set(share_with(member(2))) == {1, 2}
    for impostor in (member(2, signer=3), member(2, context=b"round 0"), member(1)):
        with pytest.raises(Accusation):
            share_with(impostor)


def test_a_member_reveals_for_one_set_and_never_for_too_few():
    def masked():
        members = [Member(party, range(4), b"", None) for party in range(4)]
        adverts = {m.party: m.advertise() for m in members}
        parcels = [m.share(adverts) for m in members]
        members[0].mask(np.zeros(1, np.int32), {p: parcels[p].get(0) for p in range(4)})
        return members[0]

    for survivors in ([0], [0, 1], [1, 2, 3], [0, 1, 7]):
        with pytest.raises(Refusal):
            masked().reveal(survivors)
    member = masked()
    assert set(member.reveal([0, 1, 2, 3])) == {0, 1, 2, 3}
    assert member.reveal([0, 1, 2, 3]) == member.reveal([3, 2, 1, 0])
    with pytest.raises(Refusal):
        member.reveal([0, 1, 2])


@pytest.mark.parametrize(
    ("parties", "size", "needed", "spare"),
    [(9, 3, 3, 0), (12, 4, 3, 1), (12, 3, 3, 1), (10, 10, 1, 4)],
)
def test_how_many_may_be_absent(parties, size, needed, spare):
    assert Buckets(parties, size).spare(needed) == spare


@pytest.mark.parametrize("method", METHODS["secure aggregation"])
def test_a_masked_run_gives_the_plain_model(method):
    settings = {"method": method, "aggregator": "mean", "byzantine": 0, "rounds": 3}
    plain, masked = (
        phalanx.train("logistic", classification(3), privacy=privacy, eval_every=3, **settings)
        for privacy in (None, MASKED)
    )
    assert weights(plain).abs().max() > 1e-4
    torch.testing.assert_close(weights(masked), weights(plain), rtol=0, atol=1e-8)
    assert masked.summary["suspicion"] == []
    assert list(masked.summary["final"]) == ["loss"]


def test_masking_does_not_lengthen_a_clipped_update():
    privacy = {"epsilon": 1, "unit": "party", "clip": 1e-3, "limit": 1e4}
    _, _, terms = gather(torch.zeros(3, 400), privacy=privacy, dtype="float32")
    assert terms["resolution"] * 400**0.5 < 1e-6 * privacy["clip"]


def test_robustness_and_secrecy_together():
    def loss(**settings):
        attack = {"name": "ipm", "factor": 50.0}
        settings |= {"privacy": MASKED, "attack": attack, "rounds": 25, "method": {"lr": 1.0}}
        return phalanx.train("logistic", classification(9), **settings).metrics["loss"]

    assert loss().iloc[-1] < 0.6 < 1 < loss(aggregator="mean").iloc[-1]
