"""Simulated time, against sums done by hand."""

import json
import tomllib

import numpy as np
import pytest
import safetensors.torch
import torch

import phalanx
from phalanx.core.errors import InputError, RunError
from phalanx.core.random import Key
from phalanx.runners.clock import Clock
from phalanx.runners.fleet import Fleet
from tests.federated import PARTIES, end_point, repeated, scalar_run, traced
from tests.problems import classification, quadratic, weights

FEDAVG = {"name": "fedavg", "local_steps": 4}
FEDBUFF = {"name": "fedbuff", "local_steps": 4, "cohort": 2}


def seconds(method, rounds, clock, parties=PARTIES, **settings):
    result = scalar_run(method, rounds, parties, clock=clock, **settings)
    return result.summary["final"]["simulated_seconds"]


def replies(result):
    return [party["replies"] for party in result.summary["participation"]["parties"]]


@pytest.mark.parametrize("method", [FEDAVG, FEDBUFF])
def test_a_full_round_lasts_as_long_as_its_slowest_party(method):
    clock = {"speed": 20, "spread": 10, "latency": 0.5, "bandwidth": 4}
    assert seconds(method, 3, clock) == pytest.approx(3 * (4 / 2 + 2 * (0.5 + 8 / 4)))


def test_a_clock_alone_does_not_change_a_synchronous_run():
    assert end_point(FEDAVG, 5, clock={"jitter": 0.5}) == end_point(FEDAVG, 5)


def test_a_full_gradient_costs_each_party_its_own_rows(tmp_path):
    clock = traced(tmp_path, "party,speed", "0,1", "1,10")
    parties = [repeated(PARTIES[0], 3), repeated(PARTIES[1], 50)]
    method = {"name": "byz-vr-marina", "p": 1e-9}
    assert seconds(method, 3, clock, parties) == pytest.approx(50 / 10 + 2 + 2)


def test_a_deadline_leaves_stragglers_out():
    result = scalar_run(FEDAVG, 5, clock={"speed": 4, "deadline": 3})
    assert result.summary["final"]["simulated_seconds"] == pytest.approx(15)
    assert sorted(replies(result)) == [0, 5]


def test_a_round_outwaits_its_deadline_for_the_replies_that_the_rule_needs(tmp_path):
    clock = traced(tmp_path, "party,speed", "0,4", "1,2", "2,1", "3,0.5", deadline=1.5)
    assert seconds(FEDAVG, 1, clock, PARTIES * 2, byzantine=1) == pytest.approx(4)


@pytest.mark.parametrize("method", [FEDAVG, FEDBUFF])
def test_a_party_fetches_and_delivers_only_while_online(method, tmp_path):
    rows = ["party,speed,start,end", "0,1,,", "1,1,2,3", "1,,7,8"]
    assert seconds(method, 1, traced(tmp_path, *rows)) == 7
    # It fetches again at 7, is done at 11, and waits for the next cycle's first window.
    assert seconds(method, 2, traced(tmp_path, *rows, period=10)) == 12


def test_parties_are_online_for_their_share_of_the_period():
    fleet = Fleet(Clock(online=0.25, period=8), 4000, 0, Key.from_seed(0))
    waits = fleet.next_online(np.arange(4000), np.full(4000, 3.0)) - 3
    assert np.mean(waits == 0) == pytest.approx(0.25, abs=0.03)
    assert waits[waits > 0].mean() == pytest.approx(3, abs=0.1)
    assert fleet.speed.max() / fleet.speed.min() == pytest.approx(10)


@pytest.mark.parametrize("name", ["fedavg", "fedbuff"])
def test_lost_replies_are_tried_again(name):
    method, clock = {"name": name, "local_steps": 1}, {"speed": 1, "dropout": 0.75}
    assert seconds(method, 300, clock, PARTIES[:1]) == pytest.approx(1200, rel=0.15)


def test_those_online_volunteer_first(tmp_path):
    lines = [f"{party},1000," for party in range(196)]
    clock = traced(tmp_path, "party,start,end", *lines, concurrency=2)
    result = scalar_run(FEDBUFF, 20, PARTIES * 100, clock=clock)
    assert sum(replies(result)[-4:]) == 40


@pytest.mark.parametrize("method", [FEDAVG, FEDBUFF])
def test_a_trace_that_ends_fails_the_run_and_keeps_its_result(method, tmp_path):
    clock = traced(tmp_path, "party,speed,end", "0,1,10", "1,1,10")
    with pytest.raises(RunError, match=r"deliver again; extend clock.trace") as failure:
        scalar_run(method, 100, clock=clock)
    assert failure.value.result.summary["rounds"] == 2


def test_a_buffer_that_can_never_fill_is_refused_at_the_start(tmp_path):
    with pytest.raises(InputError, match=r"can never fill.*only 1 of the 2"):
        scalar_run(FEDBUFF, 1, clock=traced(tmp_path, "party,start,end", "0,0,0"))


