"""Dealing rows among simulated parties, and holding some out for testing."""

import numpy as np

from phalanx.kernels.jit import Array, Indices


def hold_out(labels: Array, fraction: float, rng: np.random.Generator) -> Array:
    """Whether each row is a test row, with each label value spread evenly over the two sides."""
    order = rng.permutation(len(labels))
    if labels.ndim == 1:
        order = order[np.argsort(labels[order], kind="stable")]
    # Systematic sampling along the sorted labels stratifies classes and numbers alike.
    tested = np.empty(len(labels), bool)
    tested[order] = np.diff(np.floor(np.arange(len(labels) + 1) * fraction + 0.5)) > 0
    return tested


def hold_out_groups(
    labels: Array, groups: Array, fraction: float, rng: np.random.Generator, sides: dict[str, bool]
) -> Array:
    """`hold_out` for whole groups. `sides` keeps a group that several parties hold on one side."""
    values, first, inverse = np.unique(groups, return_index=True, return_inverse=True)
    names = values.tolist()
    new = np.array([name not in sides for name in names])
    tested = hold_out(labels[first[new]], fraction, rng)
    sides.update(zip(values[new].tolist(), tested.tolist(), strict=True))
    return np.array([sides[name] for name in names])[inverse]


def rows_by_owner(owners: Indices) -> list[Indices]:
    """The rows of owner 0, of owner 1, and so on."""
    return np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners))[:-1])


def deal_evenly(rows: int, parties: int, rng: np.random.Generator) -> Indices:
    """The owner of each row, at random, in shares that differ by at most one row."""
    return rng.permutation(rows) % parties


def deal_by_label(labels: Array, parties: int, alpha: float, rng: np.random.Generator) -> Indices:
    """The owner of each row: every class is shared out in Dirichlet(`alpha`) proportions.

    One random row is reserved for each party, so none is left empty however small `alpha` is.
    """
    owners = np.empty(len(labels), np.int64)
    order = rng.permutation(len(labels))
    reserved, rest = order[:parties], order[parties:]
    owners[reserved] = np.arange(parties)
    for label in np.unique(labels):
        rows = rest[labels[rest] == label]
        counts = rng.multinomial(len(rows), rng.dirichlet(np.full(parties, alpha)))
        owners[rows] = np.repeat(np.arange(parties), counts)
    return owners
