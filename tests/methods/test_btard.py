import numpy as np
import pytest
import torch
from torch import nn

import phalanx
from phalanx.attacks.cheats import Cheat
from phalanx.core.random import Key
from phalanx.protocols.butterfly.roll import Roll
from tests.methods.test_marina import gradient
from tests.methods.test_robust import LINEAR, NotANumber, play, replicated, training_of
from tests.problems import classification

ROWS = replicated()[0]


def btard(count=7, byzantine=2, method=(), **table):
    heads, method = {"count": count, "byzantine": byzantine}, {"name": "btard-sgd", **dict(method)}
    training = training_of([ROWS] * count, method=method, **table | {"parties": heads})
    return training, lambda: {b["party"]: b["reason"] for b in Roll(training.coordinator).table()}


class Equivocates(Cheat):
    """Commits to one thing and says another."""

    moment: str

    def deviate(self, moment, own, view):
        return own + 1 if moment == self.moment else own


class Complains(Cheat):
    def deviate(self, moment, own, view):
        return own.index_fill(1, torch.tensor(0), True) if moment == "complaints" else own


class Covers(Cheat):
    """Shifts its part far away, and reports whatever makes the projections sum to zero."""

    def deviate(self, moment, own, view):
        if moment == "aggregate":
            return own + 100
        if moment == "report":
            own, mine = own.clone(), slice(len(view.honest), None)
            own[:, mine, 0] = view.honest[:, mine, 0].sum(0)
            own[:, mine, 1] = -view.honest[:, mine, 1].sum(0) / len(own)
        return own


def test_without_clipping_it_is_sgd_over_the_contributors():
    training, _ = btard(method={"lr": 0.5, "batch_size": 4}, aggregator={"radius": 1e100})
    x, seed, resting = np.zeros(6), Key.from_seed(0).seed("first draw"), None
    for round in range(6):
        peers = [peer for peer in range(7) if peer != resting]
        draws = [Key.from_seed(seed).generator("batch", round, peer) for peer in peers]
        batches = [draw.integers(200, size=4) for draw in draws]
        x = x - 0.5 * np.mean([gradient(x, (ROWS[0][b], ROWS[1][b])) for b in batches], axis=0)
        state = play(training)
        seed, resting = int(state["last/draw"]), int(state["pairs"][0, 0])
        np.testing.assert_allclose(state["point"], x, atol=1e-14)


@pytest.mark.parametrize("radius", [None, 0.01])
def test_honest_peers_are_never_doubted_and_their_projections_cancel(radius):
    training, bans = btard(aggregator={"radius": radius})
    state = play(training, 20)
    assert not bans()
    assert "trials" not in state
    distances, projections = state["last/reports"].numpy().T
    clipped = projections * np.minimum(
        1, (radius or np.sort(distances)[:, -3:-2]) / np.maximum(distances, 1e-300)
    )
    assert abs(clipped.sum(axis=1)).max() < 1e-4 * abs(clipped).max()


@pytest.mark.parametrize(
    ("attack", "reason"),
    [
        ("alie", "forged gradient"),
        ({"name": "ipm", "factor": 1000.0}, "forged gradient"),
        ("label-flip", "forged gradient"),
        (NotANumber(), "forged gradient"),
        ("cheating-aggregator", "shifted aggregate"),
        ({"name": "cheating-aggregator", "shift": 1e-4}, "shifted aggregate"),
        ("false-accuser", "false accusation"),
        (Equivocates(moment="published"), "broken commitment"),
        (Equivocates(moment="report"), "false report"),
        (Covers(), "false report"),
    ],
)
def test_cheats_are_banned_and_training_then_converges(attack, reason):
    training, bans = btard(attack=attack)
    state = play(training, 60)
    assert bans() == {5: reason, 6: reason}
    first, last = (np.linalg.norm(gradient(x, ROWS)) for x in (np.zeros(6), state["point"].numpy()))
    assert last < first / 4


def test_a_forger_passes_every_check_but_a_validators():
    training, bans = btard(attack="sign-flip")
    state = play(training)
    while state["pairs"][0, 0] >= 5 or state["pairs"][0, 1] < 5:
        assert not bans()
        state = play(training)
    play(training)
    assert set(bans()) & {5, 6}


def test_a_covered_shift_is_caught_before_it_moves_the_model():
    training, bans = btard(attack=Covers(), aggregator={"radius": 1e6})
    assert not play(training)["point"].any()
    assert set(bans()) == {5, 6}


@pytest.mark.parametrize("attack", [Equivocates(moment="parts"), Complains()])
def test_a_private_dispute_costs_one_honest_peer_for_each_cheat(attack):
    training, bans = btard(attack=attack)
    play(training, 5)
    assert sorted(bans())[2:] == [5, 6]
    assert set(bans().values()) == {"disputed message"}


def test_validators_meet_a_given_peer_as_often_as_chance_says():
    training, _ = btard(count=4, byzantine=0)
    met = 0
    for _ in range(300):
        training.coordinator.state.pop("pairs", None)  # so that everyone contributes
        validator, target = play(training)["pairs"][0]
        met += int(target == 3 and validator < 2)
    # One validator of 4 peers, with 2 of the other 3 counted as honest.
    assert met / 300 == pytest.approx(1 / 4 * 2 / 3, abs=0.06)


@pytest.mark.parametrize(
    ("exchange", "expected"), [("commit", {}), ("publish", {0: "withheld message"})]
)
def test_absence_is_free_until_a_peer_has_committed(exchange, expected):
    training, bans = btard()
    carry = training.runner.exchange

    def without_first(request):
        replies = carry(request)
        lost = request.name == exchange and replies.parties[0] == 0
        return replies.without(np.array([0])) if lost else replies

    training.runner.exchange = without_first
    assert play(training, 4)["point"].any()
    assert bans() == expected


def test_a_network_with_dropout_is_verified_and_resumes(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.2), nn.ReLU(), nn.Linear(8, 2))
    settings = {"method": "btard-sgd", "attack": "alie", "eval_every": 30}
    whole = phalanx.train(model, [ROWS] * 5, rounds=30, **settings)
    phalanx.train(model, [ROWS] * 5, rounds=2, out=tmp_path, **settings)
    resumed = phalanx.train(model, [ROWS] * 5, rounds=30, out=tmp_path, resume=True, **settings)
    assert resumed.summary["final"] == whole.summary["final"]
    assert [ban["party"] for ban in resumed.summary["bans"]] == [4]
    assert "forged gradient" in (tmp_path / "report.html").read_text()


def test_a_step_size_that_diverges_bans_nobody():
    method, objective = {"name": "btard-sgd", "lr": 1e30}, {"l2": 1.0}
    with pytest.raises(phalanx.DivergenceError) as stop:
        phalanx.train(LINEAR, [ROWS] * 5, method=method, objective=objective, eval_every=1000)
    assert stop.value.result.summary["bans"] == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"parties": classification()}, "same rows"),
        ({"aggregator": "median"}, "only centered-clipping"),
        ({"aggregator": {"bucket_size": 2}}, "no bucketing"),
        ({"compressor": "rand-k"}, "whole gradients"),
        ({"method": {"name": "btard-sgd", "validators": 3}}, "from 6 to"),
        ({"model": nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 2))}, "buffers"),
        ({"method": "sgd", "attack": "false-accuser"}, "set method.name to btard-sgd"),
    ],
)
def test_what_cannot_be_verified_is_refused(settings, message):
    with pytest.raises(phalanx.InputError, match=message):
        phalanx.train(**{"model": LINEAR, "parties": [ROWS] * 5, "method": "btard-sgd"} | settings)
