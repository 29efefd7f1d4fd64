import json

import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import phalanx
from phalanx import InputError
from phalanx.attacks import Attack
from phalanx.attacks.dissensus import Dissensus
from phalanx.core.peers import MISSING, Inbox
from phalanx.experiment.schema import Experiment
from phalanx.protocols.gossip.mixing import Clipped, Nearest, Weighted
from phalanx.protocols.gossip.topology import Topology
from tests.nested import held, set_up, with_unit_noise
from tests.problems import classification, quadratic, scalar_model, weights

RING = [quadratic(h, c) for h, c in zip((1, 2, 3, 4), (4, -2, 0, 5), strict=True)]
RING_WITH_NOISE = [with_unit_noise(*rows) for rows in RING]


def prepared(parties=RING, **tables):
    return set_up(parties, **tables)


def nodes(rounds, **method):
    training = prepared(method={"name": "d-psgd", "lr": 0.05, **method}, rounds=rounds)
    training.run()
    return held(training)[:, 0]


def everyone(vectors, links):
    return Inbox(vectors, links.senders.copy(), links.receivers, links.weights)


def random_case(seed, count=7):
    graph = Topology.make({"name": "random", "seed": seed}).graph(count)
    vectors = torch.from_numpy(np.random.default_rng(seed).normal(size=(count, 5)))
    return vectors, graph.links(0), graph.matrices[0].toarray()


def test_without_tracking_the_parties_never_agree():
    np.testing.assert_allclose(nodes(2000), [2.113208, 1.357720, 1.609549, 2.585676], atol=1e-6)
    expected = [2.096182, 1.719612, 1.905662, 2.186902]
    np.testing.assert_allclose(nodes(2000, order="step-first"), expected, atol=1e-6)


@pytest.mark.parametrize("method", [{"name": "slate"}, {"name": "slate-m", "momentum": 0.7}])
def test_with_tracking_every_party_reaches_the_minimum(method):
    expected = [0.657738683, 0.644379973, 0.645979424, 0.684105624]
    np.testing.assert_allclose(nodes(3, **method), expected, atol=1e-9)
    np.testing.assert_allclose(nodes(1000, **method), 2, atol=1e-9)


@pytest.mark.parametrize(
    ("alpha", "error", "slack"), [(1, 2.73e-3, 0.15), (0.1, 1.18e-3, 0.25), (0.01, 1.87e-4, 0.5)]
)
def test_slate_m_settles_closer_as_its_memory_grows(alpha, error, slack):
    method = {"name": "slate-m", "lr": 0.05, "momentum": 1 - alpha, "batch_size": 1}
    training = prepared(RING_WITH_NOISE, method=method)
    coordinator, squares = training.coordinator, []
    for coordinator.round in range(8000):
        training.agreement.protocol.round(coordinator)
        squares.append(np.square(held(training) - 2).mean())
    assert np.mean(squares[1000:]) == pytest.approx(error, rel=slack)


def test_slate_m_without_memory_is_slate():
    slate, slate_m = (
        prepared(RING_WITH_NOISE, method=method, rounds=20).run()
        for method in ("slate", {"name": "slate-m", "momentum": 0})
    )
    assert torch.equal(weights(slate), weights(slate_m))


def test_tracking_follows_the_mean_gradient():
    training = prepared(method={"name": "d-psgd", "tracking": True}, rounds=7)
    training.run()
    drift = held(training, "drift")
    assert abs(drift.sum()) < 1e-12 < 1 < abs(drift).max()


def test_trackers_recover_from_a_lost_vector():
    method = {"name": "d-psgd", "order": "step-first", "tracking": True, "lr": 0.05}
    training = prepared(method=method, rounds=500)
    swap = training.runner.swap

    def lossy(name, round, vectors, links):
        inbox = swap(name, round, vectors, links)
        if round in (0, 3):
            inbox.sources = np.concatenate([[MISSING], inbox.sources[1:]])
        return inbox

    training.runner.swap = lossy
    training.run()
    np.testing.assert_allclose(held(training), 2, atol=1e-9)


