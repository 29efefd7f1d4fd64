"""The SAGA estimator."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from phalanx.core.messages import Arrays
from phalanx.estimators.base import Estimator, Step
from phalanx.objectives.ledger import Ledger, Table, ledger_for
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
        memory, ledger = step.memory, ledger_for(step.oracle, points.shape[-1])
        tables = memory.tables
        if "saga/entries" not in tables:
            tables |= _blank(step, ledger, points)
        everyone = len(step.parties) == len(memory.hosted)
        rows = slice(None) if everyone else memory.rows(step.parties)
        table = Table(
            tables["saga/entries"],
            tables["saga/offsets"].numpy(force=True)[rows],
            step.oracle.shares.counts[step.parties],
            tables["saga/means"] if everyone else tables["saga/means"][rows],
        )
        started = tables["saga/started"].numpy(force=True)[rows].tolist()
        if not all(started):
            for position in np.flatnonzero(np.logical_not(started)).tolist():
                _fill(
                    step, ledger, table, points if points.ndim == 1 else points[position], position
                )
            tables["saga/started"][rows] = True
        estimate = ledger.swap(points, step.draw(self.batch_size), table)
        if not everyone:
            tables["saga/means"][rows] = table.means
        return estimate


def _blank(step: Step, ledger: Ledger, points: Tensor) -> Arrays:
    """Room for every hosted party's table."""
    shares, hosted = step.oracle.shares, step.memory.hosted
    counts = shares.counts[hosted]
    return {
        "saga/entries": points.new_zeros(int(counts.sum()), ledger.width),
        "saga/means": points.new_zeros(len(counts), points.shape[-1]),
        "saga/offsets": torch.from_numpy(np.cumsum(counts) - counts - shares.starts[hosted]),
        "saga/started": torch.zeros(len(counts), dtype=torch.bool),
    }


def _fill(step: Step, ledger: Ledger, table: Table, point: Tensor, position: int) -> None:
    """A party's first entries: all its rows' gradients at `point`."""
    party, size = step.parties[position : position + 1], max(_FILL_VALUES // ledger.width, 1)
    for chunk in step.oracle.chunks(step.oracle.shares.rows_of(party[0])):
        for rows in np.array_split(chunk, -(-len(chunk) // size)):
            batch = Batch(party, rows[None], step.seed("full") ^ int(rows[0] - chunk[0]))
            fresh = ledger.entries(point, batch)
            table.entries[rows + table.offsets[position]] = fresh[0]
            mean = ledger.change(batch, fresh, torch.zeros_like(fresh))[0]
            table.means[position].add_(mean, alpha=len(rows) / table.counts[position])
