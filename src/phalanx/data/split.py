"""Dealing rows among simulated parties, and holding some out for testing."""

import numpy as np

from phalanx.core.errors import InputError
from phalanx.kernels.jit import Array, Indices


def hold_out(labels: Array, fraction: float, rng: np.random.Generator) -> tuple[Indices, Indices]:
    """Training and test rows, with each label value spread evenly over the two."""
    order = rng.permutation(len(labels))
    if labels.ndim == 1:
        order = order[np.argsort(labels[order], kind="stable")]
    # Systematic sampling along the sorted labels stratifies classes and numbers alike.
    chosen = np.diff(np.floor(np.arange(len(labels) + 1) * fraction + 0.5)) > 0
    if chosen.all() or not chosen.any():
        raise InputError(
            f"data.test_fraction = {fraction} leaves a side of {len(labels)} rows empty"
        )
    return np.sort(order[~chosen]), np.sort(order[chosen])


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
