"""Single rows' gradients, in the smallest form from which they can be added up again."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from phalanx.kernels import linear
from phalanx.kernels.bridge import empty, to_array, to_tensor
from phalanx.kernels.jit import Indices
from phalanx.kernels.rows import mix
from phalanx.kernels.stored import swap_slopes
from phalanx.models.backprop import Pass
from phalanx.models.layered import Layered
from phalanx.objectives.linear import LinearOracle
from phalanx.objectives.network import NetworkOracle
from phalanx.objectives.oracle import Batch, Oracle


class Table(NamedTuple):
    """The stored entries of `k` parties. Its tensors are changed in place."""

    entries: Tensor
    """`[rows, width]`: party i's row r is at `r + offsets[i]`."""
    offsets: Indices
    counts: Indices
    """How many rows each party has."""
    means: Tensor
    """`[k, d]`: the mean of each party's stored gradients."""


class Ledger(ABC):
    """Writes a row's gradient as an *entry* of `width` numbers. A zero entry is a zero gradient."""

    width: int

    @abstractmethod
    def entries(self, points: Tensor, batch: Batch) -> Tensor:
        """`[k, b, width]`, at `[d]` or `[k, d]` points."""

    @abstractmethod
    def change(self, batch: Batch, fresh: Tensor, stored: Tensor) -> Tensor:
        """`[k, d]`: the batch mean of the gradients in `fresh` less those in `stored`."""

    def complete(self, points: Tensor, gradients: Tensor) -> Tensor:
        """`gradients` plus whatever entries leave out. It may be overwritten."""
        return gradients

    def swap(self, points: Tensor, batch: Batch, table: Table) -> Tensor:
        """`[k, d]`: the batch's gradients, less its stored ones, plus the mean of all stored ones.

        The batch's gradients then take the place of its stored ones.
        """
        batch.rows.sort(axis=1)
        fresh, positions = self.entries(points, batch), batch.rows + table.offsets[:, None]
        stored = table.entries[positions]
        table.entries[positions] = fresh
        change = self.change(batch, fresh, stored)
        result = mix(change, 1.0, table.means, 1.0)

        # A row drawn twice counts twice in the result, but changes the table only once.
        parties, repeats = np.nonzero(batch.rows[:, 1:] == batch.rows[:, :-1])
        if len(parties):
            stored[parties, repeats] = fresh[parties, repeats]
            again = np.unique(parties)
            some = replace(batch, parties=batch.parties[again], rows=batch.rows[again])
            change[again] = self.change(some, fresh[again], stored[again])
        shares = torch.from_numpy(batch.rows.shape[1] / table.counts).to(change)
        table.means.addcmul_(change, shares[:, None])
        return self.complete(points, result)


def ledger_for(oracle: Oracle, size: int) -> Ledger:
    """The most compact ledger that is exact for `oracle`, whose points have length `size`."""
    if type(oracle) is LinearOracle:
        return Slopes(oracle)
    if type(oracle) is NetworkOracle and isinstance(oracle.engine, Layered):
        return Factors(oracle, oracle.engine)
    return Gradients(oracle, size)


class Gradients(Ledger):
    """Whole gradients, for any model."""

    def __init__(self, oracle: Oracle, size: int) -> None:
        self.oracle, self.width = oracle, size

    def entries(self, points: Tensor, batch: Batch) -> Tensor:
        count, size = batch.rows.shape
        singles = Batch(np.repeat(batch.parties, size), batch.rows.reshape(-1, 1), batch.seed)
        if points.ndim == 2:
            points = points.repeat_interleave(size, dim=0)
        return self.oracle.gradients(points, singles).view(count, size, -1)

    def change(self, batch: Batch, fresh: Tensor, stored: Tensor) -> Tensor:
        return fresh.mean(dim=1).sub_(stored.mean(dim=1))


