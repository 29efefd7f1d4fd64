"""The SAGA estimator."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phalanx.estimators.base import Estimator, Step
from phalanx.kernels.bridge import to_array, to_tensor
from phalanx.kernels.jit import Indices
from phalanx.kernels.rows import mix
from phalanx.objectives.ledger import Ledger, ledger_for
from phalanx.objectives.oracle import Batch

_FILL_VALUES = 4_000_000


@dataclass(frozen=True)
class Saga(Estimator):
    """A batch's gradients, less those last seen for its rows, plus the mean of all last seen.

    The estimate is unbiased whatever the table holds (Defazio et al., 2014), so the table is
    updated whether or not the coordinator receives the reply.
    """

    batch_size: int

    def estimate(self, step: Step, points: Tensor) -> Tensor:
        ledger = ledger_for(step.oracle, points.shape[-1])
        table = _Table(step, ledger, points)
        batch = step.draw(self.batch_size)
        batch.rows.sort(axis=1)
        fresh = ledger.entries(points, batch)
        stored = table.exchange(batch, fresh)
        change = ledger.change(batch, fresh, stored)
        estimate = mix(change, 1.0, table.means(), 1.0)

        # A row drawn twice counts twice in the estimate, but changes the table only once.
        repeats = batch.rows[:, 1:] == batch.rows[:, :-1]
        if repeats.any():
            parties, positions = np.nonzero(repeats)
            stored[parties, positions] = fresh[parties, positions]
            again = np.unique(parties)
            some = replace(batch, parties=batch.parties[again], rows=batch.rows[again])
            change[again] = ledger.change(some, fresh[again], stored[again])
        table.shift_means(change, self.batch_size)
        return ledger.complete(points, estimate)


class _Table:
    """The open parties' view of the stored entries, and of their mean gradients."""

    def __init__(self, step: Step, ledger: Ledger, points: Tensor) -> None:
        memory, shares = step.memory, step.oracle.shares
        tables = memory.tables
        if "saga/entries" not in tables:
            counts = shares.counts[memory.hosted]
            offsets = np.cumsum(counts) - counts - shares.starts[memory.hosted]
            tables["saga/entries"] = points.new_zeros(int(counts.sum()), ledger.width)
            tables["saga/means"] = points.new_zeros(len(counts), points.shape[-1])
            tables["saga/offsets"] = torch.from_numpy(offsets)
            tables["saga/started"] = torch.zeros(len(counts), dtype=torch.bool)
        self._entries, self._means = tables["saga/entries"], tables["saga/means"]
        everyone = len(step.parties) == len(memory.hosted)
        self._rows: Indices | slice = slice(None) if everyone else memory.rows(step.parties)
        self._offsets = tables["saga/offsets"].cpu().numpy()[self._rows]
        self._counts = shares.counts[step.parties]
        tables["saga/started"] = tables["saga/started"].cpu()
        started = tables["saga/started"].numpy()
        if not started[self._rows].all():
            for position in np.flatnonzero(~started[self._rows]).tolist():
                self._fill(step, ledger, points if points.ndim == 1 else points[position], position)
            started[self._rows] = True

    def _fill(self, step: Step, ledger: Ledger, point: Tensor, position: int) -> None:
        """A party's first entries: all its rows' gradients at `point`."""
        party = step.parties[position : position + 1]
        mean = self._means[int(step.memory.rows(party)[0])]
        size = max(_FILL_VALUES // ledger.width, 1)
        for chunk in step.oracle.chunks(step.oracle.shares.rows_of(party[0])):
            for rows in np.array_split(chunk, -(-len(chunk) // size)):
                batch = Batch(party, rows[None], step.seed("full") ^ int(rows[0] - chunk[0]))
                fresh = ledger.entries(point, batch)
                self._entries[rows + self._offsets[position]] = fresh[0]
                share = len(rows) / self._counts[position]
                mean.add_(ledger.change(batch, fresh, torch.zeros_like(fresh))[0], alpha=share)

    def exchange(self, batch: Batch, fresh: Tensor) -> Tensor:
        """Store the batch's `[k, b, width]` entries, and return those that they replace."""
        positions, entries = batch.rows + self._offsets[:, None], _indexable(self._entries)
        stored = entries[positions]
        entries[positions] = _indexable(fresh)
        return to_tensor(stored) if fresh.is_cpu else torch.as_tensor(stored)

    def means(self) -> Tensor:
        return self._means if isinstance(self._rows, slice) else self._means[self._rows]

    def shift_means(self, change: Tensor, rows: int) -> None:
        """Account for a mean `[k, d]` change in `rows` entries of each party. Overwrites it."""
        shares, values = (rows / self._counts)[:, None], _indexable(change)
        values *= shares.astype(values.dtype) if change.is_cpu else change.new_tensor(shares)
        _indexable(self._means)[self._rows] += values


def _indexable(tensor: Tensor) -> Any:
    """The same memory; on the CPU as an array, which is several times quicker to index."""
    return to_array(tensor) if tensor.is_cpu else tensor
