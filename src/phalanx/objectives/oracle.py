"""The question that every method asks: gradients at these points on these batches."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phalanx.data.shares import Shares
from phalanx.kernels import sampling
from phalanx.kernels.jit import Array, Indices
from phalanx.models.flat import FlatModel


@dataclass(slots=True)
class Batch:
    """One batch for each of `k` parties. Only the oracle that drew it looks inside."""

    parties: Indices
    rows: Indices
    """`[k, b]`."""
    seed: int
    """For any further randomness, so that a batch is the same at every point."""
    factors: Array | None = None
    """`[k, b]` weights on the rows' losses."""
    extra: Any = None


class Oracle(ABC):
    """An objective bound to the rows of the parties that one process hosts.

    `points` is `[d]` when the parties share it, and otherwise `[k, d]`. Gradients are fresh
    `[k, d]` tensors that the caller may overwrite.
    """

    def __init__(self, model: FlatModel, shares: Shares) -> None:
        self.model = model
        self.shares = shares
        self.samples = 0
        """How many single-row gradients have been computed for training."""
        self.buffers: Tensor | None = None
        """`[k, size]`: the model's buffers at the parties now answering."""
        self._buffer_owners = np.empty(0, np.int64)

    def draw(self, parties: Indices, size: int, seed: int, importance: bool = False) -> Batch:
        """`size` rows for each party, with replacement."""
        shares = self.shares
        rows = sampling.uniform_rows(seed, parties, shares.starts, shares.counts, size)
        return Batch(parties, rows, seed)

    @abstractmethod
    def gradients(self, points: Tensor, batch: Batch) -> Tensor: ...

    def gradient_pair(
        self, points: Tensor, previous: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """Gradients at `points` and at `previous`. Buffers advance only once."""
        buffers = self.buffers
        self.buffers = None if buffers is None else buffers.clone()
        before = self.gradients(previous, batch)
        self.buffers = buffers
        return self.gradients(points, batch), before

    def differences(self, points: Tensor, previous: Tensor, batch: Batch) -> Tensor:
        """Gradients at `points` less those at `previous`."""
        now, before = self.gradient_pair(points, previous, batch)
        return now.sub_(before)

    def descend(self, points: Tensor, batch: Batch, lr: float) -> None:
        """One plain gradient step on `[k, d]` points, in place."""
        points.sub_(self.gradients(points, batch), alpha=lr)

    def full_gradients(self, points: Tensor, parties: Indices, seed: int) -> Tensor:
        """Each party's gradient over all its rows."""
        result = points.new_zeros(len(parties), points.shape[-1])
        model, counted = self.model, self.samples
        if points.ndim == 1 and self.buffers is None and not model.is_random:
            groups = list(self.shares.distinct(parties))
        else:
            groups = [(int(party), np.array([i])) for i, party in enumerate(parties)]
        for party, positions in groups:
            point = points if points.ndim == 1 else points[positions[0]]
            total = result[positions[0]]
            for index, rows in enumerate(self.chunks(self.shares.rows_of(party))):
                batch = Batch(np.array([party]), rows[None], seed ^ index)
                share = len(rows) / self.shares.counts[party]
                total.add_(self.gradients(point, batch)[0], alpha=share)
            if len(positions) > 1:
                result[positions[1:]] = total.clone()
        self.samples = counted + int(self.shares.counts[parties].sum())
        return result

    @abstractmethod
    def evaluate(self, point: Tensor, parties: Indices) -> tuple[float, Tensor]:
        """The mean over `parties` of their whole objective, and its `[d]` gradient."""

    @abstractmethod
    def smoothness(self, point: Tensor, parties: Indices) -> Array:
        """`[k]`: the mean over each party's rows of the Lipschitz constant of a row's gradient."""

    def test_means(self, point: Tensor, party: int) -> dict[str, float]:
        """The objective's own metrics on one set of test rows, each a mean over those rows."""
        return {}

    def outputs(self, point: Tensor, rows: Indices) -> Tensor:
        """The model's outputs on `rows`, in evaluation mode."""
        self.model.bind(point)
        if self.buffers is not None:
            self.model.write_buffers(self.buffers[0])
        self.model.in_mode(False)
        with torch.no_grad():
            return torch.cat([self.model(self.inputs(chunk)) for chunk in self.chunks(rows)])

    def inputs(self, rows: Indices) -> Tensor:
        """`[*rows.shape, ...]`, as the model takes them."""
        return self.shares.inputs(rows).view(*rows.shape, *self.model.shape)

    def chunks(self, rows: Indices) -> list[Indices]:
        """`rows` in nearly equal pieces, each small enough for one pass."""
        return np.array_split(rows, -(-len(rows) // self.model.chunk_rows))

    def load_buffers(self, buffers: Tensor, parties: Indices) -> None:
        """Give each of `parties` its own copy of the model's buffers."""
        self.buffers, self._buffer_owners = buffers.repeat(len(parties), 1), parties

    def buffer_rows(self, parties: Indices) -> Indices:
        """Where `parties` are in `buffers`."""
        return np.searchsorted(self._buffer_owners, parties)

    def row_weights(self, parties: Indices) -> tuple[Indices, Array]:
        """Every row that `parties` hold, once, and its weight in the mean of their objectives."""
        shares = self.shares
        starts, first, holders = np.unique(
            shares.starts[parties], return_index=True, return_counts=True
        )
        counts = shares.counts[parties][first]
        rows = np.arange(counts.sum()) + np.repeat(starts - (np.cumsum(counts) - counts), counts)
        return rows, np.repeat(holders / (counts * len(parties)), counts)
