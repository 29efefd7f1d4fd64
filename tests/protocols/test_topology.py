import math

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import phalanx
from phalanx import InputError
from phalanx.protocols.gossip.topology import Topology
from tests.problems import classification

NAMED = [
    *("ring", "torus", "star", "complete", "exponential", "random", "federated"),
    {"name": "exponential", "one_peer": True},
    {"name": "cycle", "graphs": ["ring", {"name": "random", "degree": 2}]},
    {"name": "federated", "every": 2, "over": "ring"},
]


def graph_of(spec, count):
    return Topology.make(spec).graph(count)


@given(st.sampled_from(NAMED), st.integers(1, 30))
def test_named_topologies_are_doubly_stochastic_and_mix(spec, count):
    graph = graph_of(spec, count)
    graph.check()
    for round, matrix in enumerate(graph.matrices):
        dense, links = matrix.toarray(), graph.links(round)
        assert dense.min() >= 0
        np.testing.assert_allclose([dense.sum(0), dense.sum(1)], 1)
        rebuilt = np.diag(np.diag(dense))
        rebuilt[links.receivers, links.senders] = links.weights
        np.testing.assert_array_equal(rebuilt, dense)
        assert (np.diff(links.receivers) >= 0).all()
    assert 0 < graph.spectral_gap <= 1


@pytest.mark.parametrize("count", [4, 20, 300, 1000])
def test_a_rings_gap_has_a_closed_form(count):
    expected = (1 + 2 * math.cos(2 * math.pi / count)) / 3
    assert graph_of("ring", count).spectral_gap == pytest.approx(1 - expected, rel=1e-6)


def test_published_gaps():
    assert 1 - graph_of("ring", 4).spectral_gap == pytest.approx(1 / 3)
    assert 1 - graph_of("ring", 20).spectral_gap == pytest.approx(0.967371, abs=1e-6)
    for count in (8, 256):
        for exact in ("complete", "federated", {"name": "exponential", "one_peer": True}):
            assert graph_of(exact, count).spectral_gap == pytest.approx(1)


@pytest.mark.parametrize("name", ["torus", "star", "exponential", "random"])
def test_the_sparse_gap_agrees_with_a_dense_decomposition(name):
    graph = graph_of(name, 210)
    dense = np.linalg.norm(graph.matrices[0].toarray() - 1 / 210, 2)
    assert graph.spectral_gap == pytest.approx(1 - dense, rel=1e-6)


def test_coinciding_neighbours_add_up():
    np.testing.assert_allclose(graph_of("ring", 2).matrices[0].toarray() * 3, [[1, 2], [2, 1]])


def test_networkx_graphs_get_metropolis_weights():
    graph = nx.lollipop_graph(4, 3)
    expected = np.zeros((7, 7))
    for a, b in graph.edges:
        expected[a, b] = expected[b, a] = 1 / (1 + max(graph.degree[a], graph.degree[b]))
    expected += np.diag(1 - expected.sum(axis=1))
    for spec in (graph, nx.relabel_nodes(graph, "gfedcba".__getitem__), expected):
        np.testing.assert_allclose(graph_of(spec, 7).matrices[0].toarray(), expected)
    torus = graph_of(nx.grid_2d_graph(3, 4, periodic=True), 12).matrices[0]
    np.testing.assert_allclose(graph_of("torus", 12).matrices[0].toarray(), torus.toarray())


@pytest.mark.parametrize(
    ("topology", "cause"),
    [
        ({"name": "edges", "edges": [[0, 1], [2, 3]]}, "disconnected.*party 0 to party 2"),
        (nx.empty_graph(4), "disconnected: it falls into 4 groups"),
        (np.eye(4), "disconnected"),
        (nx.path_graph(3), "3 nodes, but there are 4 parties"),
        (nx.cycle_graph(4, nx.DiGraph), "directed"),
        ({"name": "edges", "edges": [[0, 4]]}, "names party 4"),
        (np.full((4, 4), 0.3), "not doubly stochastic: row 0 sums to 1.2"),
        (np.tile([0.4, 0.2, 0.2, 0.2], (4, 1)), "not doubly stochastic: column 0 sums to 1.6"),
        (0.5 - np.eye(4), r"entry \[0, 0\] is -0.5"),
        (np.full((3, 3), 1 / 3), "4 rows of 4 numbers"),
        (np.full((4, 4), np.nan), "finite"),
        (np.roll(np.eye(4), 1, axis=0), "spectral gap is 0"),
        ({"name": "torus", "rows": 3}, "do not fill"),
        ({"name": "random", "degree": 10**9}, "above the limit"),
        ("rign", "did you mean 'ring'"),
    ],
)
def test_bad_topologies_are_refused_with_the_cause(topology, cause):
    with pytest.raises(InputError, match=cause):
        phalanx.train("logistic", classification(4), method="d-psgd", topology=topology)
