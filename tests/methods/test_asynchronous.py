"""Asynchronous methods, against closed forms and a one-event-at-a-time simulator."""

import numpy as np
import pytest

import phalanx
from phalanx.protocols.local.discounts import Discount
from tests.federated import PARTIES, end_point, repeated, scalar_run, traced
from tests.problems import Always100, classification, quadratic


def test_autonomous_fedgm_is_fedgm_with_the_step_multiplied_by_the_step_count():
    method = {"name": "autonomous-fedgm", "cohort": 2, "local_steps": 2, "server": {"lr": 4}}
    assert end_point(method, 3) == pytest.approx(2.0346877788, abs=1e-9)


def test_normalising_removes_the_bias_of_unequal_work():
    method = {"name": "autonomous-fedgm", "cohort": 2, "lr": 0.01, "local_epochs": 1}
    parties = [repeated(PARTIES[0], 10), PARTIES[1]]
    end = end_point(method | {"server": {"name": "sgd", "lr": 40}}, 30, parties)
    assert end == pytest.approx(3.033229599, abs=1e-9)


def test_fedbuff_without_delay_is_fedavg():
    shared = {"cohort": 2, "local_steps": 3, "server": {"lr": 1.5}}
    assert end_point({"name": "fedbuff", **shared}, 4) == end_point({"name": "fedavg", **shared}, 4)


def test_fedasync_without_delay_is_fedbuff_with_a_buffer_of_one():
    buffered = {"name": "fedbuff", "cohort": 1, "server": {"lr": 0.6}}
    mixed, expected = (
        end_point(method, 9, clock={"concurrency": 1})
        for method in ({"name": "fedasync"}, buffered)
    )
    assert mixed == pytest.approx(expected, abs=1e-12)


def test_discounts():
    staleness = np.array([0, 3, 8])
    assert Discount.make("polynomial").weights(staleness) == pytest.approx([1, 1 / 2, 1 / 3])
    assert Discount.make("hinge").weights(staleness) == pytest.approx([1, 1, 1 / 3])
    assert Discount.make("none").weights(staleness).tolist() == [1, 1, 1]


CURVES = [(1, 4), (2, -2), (3, 0), (4, 5), (2, 1)]
STEPS = [1, 3, 2, 5, 4]
SPEEDS = [1.13, 7.3, 0.71, 2.93, 11.9]


def simulate(name, buffer, rounds):
    """The model, the time and every staleness. Each party is at work or in the buffer."""
    x, now, jobs, delays = 0.0, 0.0, {}, []
    for round in range(rounds):
        for party, (curvature, centre) in enumerate(CURVES):
            y = centre + (x - centre) * (1 - 0.1 * curvature) ** STEPS[party]
            jobs.setdefault(party, (now + STEPS[party] / SPEEDS[party], round, x, y))
        step = 0.0
        for party in sorted(jobs, key=jobs.get)[:buffer]:
            now, version, start, y = jobs.pop(party)
            delays.append(round - version)
            discount = (1 + round - version) ** -0.5
            step += {
                "autonomous-fedgm": (start - y) / STEPS[party],
                "fedbuff": discount * (start - y),
                "fedasync": 0.6 * discount * (x - y),
            }[name]
        x -= step / buffer
    return x, now, delays


@pytest.mark.parametrize(
    ("name", "buffer"), [("autonomous-fedgm", 2), ("fedbuff", 3), ("fedasync", 1), ("fedasync", 2)]
)
def test_stale_updates_follow_an_independent_simulator(name, buffer, tmp_path):
    clock = traced(tmp_path, "party,speed", *(f"{i},{speed}" for i, speed in enumerate(SPEEDS)))
    parties = [repeated(quadratic(*curve), k) for curve, k in zip(CURVES, STEPS, strict=True)]
    method = {"name": name, "cohort": buffer, "local_epochs": 1, "server": {"name": "sgd", "lr": 1}}
    result = scalar_run(method, 40, parties, clock=clock)
    x, now, delays = simulate(name, buffer, 40)
    assert result.model.weight.item() == pytest.approx(x, abs=1e-12)
    assert result.summary["final"]["simulated_seconds"] == pytest.approx(now)
    assert result.summary["staleness"] == np.bincount(delays).tolist()
    assert result.summary["final"]["mean_staleness"] == pytest.approx(np.mean(delays))


def test_the_steps_that_were_timed_are_the_steps_that_are_taken():
    """Two equal parties work without a pause, so time and work differ by less than one job."""
    method = {"name": "fedbuff", "cohort": 1, "local_steps": 9, "fewest_steps": 1}
    for row in scalar_run(method, 100, clock={"speed": 1, "spread": 1}, eval_every=5).history:
        assert 0 <= 2 * row["simulated_seconds"] - row["sample_gradients"] <= 9
    assert row["sample_gradients"] == pytest.approx(500, abs=80)


