"""Synthetic training jobs, and the arithmetic that a batch gradient needs on each."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from scipy import sparse

BATCH = 32


@dataclass(frozen=True)
class Job:
    parties: int
    rows: int
    """Of each party."""
    features: int
    classes: int
    stored: int | None = None
    """Entries in each row, if the rows are sparse."""
    hidden: tuple[int, ...] = ()

    @property
    def widths(self) -> tuple[int, ...]:
        return self.features, *self.hidden, self.classes if self.classes > 2 else 1

    @property
    def weights(self) -> int:
        return sum((inputs + 1) * outputs for inputs, outputs in pairwise(self.widths))

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.hidden else torch.float64

    @property
    def model(self) -> Any:
        return {"name": "mlp", "hidden": self.hidden} if self.hidden else "logistic"

    @cached_property
    def data(self) -> tuple[Any, np.ndarray]:
        rng, count = np.random.default_rng(0), self.parties * self.rows
        labels = rng.permutation(count) % self.classes
        if self.stored is None:
            shape, dtype = (count, self.features), np.float32 if self.hidden else np.float64
            return rng.standard_normal(shape, dtype) / self.features**0.5, labels
        step = self.features // self.stored
        columns = rng.integers(step, size=(count, self.stored)) + step * np.arange(self.stored)
        entries = rng.random(columns.size), columns.ravel(), self.stored * np.arange(count + 1)
        return sparse.csr_array(entries, shape=(count, self.features)), labels

    def batch_gradients(self) -> Callable[[], object]:
        """Every party's gradient on one batch, by plain PyTorch products, into kept buffers."""
        if self.stored is not None:
            return self._sparse_gradients()
        count, widths = self.parties, self.widths
        features = torch.from_numpy(self.data[0])
        layers = [torch.randn(i, o, dtype=self.dtype) / i for i, o in pairwise(widths)]
        results = [layer.new_empty(count, *layer.shape) for layer in layers]

        def run() -> None:
            values = [features[torch.randint(len(features), (count, BATCH))]]
            for layer in layers:
                values.append(values[-1].relu() @ layer if values[1:] else values[-1] @ layer)
            slopes = values.pop().softmax(dim=-1)
            for layer, result in zip(layers[::-1], results[::-1], strict=True):
                torch.bmm(values.pop().mT, slopes, out=result)
                slopes = slopes @ layer.T if values else slopes

        return run

    def _sparse_gradients(self) -> Callable[[], object]:
        matrix = self.data[0]
        columns = torch.from_numpy(matrix.indices.astype(np.int64)).view(matrix.shape[0], -1)
        values = torch.from_numpy(matrix.data).view(columns.shape)
        point = torch.randn(self.features, dtype=self.dtype)
        result = point.new_empty(self.parties, self.features)

        def run() -> None:
            rows = torch.randint(len(values), (self.parties, BATCH))
            where, entries = columns[rows], values[rows]
            slopes = (entries * point[where]).sum(dim=-1, keepdim=True).sigmoid()
            result.zero_().scatter_add_(1, where.flatten(1), (slopes * entries).flatten(1))

        return run


JOBS = {
    "small": Job(parties=5, rows=2000, features=99, classes=2, stored=9),
    "many": Job(parties=500, rows=200, features=99, classes=20),
    "sparse": Job(parties=5, rows=20_000, features=999_999, classes=2, stored=60),
    "network": Job(parties=5, rows=400, features=479, classes=20, hidden=(2000,)),
}


def chosen(names: Iterable[str], words: list[str]) -> list[str]:
    """The names that are among the words, or all of them if none is."""
    return [name for name in names if name in words] or list(names)
