"""Few-shot episodes: a few of a party's classes, in random order, with a few rows of each."""

import numpy as np

from phalanx.core.errors import InputError
from phalanx.data.shares import Shares
from phalanx.kernels.jit import Array, Indices
from phalanx.kernels.noise import uniforms


class Episodes:
    """Draws `ways` classes and `size` different rows of each. Smaller classes are left out."""

    def __init__(self, shares: Shares, ways: int, size: int) -> None:
        if shares.labels.ndim != 1:
            raise InputError("objective.ways needs one class number for each row")
        self.ways, self.size = ways, size
        starts, first = np.unique(shares.starts, return_index=True)
        rows = np.arange(len(shares.labels))
        spans = np.searchsorted(starts, rows, side="right") - 1
        held = (spans >= 0) & (rows < (starts + shares.counts[first])[spans])
        names, labels = np.unique(shares.labels, return_inverse=True)
        groups = (spans * len(names) + labels)[held]
        order = np.argsort(groups, kind="stable")
        self._rows = rows[held][order]
        keys, offsets, counts = np.unique(groups[order], return_index=True, return_counts=True)
        large = counts >= size
        self._offsets, self._counts = offsets[large], counts[large]
        owners, span_of = keys[large] // len(names), np.searchsorted(starts, shares.starts)
        self._first_class = np.searchsorted(owners, span_of)
        self._classes = np.searchsorted(owners, span_of, side="right") - self._first_class

    def draw(self, parties: Indices, streams: Indices, count: int) -> Indices:
        """`[k, count, size, ways]` rows: the last axis is the label within the episode."""
        available = self._classes[parties]
        if available.min() < self.ways:
            raise InputError(
                f"an episode takes {self.ways} classes with {self.size} rows each, but party or "
                f"test set {parties[available.argmin()]} has {available.min()} such classes; "
                "lower objective.ways, objective.shots or objective.queries"
            )
        shape = (2, len(parties), count, self.ways, self.size + 1)
        draws = uniforms(streams, int(np.prod(shape)) // len(parties))
        draws = draws.reshape(len(parties), 2, *shape[2:]).swapaxes(0, 1)
        classes = _arrangements(draws[..., 0], available[:, None])
        classes += self._first_class[parties, None, None]
        places = _arrangements(draws[..., 1:], self._counts[classes])
        return np.asarray(self._rows[self._offsets[classes][..., None] + places]).swapaxes(2, 3)


def _arrangements(draws: Array, counts: Indices) -> Indices:
    """`[..., s]` different numbers below `[...]` counts, from `[2, ..., s]` uniform draws.

    Floyd's algorithm picks the set, and the second half of the draws shuffles it.
    """
    size = draws.shape[-1]
    chosen = np.empty(draws.shape[1:], np.int64)
    for j in range(size):
        last = counts - size + j
        pick = (draws[0, ..., j] * (last + 1)).astype(np.int64)
        chosen[..., j] = np.where((chosen[..., :j] == pick[..., None]).any(axis=-1), last, pick)
    return np.take_along_axis(chosen, draws[1].argsort(), axis=-1)
