"""The `[topology]` table: who exchanges models with whom when there is no server."""

import math
import sys
from abc import abstractmethod
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt
from scipy import sparse

from phalanx.core.errors import InputError
from phalanx.core.parts import Part, Trait
from phalanx.kernels import sampling
from phalanx.kernels.jit import Indices
from phalanx.protocols.gossip.graph import Graph, Mixer

MOST_LINKS = 20_000_000


class Topology(Part):
    """A graph over the parties, with mixing weights.

    In Python, a NetworkX graph or a doubly stochastic matrix serves as one too.
    """

    section = "topology"
    package = "phalanx.protocols.gossip.topology"

    @abstractmethod
    def matrices(self, count: int) -> list[Mixer]:
        """The mixing matrices of one period, for `count` parties."""

    def graph(self, count: int) -> Graph:
        """The same graph for every member of a run."""
        return Graph(self.matrices(count))

    def needs(self) -> frozenset[Trait]:
        return frozenset({Trait.NEIGHBOURS})

    @classmethod
    def make(cls, spec: Any) -> "Topology":
        networkx = sys.modules.get("networkx")
        if networkx is not None and isinstance(spec, networkx.Graph):
            return _from_networkx(spec)
        if sparse.issparse(spec):
            spec = spec.toarray()
        return Matrix(weights=spec.tolist()) if hasattr(spec, "tolist") else super().make(spec)


def metropolis(count: int, first: Indices, second: Indices) -> Mixer:
    """Weight `1 / (1 + the larger degree)` on each undirected edge; the rest is on the diagonal."""
    pairs = np.concatenate([first * count + second, second * count + first])
    rows, columns = np.divmod(np.unique(pairs), count)
    rows, columns = rows[rows != columns], columns[rows != columns]
    degrees = np.bincount(rows, minlength=count)
    weights = 1 / (1 + np.maximum(degrees[rows], degrees[columns]))
    rest = sparse.diags_array(1.0 - np.bincount(rows, weights, count))
    return Mixer(Mixer((weights, (rows, columns)), (count, count)) + rest)


def circulant(count: int, hops: list[int]) -> Mixer:
    """Each party weighs itself equally with those that are `hops` behind it."""
    _check_links(count * len(hops))
    rows = np.repeat(np.arange(count), len(hops) + 1)
    columns = (rows - np.tile([0, *hops], count)) % count
    return Mixer((np.full(len(rows), 1 / (len(hops) + 1)), (rows, columns)), (count, count))


def _check_links(links: int) -> None:
    if links > MOST_LINKS:
        raise InputError(
            f"the topology would have {links:,} links, above the limit of {MOST_LINKS:,}; use a "
            "sparser one, such as exponential"
        )


class Ring(Topology):
    """A third of the weight on each party itself and on each of its two neighbours."""

    name = "ring"

    def matrices(self, count: int) -> list[Mixer]:
        return [circulant(count, [1, -1])]


class Torus(Topology):
    """A grid whose rows and columns wrap around."""

    name = "torus"

    rows: PositiveInt | None = None
    """Default: the squarest grid that the parties fill."""

    def matrices(self, count: int) -> list[Mixer]:
        rows = self.rows or max(r for r in range(1, math.isqrt(count) + 1) if count % r == 0)
        if count % rows:
            raise InputError(f"{count} parties do not fill a torus of topology.rows = {rows}")
        _check_links(4 * count)
        grid = np.arange(count).reshape(rows, -1)
        beside = np.concatenate([np.roll(grid, 1, axis).ravel() for axis in (0, 1)])
        return [metropolis(count, np.tile(grid.ravel(), 2), beside)]


class Star(Topology):
    """Party 0 is everyone's only neighbour."""

    name = "star"

    def matrices(self, count: int) -> list[Mixer]:
        return [metropolis(count, np.zeros(count, np.int64), np.arange(count))]


class Complete(Topology):
    """Everyone is a neighbour, so one exchange gives the exact mean."""

    name = "complete"

    def matrices(self, count: int) -> list[Mixer]:
        _check_links(count * (count - 1))
        return [Mixer(np.full((count, count), 1 / count))]