@pytest.mark.parametrize(
    ("method", "clock", "message"),
    [
        (FEDBUFF, {"concurrency": 1}, "can never fill"),
        (FEDBUFF, {"concurrency": 3}, "more than the 2 parties"),
        (FEDBUFF, {"dropout": 1}, "clock.dropout"),
        (FEDBUFF, {"online": 0, "period": 5}, "clock.online"),
        (FEDBUFF, {"deadline": 1}, "for synchronous methods"),
        (FEDAVG, {"concurrency": 2}, "for asynchronous methods"),
        (FEDAVG, {"online": 0.5}, "needs clock.period"),
        (FEDAVG, {"period": 5}, "needs clock.online"),
        (FEDAVG, {"link_spread": 2}, "needs clock.bandwidth"),
        (FEDAVG, {"rushing": True}, "needs an attack"),
        (FEDAVG, {"trace": "nowhere.csv"}, "nowhere.csv"),
        ({"name": "d-psgd"}, {}, "not between neighbours"),
    ],
)
def test_a_clock_that_cannot_work_is_refused(method, clock, message):
    with pytest.raises(InputError, match=message):
        scalar_run(method, 1, clock=clock)


ROUGH = {"jitter": 0.3, "dropout": 0.2, "online": 0.6, "period": 3, "bandwidth": 500}


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr("phalanx.report.run.render_run", lambda path: "")


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(
    ("method", "clock"),
    [
        ({"name": "cc-fedams", "cohort": 3, "fewest_steps": 2}, {"concurrency": 7}),
        ({"name": "scaffold", "cohort": 6, "server": "yogi"}, {"deadline": 2}),
        ({"name": "fednova", "cohort": 4, "local_epochs": 2}, {}),
        ({"name": "byz-vr-marina", "p": 0.1}, {"deadline": 2}),
    ],
)
def test_a_run_repeats_and_resumes_bit_for_bit(method, clock, tmp_path):
    def train(**options):
        settings = {"method": method, "clock": ROUGH | clock, "attack": "alie", "byzantine": 1}
        return phalanx.train("logistic", classification(12), eval_every=5, **settings, **options)

    whole = train(rounds=30)
    train(rounds=15, out=tmp_path)
    resumed = train(rounds=30, out=tmp_path, resume=True)
    assert torch.equal(weights(resumed), weights(whole))
    for key in ("final", "participation", "staleness"):
        assert resumed.summary.get(key) == whole.summary.get(key)
    assert not torch.equal(weights(train(rounds=30, seed=1)), weights(whole))


@pytest.mark.usefixtures("no_report")
def test_a_run_does_not_resume_on_other_devices(tmp_path):
    scalar_run(FEDBUFF, 2, clock=traced(tmp_path, "party,speed", "0,1"), out=tmp_path / "run")
    clock = traced(tmp_path, "party,speed", "0,2")
    with pytest.raises(InputError, match="have changed"):
        scalar_run(FEDBUFF, 4, clock=clock, out=tmp_path / "run", resume=True)


@pytest.mark.usefixtures("no_report")
def test_only_the_versions_in_use_are_kept(tmp_path):
    scalar_run(FEDBUFF, 500, [quadratic(1, 1)] * 50, clock={"concurrency": 6}, out=tmp_path)
    stored = safetensors.torch.load_file(tmp_path / "checkpoint.safetensors")
    assert 1 <= sum(name.startswith("runner/versions/") for name in stored) <= 4


def test_from_the_command_line(command, tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/devices.csv").write_text("party,speed\n0,5\n")
    (tmp_path / "job/run.toml").write_text(
        'rounds = 20\ndata.train = "builtin:iris"\nclock.trace = "devices.csv"\n'
        'method = { name = "cc-fedadam", local_epochs = 2 }\n'
    )
    assert command("run", "job/run.toml", "method.server.lr=0.02", "--out", "a").returncode == 0
    settings = tomllib.loads((tmp_path / "a/experiment.toml").read_text())
    assert (settings["method"]["server"]["name"], settings["method"]["server"]["lr"]) == (
        "adam",
        0.02,
    )
    page = (tmp_path / "a/report.html").read_text()
    assert "Simulated time and participation" in page
    assert "<h2>Staleness" in page
    summary = json.loads((tmp_path / "a/summary.json").read_text())
    assert phalanx.run(tmp_path / "a/experiment.toml").summary["final"] == summary["final"]

    (tmp_path / "job/devices.csv").write_text("party,speed\n0,5\n7,5\n")
    refused = command("run", "job/run.toml", "--out", "b")
    assert refused.returncode == 2
    assert "line 3: party is 7, but the 5 parties are numbered 0 to 4" in refused.stderr
