"""Encoded rows, ready for an objective."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from phalanx.data.schema import Schema
from phalanx.data.source import Matrix, Source
from phalanx.kernels.jit import Array, Indices
from phalanx.kernels.matrix import Rows, as_rows, densify


@dataclass(frozen=True)
class Shares:
    """One matrix, of which party `i` holds `counts[i]` rows from `starts[i]` on.

    There may be twice as many labels as stored rows: row `stored + r` is then row `r` under
    another label. Read rows through `inputs` and `targets`, which know this.
    """

    features: Matrix
    labels: Array
    starts: Indices
    counts: Indices
    device: torch.device

    @classmethod
    def encode(
        cls,
        sources: Sequence[Source],
        schema: Schema,
        dtype: torch.dtype,
        device: torch.device,
        spans: tuple[Indices, Indices] | None = None,
    ) -> Self:
        """Stack the sources, with inputs of type `dtype`. By default each source is one share."""
        blocks = [source.encode(schema) for source in sources]
        kind = torch.empty(0, dtype=dtype).numpy().dtype
        if any(sparse.issparse(block) for block in blocks):
            blocks = [sparse.csr_array(block) for block in blocks]
            whole = blocks[0] if len(blocks) == 1 else sparse.vstack(blocks, format="csr")
            features = whole.astype(kind, copy=False)
        elif len(blocks) == 1:
            features = np.require(blocks[0], kind, ["C", "W"])
        else:
            features = np.ascontiguousarray(np.concatenate(blocks, dtype=kind, casting="unsafe"))
        labels = np.concatenate([schema.encode_labels(s.labels, s.origin) for s in sources])
        if labels.dtype.kind != "f":
            labels = labels.astype(np.int64)
        elif dtype.is_floating_point:
            labels = labels.astype(kind)
        if spans is None:
            counts = np.array([block.shape[0] for block in blocks])
            spans = np.cumsum(counts) - counts, counts
        return cls(features, labels, *spans, device)

    @property
    def stored(self) -> int:
        return int(self.features.shape[0])

    def relabelled(self, parties: Indices, labels: Array) -> Self:
        """These shares, but `parties` see `labels` on the same stored rows."""
        starts = self.starts.copy()
        starts[parties] += self.stored
        return replace(self, labels=np.concatenate([self.labels, labels]), starts=starts)

    def rows_of(self, party: int) -> Indices:
        return np.arange(self.starts[party], self.starts[party] + self.counts[party])

    def distinct(self, parties: Indices) -> Iterator[tuple[int, Indices]]:
        """Each different share once: a party that holds it, and the positions of all who do."""
        order = np.argsort(self.starts[parties], kind="stable")
        for positions in np.split(order, np.flatnonzero(np.diff(self.starts[parties][order])) + 1):
            yield int(parties[positions[0]]), positions

    def party_means(self, values: Array, parties: Indices) -> Array:
        """`[k]`: the mean over each party's share of a number given for every row."""
        totals = np.concatenate([[0], np.cumsum(np.resize(values, len(self.labels)), dtype=float)])
        starts, counts = self.starts[parties], self.counts[parties]
        return np.asarray((totals[starts + counts] - totals[starts]) / counts)

    def inputs(self, rows: Indices) -> Tensor:
        """`[*rows.shape, *row_shape]`, dense and on the device."""
        flat = rows.reshape(-1)
        if sparse.issparse(self.features):
            picked = torch.from_numpy(densify(self.matrix, flat)).to(self.device)
        else:
            picked = self._dense.index_select(
                0, torch.from_numpy(flat % self.stored).to(self.device)
            )
        return picked.view(*rows.shape, *self.features.shape[1:])

    def targets(self, rows: Indices) -> Tensor:
        """The labels of `rows`, on the device."""
        return torch.from_numpy(self.labels[rows]).to(self.device)

    @cached_property
    def matrix(self) -> Rows:
        """The rows as kernels take them."""
        return as_rows(self.features)

    @cached_property
    def _dense(self) -> Tensor:
        return torch.from_numpy(self.features).to(self.device)