def test_a_schedule_scales_the_coordinators_step():
    method = {"name": "fedbuff", "local_steps": 2, "schedule": {"name": "step", "every": 1}}
    assert end_point(method, 2, [quadratic(1, 1)]) == pytest.approx(0.19 + 0.1 * 0.19 * 0.81)


def test_one_instant_attacker_gets_one_place_in_each_buffer():
    parties = [quadratic(1, 2)] * 19
    method = {"name": "fedbuff", "cohort": 3, "server": {"lr": 0.5}}
    settings = {"count": 20, "byzantine": 1, "attack": Always100(), "clock": {"rushing": True}}
    result = scalar_run(method, 300, parties, aggregator="median", **settings)
    assert result.summary["participation"]["parties"][-1]["replies"] == 300
    assert result.summary["participation"]["replies"] == 900
    assert result.model.weight.item() == pytest.approx(2, abs=1e-3)
    assert end_point(method, 20, parties, aggregator="mean", **settings) < -50


@pytest.mark.parametrize(
    "name",
    [
        *("fedavg", "fedprox", "scaffold", "fednova", "fedavgm", "fedgm", "fedadagrad", "fedadam"),
        *("fedams", "fedyogi", "autonomous-fedgm", "cc-fedadagrad", "cc-fedadam", "cc-fedams"),
        *("fedbuff", "fedasync"),
    ],
)
def test_every_method_learns_with_its_defaults(name):
    parties = classification(parties=12, classes=3, shift=0.5)
    result = phalanx.train("logistic", parties, method=name, rounds=150, eval_every=150)
    assert result.history[-1]["loss"] < 0.7 * result.history[0]["loss"]


@pytest.mark.parametrize("name", ["autonomous-fedgm", "fedbuff", "fedasync"])
@pytest.mark.parametrize("spread", [1, 10])
def test_the_default_steps_survive_staleness_at_the_sharpest_curvature(name, spread):
    result = scalar_run(name, 300, [quadratic(1, 2)] * 100, clock={"spread": spread})
    assert result.summary["final"]["mean_staleness"] > 5
    assert result.model.weight.item() == pytest.approx(2, abs=0.02)


@pytest.mark.parametrize(
    ("name", "settings", "buffer"),
    [
        ("cc-fedadam", {}, 10),
        ("cc-fedadam", {"aggregator": "median"}, 10),
        ("cc-fedadam", {"byzantine": 6}, 18),
        ("cc-fedadam", {"byzantine": 14}, 30),
        ("cc-fedadam", {"byzantine": 4, "aggregator": "bulyan"}, 19),
        ("fedasync", {}, 1),
        ("fedasync", {"byzantine": 2}, 6),
    ],
)
def test_the_default_buffer_outnumbers_the_tolerated(name, settings, buffer):
    summary = scalar_run(name, 2, PARTIES * 15, **settings).summary
    assert summary["participation"]["replies"] == 2 * buffer
    assert f"Byzantine of {buffer} parties" in summary["guarantee"]


def test_a_robust_rule_saves_cc_fedadam_from_a_fifth_of_the_parties():
    parties = classification(parties=16, classes=3)

    def loss(**settings):
        method = {"name": "cc-fedadam", "local_steps": 3, "server": {"lr": 0.03}}
        settings |= {"method": method, "byzantine": 4, "rounds": 120, "eval_every": 120}
        return phalanx.train("logistic", parties, **settings).summary["final"]["loss"]

    attacked = {"count": 20, "attack": {"name": "ipm", "factor": 10}}
    clean = loss()
    assert loss(**attacked) < 1.3 * clean
    assert loss(**attacked, aggregator="mean") > 3 * clean


@pytest.mark.parametrize(
    ("method", "lr"),
    [
        ({"name": "fedbuff"}, 1 / 2),
        ({"name": "fedbuff", "discount": "none"}, 1 / 4),
        ({"name": "autonomous-fedgm", "fewest_steps": 2}, 6 / 4),
        ({"name": "autonomous-fedgm", "local_epochs": 3}, 3 / 4),
        ({"name": "autonomous-fedgm", "server": {"lr": 1}}, 1),
        ({"name": "cc-fedadam"}, 0.01),
    ],
)
def test_the_default_server_step_allows_for_four_buffers_in_flight(method, lr):
    result = scalar_run(method | {"cohort": 2}, 1, PARTIES * 4)
    assert result.settings["method"]["server"]["lr"] == pytest.approx(lr)
