"""A repeating sequence of mixing matrices: its links, its checks and its spectral gap."""

from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from phalanx.core.errors import InputError
from phalanx.core.peers import Links
from phalanx.kernels.jit import Array

Mixer: TypeAlias = sparse.csr_array
"""An `[n, n]` doubly stochastic matrix."""

_TOLERANCE = 1e-6
_DENSE_PARTIES = 200
_DRAWN_LINKS = 5000


class Graph:
    """Who mixes with whom: round `r` uses `matrices[r % period]`."""

    def __init__(self, matrices: Sequence[Mixer]) -> None:
        self.matrices = matrices
        self.count: int = matrices[0].shape[0]
        self._distinct = {id(matrix): matrix for matrix in matrices}
        self._links = {key: _links_of(matrix) for key, matrix in self._distinct.items()}

    def links(self, round: int) -> Links:
        return self._links[id(self.matrices[round % len(self.matrices)])]

    def all_links(self) -> list[Links]:
        """Each different set of links, once."""
        return list(self._links.values())

    @cached_property
    def union(self) -> Links:
        """Every link that any round uses."""
        return _links_of(sparse.csr_array(sum(self._distinct.values())))

    def check(self) -> None:
        """Refuse matrices under which the parties would not come to agree on their mean."""
        from scipy.sparse.csgraph import connected_components

        for matrix in self._distinct.values():
            _check_doubly_stochastic(matrix)
        union = self.union
        adjacency = sparse.csr_array(
            (union.weights, (union.receivers, union.senders)), (self.count, self.count)
        )
        groups, group = connected_components(adjacency, connection="strong")
        if groups > 1:
            raise InputError(
                f"the topology is disconnected: it falls into {groups} groups, and no path joins "
                f"party 0 to party {np.argmax(group != group[0])}"
            )
        lazy = all(matrix.diagonal().all() for matrix in self._distinct.values())
        if not lazy and self.spectral_gap < 1e-12:
            raise InputError(
                "the topology's spectral gap is 0, so the parties would trade models without "
                "agreeing; give each party some weight on itself"
            )

    @cached_property
    def spectral_gap(self) -> float:
        """`1 - |W - 11'/n|`, where `W` is the product of one period's matrices."""
        moving = [matrix for matrix in self.matrices if len(self._links[id(matrix)])]
        if self.count > _DENSE_PARTIES:
            return 1 - _second_singular_value(moving, self.count)
        product = reduce(lambda done, matrix: matrix @ done, moving, np.eye(self.count))
        return float(1 - np.linalg.norm(product - 1 / self.count, 2))

    def details(self) -> dict[str, Any]:
        """JSON for a report. Links are listed only while they are few enough to draw."""
        union = self.union
        pairs = np.column_stack([union.senders, union.receivers])
        return {
            "spectral_gap": self.spectral_gap,
            "period": len(self.matrices),
            "link_count": len(union),
            "links": pairs.tolist() if len(union) <= _DRAWN_LINKS else None,
        }


def _links_of(matrix: Mixer) -> Links:
    entries = matrix.sorted_indices().tocoo()
    used = (entries.row != entries.col) & (entries.data != 0)
    senders, receivers = (ends[used].astype(np.int64) for ends in (entries.col, entries.row))
    return Links(senders, receivers, entries.data[used])


def _check_doubly_stochastic(matrix: Mixer) -> None:
    problem = "the topology's matrix is not doubly stochastic"
    entries = matrix.tocoo()
    for entry in np.flatnonzero(entries.data < -_TOLERANCE)[:1]:
        place = f"[{entries.row[entry]}, {entries.col[entry]}]"
        raise InputError(f"{problem}: entry {place} is {entries.data[entry]:.6g}, below 0")
    for axis, noun in ((1, "row"), (0, "column")):
        sums = matrix.sum(axis=axis)
        for index in np.flatnonzero(abs(sums - 1) > _TOLERANCE)[:1]:
            raise InputError(f"{problem}: {noun} {index} sums to {sums[index]:.7g}, not 1")


def _second_singular_value(matrices: Sequence[Mixer], count: int) -> float:
    """Of the matrices' product, without forming a dense matrix."""
    from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigsh

    factors = [*matrices, *(matrix.T for matrix in reversed(matrices))]

    def square(vector: Array) -> Array:
        # Adding the identity keeps Lanczos from breaking down on exact averaging.
        mixed = reduce(lambda done, factor: factor @ done, factors, vector - vector.mean())
        return np.asarray(mixed + vector)

    options = {"v0": np.random.default_rng(0).normal(size=count), "return_eigenvectors": False}
    try:
        operator = LinearOperator((count, count), square, dtype=float)
        value = eigsh(operator, 1, maxiter=30, tol=1e-10, **options)[0] - 1
    except ArpackNoConvergence:
        # Lanczos is slow only where mixing is, and such graphs factorise cheaply.
        product = reduce(lambda done, factor: factor @ done, factors)
        value = eigsh(product.tocsc(), 2, sigma=1 + 1e-9, **options).min()
    return float(np.sqrt(value)) if value > 1e-14 else 0.0