def test_the_federated_schedule_is_federated_averaging():
    result = phalanx.train(
        scalar_model(),
        [quadratic(1, 0), quadratic(3, 4)],
        objective="squared-error",
        method={"name": "d-psgd", "lr": 0.1, "order": "step-first"},
        topology={"name": "federated", "every": 2},
        rounds=6,
    )
    assert result.model.weight.item() == pytest.approx(2.11395)
    assert result.history[-1]["bytes_between"] == 3 * 2 * 8
    assert result.history[-1]["consensus_error"] < 1e-20 < result.history[-2]["consensus_error"]


@given(st.integers(0, 1000))
def test_plain_mixing_and_an_endless_radius_multiply_by_the_matrix(seed):
    vectors, links, matrix = random_case(seed)
    for rule in (Weighted(), Clipped(1, 1e300), Clipped(0)):
        mixed, lost = rule.mix(vectors, everyone(vectors, links))
        np.testing.assert_allclose(mixed, matrix @ vectors.numpy(), atol=1e-12)
        assert lost == 0


@given(st.integers(0, 1000), st.floats(0.01, 3))
def test_clipping_bounds_each_move(seed, radius):
    vectors, links, matrix = random_case(seed)
    mixed, _ = Clipped(1, radius).mix(vectors, everyone(vectors, links))
    assert ((mixed - vectors).norm(dim=1).numpy() <= radius * (1 - np.diag(matrix)) + 1e-12).all()


@given(st.integers(0, 1000))
def test_robust_rules_match_their_definitions_whether_stacked_or_alone(seed):
    vectors, links, matrix = random_case(seed)
    for rule in (Clipped(1), Nearest(1)):
        stacked, _ = rule.mix(vectors, everyone(vectors, links))
        for i, own in enumerate(vectors):
            others = sorted(links.senders_to(i), key=lambda j: (vectors[j] - own).norm())
            gaps = vectors[others] - own
            if isinstance(rule, Nearest):
                expected = vectors[[i, *others[:-1]]].mean(dim=0)
            else:
                gaps[-1] *= gaps[-2].norm() / gaps[-1].norm()
                expected = own + torch.from_numpy(matrix[i, others]) @ gaps
            inbox = Inbox.of_one(i, own[None], links, dict(enumerate(vectors)))
            torch.testing.assert_close(stacked[i], expected)
            assert torch.equal(rule.mix(own[None], inbox)[0][0], stacked[i])


def test_nearest_averaging_on_a_complete_graph_is_the_mean():
    vectors = random_case(0)[0]
    links = Topology.make("complete").graph(7).links(0)
    mixed, _ = Nearest(0).mix(vectors, everyone(vectors, links))
    torch.testing.assert_close(mixed, vectors.mean(dim=0).expand(7, 5))


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), 1e38])
def test_a_rejected_vector_counts_as_tolerated_and_an_absent_one_does_not(bad):
    links = Topology.make("complete").graph(4).links(0)
    own, received = torch.zeros(1, 1), {1: torch.tensor([3.0]), 2: torch.tensor([6.0])}

    def mixed(rule, last):
        result, lost = rule.mix(own, Inbox.of_one(0, own, links, received | last))
        return result.item(), lost

    assert mixed(Nearest(1), {3: torch.tensor([bad])}) == (pytest.approx(3), 1)
    assert mixed(Nearest(1), {}) == mixed(Nearest(1), {3: torch.zeros(2)}) == (1.5, 1)
    assert mixed(Weighted(), {3: torch.tensor([bad])}) == (2.25, 1)
    assert Clipped(1).mix(own, Inbox.of_one(0, own, links, {}))[0].item() == 0


def test_dissensus_freezes_its_victims_under_plain_gossip():
    training = prepared(count=5, method="d-psgd", attack=Dissensus(factor=1, count=1))
    vectors, links = random_case(0, 4)[0], Topology.make("ring").graph(5).links(0)
    mixed, _ = Weighted().mix(vectors, training.runner.swap("model", 0, vectors, links))
    torch.testing.assert_close(mixed[[0, 3]], vectors[[0, 3]])
    torch.testing.assert_close(mixed[1], vectors[:3].mean(dim=0))