class Exponential(Topology):
    """Each party sends to those 1, 2, 4, ... places ahead (Assran et al., 2019)."""

    name = "exponential"

    one_peer: bool = False
    """Use one of those distances in each round, in turn."""

    def matrices(self, count: int) -> list[Mixer]:
        hops = [2**power for power in range(max((count - 1).bit_length(), 1))]
        _check_links(count * len(hops))
        if self.one_peer:
            return [circulant(count, [hop]) for hop in hops]
        return [circulant(count, hops)]


class Random(Topology):
    """Several rings through the parties in random orders, so it is always connected."""

    name = "random"

    degree: int = Field(4, gt=0, multiple_of=2)
    """Each party's neighbours: two for each ring, or fewer where rings coincide."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Picks the graph. It is public, and apart from the run's seed."""

    def matrices(self, count: int) -> list[Mixer]:
        _check_links(count * self.degree)
        streams = sampling.party_streams(self.seed, np.arange(self.degree // 2))
        rings = np.stack([sampling.permutation(stream, count) for stream in streams])
        return [metropolis(count, rings.ravel(), np.roll(rings, 1, axis=1).ravel())]


class Edges(Topology):
    """Any undirected graph, with Metropolis weights."""

    name = "edges"

    edges: tuple[tuple[NonNegativeInt, NonNegativeInt], ...]
    """Pairs of parties, counted from 0."""
    nodes: PositiveInt | None = None
    """How many parties the graph is for, as a check."""

    def matrices(self, count: int) -> list[Mixer]:
        if self.nodes not in (None, count):
            raise InputError(f"the topology has {self.nodes} nodes, but there are {count} parties")
        if (last := max(map(max, self.edges), default=0)) >= count:
            raise InputError(
                f"topology.edges names party {last}, but the parties are 0 to {count - 1}"
            )
        first, second = np.array(self.edges, np.int64).reshape(-1, 2).T
        return [metropolis(count, first, second)]


class Matrix(Topology):
    """Any doubly stochastic matrix. It need not be symmetric."""

    name = "matrix"

    weights: tuple[tuple[float, ...], ...]
    """Row `i` holds party `i`'s weight on each party's model."""

    def matrices(self, count: int) -> list[Mixer]:
        if {len(self.weights), *map(len, self.weights)} != {count}:
            raise InputError(
                f"topology.weights must have {count} rows of {count} numbers, one for each party"
            )
        return [Mixer(np.array(self.weights))]


Inner = Annotated[Topology, BeforeValidator(Topology.make)]


class Cycle(Topology):
    """Several topologies, one in each round, in turn. Only together need they be connected."""

    name = "cycle"

    graphs: tuple[Inner, ...] = Field(min_length=1)
    """Names, or tables with a `name`."""

    def matrices(self, count: int) -> list[Mixer]:
        return [matrix for graph in self.graphs for matrix in graph.matrices(count)]


class Federated(Topology):
    """Parties work alone, and mix once every few rounds. By default this is federated averaging."""

    name = "federated"

    every: int = Field(10, gt=0, le=10_000)
    """Rounds from one exchange to the next."""
    over: Inner = Complete()
    """The topology of the exchanges."""

    def matrices(self, count: int) -> list[Mixer]:
        alone = [Mixer(sparse.eye_array(count))] * (self.every - 1)
        return [each for matrix in self.over.matrices(count) for each in (*alone, matrix)]


def _from_networkx(graph: Any) -> Edges:
    """Nodes numbered from 0 are those parties; other nodes are taken in the graph's order."""
    if graph.is_directed():
        raise InputError("a directed graph has no Metropolis weights; give its mixing matrix")
    numbered = set(graph) == set(range(len(graph)))
    party = {node: node if numbered else index for index, node in enumerate(graph)}
    return Edges(edges=tuple((party[a], party[b]) for a, b in graph.edges()), nodes=len(graph))