class Slopes(Ledger):
    """A linear model's gradient is the row times the loss's slope, one number for each output."""

    def __init__(self, oracle: LinearOracle) -> None:
        self.oracle, self.width = oracle, oracle.output_count

    def entries(self, points: Tensor, batch: Batch) -> Tensor:
        oracle, shares = self.oracle, self.oracle.shares
        assert oracle.loss.kernel is not None
        oracle.samples += batch.rows.size
        stack = to_array(points).reshape(-1, oracle.model.size)
        outputs = linear.margins(shares.matrix, self.width, batch.rows, stack)
        return to_tensor(linear.slopes(outputs, shares.labels, batch.rows, oracle.loss.kernel))

    def change(self, batch: Batch, fresh: Tensor, stored: Tensor) -> Tensor:
        slopes = to_array(fresh) - to_array(stored)
        out = np.zeros((len(slopes), self.oracle.model.size), slopes.dtype)
        linear.add_row_means(self.oracle.shares.matrix, batch.rows, slopes, out)
        return to_tensor(out)

    def swap(self, points: Tensor, batch: Batch, table: Table) -> Tensor:
        oracle, rows, means = self.oracle, batch.rows, to_array(table.means)
        oracle.samples += rows.size
        stored = to_array(table.entries), table.offsets, table.counts, means
        out = np.empty_like(means)
        swap_slopes(oracle.problem, rows, to_array(points), *stored, out)
        return to_tensor(out)


class Factors(Ledger):
    """A fully connected layer's gradient is the outer product of its slopes and its inputs.

    An entry holds both for every layer, except the first layer's inputs, which are the row.
    """

    def __init__(self, oracle: NetworkOracle, engine: Layered) -> None:
        self.oracle, self.engine = oracle, engine
        self._sizes = [n for layer in engine.layers for n in (layer.inputs, layer.outputs)]
        self._sizes[0] = 0
        self.width = sum(self._sizes)

    def _columns(self, entries: Tensor) -> dict[int, tuple[Tensor, Tensor]]:
        """Views of each layer's inputs and slopes, by the layer's start in a point."""
        views = entries.split(self._sizes, dim=-1)
        starts = (layer.start for layer in self.engine.layers)
        return dict(zip(starts, zip(views[::2], views[1::2], strict=True), strict=True))

    def entries(self, points: Tensor, batch: Batch) -> Tensor:
        oracle, rows = self.oracle, batch.rows
        oracle.samples += rows.size
        work = Pass(
            len(rows),
            lambda part: oracle.inputs(rows[part]),
            lambda outputs, part: oracle.loss.slopes(outputs, oracle.shares.targets(rows[part])),
            rows=rows.shape[1],
        )
        entries = empty(points, *rows.shape, self.width)
        columns = self._columns(entries)
        for part, layer, inputs, slopes in self.engine.sweep(points, work):
            kept_inputs, kept_slopes = columns[layer.start]
            kept_slopes[part] = slopes
            if layer.start:
                kept_inputs[part] = inputs
        return entries

    def change(self, batch: Batch, fresh: Tensor, stored: Tensor) -> Tensor:
        count, size = batch.rows.shape
        out = empty(fresh, count, self.oracle.model.size)
        now, then = self._columns(fresh), self._columns(stored)
        for layer in self.engine.layers:
            (inputs, slopes), (old_inputs, old_slopes) = now[layer.start], then[layer.start]
            difference, weight = (slopes - old_slopes).div_(size), layer.weight(out)
            if layer.start:
                weight.baddbmm_(slopes.mT, inputs, beta=0, alpha=1 / size)
                weight.baddbmm_(old_slopes.mT, old_inputs, alpha=-1 / size)
            else:
                weight.baddbmm_(difference.mT, self.oracle.inputs(batch.rows).flatten(2), beta=0)
            if layer.has_bias:
                layer.bias(out).copy_(difference.sum(dim=1))
        return out

    def complete(self, points: Tensor, gradients: Tensor) -> Tensor:
        return self.oracle.penalty.add_gradient(points, gradients)