def progress(result, parties):
    """The share of the way from the starting loss to scikit-learn's least one."""
    x, y = map(np.concatenate, zip(*parties, strict=True))
    best = log_loss(y, LogisticRegression(C=1e9).fit(x, y).predict_proba(x))
    first, last = result.history[0]["loss"], result.history[-1]["loss"]
    return (first - last) / (first - best)


class NotANumber(Attack):
    def forge(self, view):
        return torch.full_like(view.honest[0], float("nan"))


@pytest.mark.parametrize("method", ["clipped-gossip", "monna", "d-psgd"])
@pytest.mark.parametrize("attack", ["dissensus", "ipm", "alie", "label-flip", NotANumber()])
def test_robust_gossip_learns_under_attack(method, attack):
    parties = classification(10, 100)
    result = phalanx.train(
        "logistic", parties, method=method, attack=attack, byzantine=2, rounds=200, eval_every=200
    )
    assert result.summary["within_guarantee"]
    assert progress(result, parties[:8]) > 0.7


def test_plain_gossip_fails_under_attack_and_says_so():
    parties = classification(10, 100)
    result = phalanx.train("logistic", parties, method="d-psgd", attack="ipm", rounds=200)
    assert progress(result, parties[:8]) < 0.4
    assert not result.summary["within_guarantee"]


def test_the_guarantee_counts_attackers_beside_each_party():
    def guarantee(topology):
        method = {"name": "monna", "bad_neighbours": 1}
        tables = {"method": method, "topology": topology, "attack": "dissensus"}
        return Experiment.make(tables | {"parties": {"count": 10}}).guarantee()

    assert "at most 1 beside any one party" in guarantee("ring")
    assert "outside" not in guarantee("ring")
    assert "outside" in guarantee("complete")


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        ({"method": "sgd", "topology": "ring"}, "ring needs a serverless method; set method.name"),
        ({"attack": "dissensus"}, "dissensus needs a serverless method"),
        ({"method": "d-psgd", "compressor": "rand-k"}, "whole models"),
        ({"method": "monna", "topology": "star"}, "party 1 has 1; use a denser topology"),
        ({"method": {"name": "monna", "tracking": True}}, "never forgets"),
        ({"method": {"name": "monna", "radius": 1.0}}, "method.radius needs"),
        ({"method": {"name": "d-psgd", "bad_neighbours": 1}}, "method.bad_neighbours needs"),
    ],
)
def test_settings_that_cannot_work_are_refused(tables, cause):
    with pytest.raises(InputError, match=cause):
        Experiment.make(tables)


def test_a_resumed_run_gives_the_same_bits(tmp_path):
    torch.manual_seed(0)
    layers = torch.nn.Linear(6, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2)
    model, parties = torch.nn.Sequential(*layers), classification()
    settings = {"method": {"name": "d-psgd", "tracking": True}, "topology": nx.path_graph(5)}
    whole = phalanx.train(model, parties, rounds=8, eval_every=4, **settings)
    phalanx.train(model, parties, rounds=4, eval_every=4, out=tmp_path, **settings)
    rest = phalanx.train(
        model, parties, rounds=8, eval_every=4, out=tmp_path, resume=True, **settings
    )
    assert torch.equal(weights(whole), weights(rest))
    assert torch.equal(whole.model[1].running_mean, rest.model[1].running_mean)
    assert rest.model[1].num_batches_tracked == 8
    assert rest.history[-1]["bytes_between"] == whole.history[-1]["bytes_between"]
    assert rest.history[-1]["bytes_between"] == 8 * 2 * 8 * len(weights(whole)) * 4
    assert json.loads((tmp_path / "summary.json").read_text())["topology"]["link_count"] == 8
    assert "spectral gap" in (tmp_path / "report.html").read_text()
