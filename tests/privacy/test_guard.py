"""A site that is questioned by a coordinator that does not follow the plan."""

import numpy as np
import pytest
import torch

from phalanx.core.errors import BudgetSpent, InputError, RunError
from phalanx.core.messages import Request
from phalanx.core.random import Key
from phalanx.data.holdings import Holdings
from phalanx.data.schema import declared_schema
from phalanx.privacy import Terms
from phalanx.protocols.plan import Plan
from phalanx.protocols.site import Site
from tests.private_runs import DECLARED, sources
from tests.problems import classification

ME = np.array([0])
POINT = {"point": torch.zeros(7, dtype=torch.float64)}
NOISE = {"noise_multiplier": 2.0, "clip": 1.0, "rows": 100}


def site_for(privacy, terms=None, **table):
    plan = Plan.make({"data": DECLARED, "rounds": 5, "privacy": privacy, **table})
    train, test = sources(classification(2, rows=100))
    holdings = Holdings([train], [test], np.zeros(5, np.int64), np.full(5, 100))
    return Site(plan, holdings, ME, Key.from_seed(0), terms=terms or Terms())


def measure(site, run="a"):
    schema = declared_schema(site.plan.data, "classes").table()
    return site.survey(Request("measure", 0, {}, {"schema": schema, "seed": 0, "run": run}), ME)


def start(site, privacy=NOISE, **method):
    changes = {"method": {"lr": 0.1, **method}, "objective": {}, "privacy": privacy}
    site.survey(Request("start", 0, {}, changes), ME)
    return site


def started(terms=None, epsilon=3.0, **table):
    site = site_for({"epsilon": epsilon}, terms, **table)
    measure(site)
    return start(site)


def told(site, question):
    statements = site.survey(Request(question, 0, POINT), ME)
    return [{**{k: v.tolist() for k, v in s.arrays.items()}, **s.settings} for s in statements]


def test_nothing_about_the_rows_is_told():
    site = site_for({"epsilon": 3.0, "rows": 100})
    assert told(site, "summarise") == [{"train": [], "test": []}]
    assert measure(site)[0].arrays == {}
    start(site)
    site.answer(Request("estimate", 0, POINT), ME)
    assert told(site, "evaluate") == [{"samples": 32}]
    assert told(site, "test") == told(site, "some later question") == []
    assert set(told(site, "budget")[0]) == {"epsilon", "left"}


def test_asking_for_the_count_again_gives_nothing_to_average():
    site = site_for({"epsilon": 0.01})
    first, second = (measure(site)[0].arrays for _ in range(2))
    assert list(first) == ["rows"]
    assert first["rows"] == second["rows"]
    with pytest.raises(RunError, match="second run"):
        measure(site, "b")


def test_test_rows_are_used_only_if_declared_public():
    site = site_for({"epsilon": 3.0, "public_test": True})
    measure(site)
    assert sum(told(start(site), "test")[0]["rows"]) == 100


def test_a_replayed_round_is_charged_and_drawn_afresh_until_the_budget_is_gone(tmp_path):
    path = tmp_path / "ledger.jsonl"
    site = started(Terms(path), method="sgd")
    left = int(told(site, "budget")[0]["left"][0])
    replies = set()
    for number in range(left):
        replies.add(site.answer(Request("estimate", 0, POINT), ME)["values"].numpy().tobytes())
        assert len(path.read_bytes().splitlines()) == number + 2
    assert len(replies) == left > 5
    # Neither starting again nor a new process helps.
    for again in (start(site), started(Terms(path), method="sgd")):
        with pytest.raises(BudgetSpent):
            again.answer(Request("estimate", 0, POINT), ME)


def test_the_coordinator_cannot_loosen_the_plan_at_the_start():
    site = site_for({"epsilon": 3.0, "clip": 1.0}, method="fedavg")
    measure(site)
    for change in ({"epsilon": 50.0}, {"clip": 9.0}, {"public_test": True}):
        with pytest.raises(RunError, match="tried to change"):
            start(site, NOISE | change)
    with pytest.raises(InputError, match="row counts"):
        start(site, weights="rows")
    with pytest.raises(RunError, match="before the run has started"):
        site.answer(Request("update", 0, POINT, {"pace": 1.0, "refresh": False}), ME)


def test_a_method_gets_only_the_gradients_that_were_paid_for():
    site = started()
    oracle, point = site.oracle, POINT["point"]
    with pytest.raises(RunError, match="more private gradients"):
        oracle.gradients(point, oracle.draw(ME, 32, 0))
    with pytest.raises(RunError, match="only noisy"):
        oracle.full_gradients(point, ME, 0)
    with pytest.raises(RunError, match="buffers"):
        site.answer(Request("estimate", 0, {**POINT, "buffers": torch.zeros(1)}), ME)
    assert oracle.shares.features.size == oracle.shares.labels.size == 0


@pytest.mark.parametrize(
    ("privacy", "table", "message"),
    [
        (None, {}, "sets no privacy.epsilon"),
        ({"secure_aggregation": True}, {"method": "sgd"}, "sets no privacy.epsilon"),
        ({"epsilon": 3.1}, {}, "sets privacy.epsilon = 3.1"),
        ({"epsilon": 1, "unit": "party"}, {"method": "fedavg"}, "leaves the noise"),
        ({"epsilon": 1, "public_test": True}, {}, "test rows"),
    ],
)
def test_an_experiment_below_the_floor_is_refused(tmp_path, privacy, table, message):
    with pytest.raises(InputError, match=message):
        site_for(privacy, Terms(tmp_path / "ledger.jsonl", max_epsilon=3), **table)
    assert not list(tmp_path.iterdir())


def test_masking_can_be_required_and_needs_an_identity():
    with pytest.raises(InputError, match="requires secure aggregation"):
        site_for({"epsilon": 1}, Terms(require_secure_aggregation=True))
    with pytest.raises(InputError, match="identity"):
        site_for({"secure_aggregation": True}, method="sgd")


def test_an_ordinary_run_is_remembered_once_something_leaves(tmp_path):
    path = tmp_path / "ledger.jsonl"
    site = site_for(None, Terms(path))
    assert not path.exists()
    site.survey(Request("summarise", 0), site.hosted)
    with pytest.raises(InputError, match="without noise"):
        started(Terms(path, max_epsilon=10))


def test_a_runner_that_gives_no_terms_cannot_run_a_private_plan():
    site = site_for({"epsilon": 1})
    with pytest.raises(InputError, match="no privacy ledger"):
        Site(site.plan, site.holdings, ME, site.key)
