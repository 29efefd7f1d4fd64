"""The state that stacked parties keep between rounds."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from phalanx.core.messages import Arrays
from phalanx.kernels.jit import Indices

_NOBODY = np.empty(0, np.int64)


class Memory:
    """Named per-party tensors, changed in two phases.

    While answering a request, the parties read and write a draft. Only those whose replies the
    coordinator acknowledges commit it, so state that both sides hold stays in step.

    A value is `[k, ...]` with at least two axes, or a `[d]` vector that the parties share.
    Values are replaced, never changed in place.
    """

    def __init__(self, hosted: Indices) -> None:
        self.hosted = hosted
        self.tables: Arrays = {}
        """Large state that nobody mirrors, with a row for each hosted party; changed in place."""
        self._values: Arrays = {}
        # For values that only some parties committed: which rows are filled.
        self._filled: Arrays = {}
        self._draft: Arrays = {}
        self._parties = hosted

    def open(self, parties: Indices) -> None:
        """Start a draft for `parties`, discarding any that was not committed."""
        self._parties = parties
        self._draft = {}

    def rows(self, parties: Indices) -> Indices:
        """The positions of `parties` among the hosted ones."""
        return np.searchsorted(self.hosted, parties)

    def get(self, name: str, default: Callable[[], Tensor]) -> Tensor:
        """The open parties' value. Those who have none yet take theirs from `default()`."""
        if name in self._draft:
            return self._draft[name]
        value = self._values.get(name)
        if value is None:
            return default()
        filled = self._filled.get(name)
        if value.ndim == 1 or (filled is None and len(self._parties) == len(self.hosted)):
            return value
        rows = self.rows(self._parties)
        value = value[rows]
        if filled is not None and (missing := ~filled[rows]).any():
            value[missing] = default().expand_as(value)[missing]
        return value

    def lacking(self, name: str) -> Indices:
        """The positions of the open parties that have never committed `name`."""
        if name not in self._values:
            return np.arange(len(self._parties))
        if name not in self._filled:
            return _NOBODY
        return np.flatnonzero(~self._filled[name].numpy()[self.rows(self._parties)])

    def set(self, name: str, value: Tensor) -> None:
        self._draft[name] = value

    def commit(self, parties: Indices) -> None:
        """Keep the draft of those open parties that are among `parties`."""
        draft, self._draft = self._draft, {}
        if not draft:
            return
        kept = None if parties is self._parties else np.isin(self._parties, parties)
        if len(self._parties) == len(self.hosted) and (kept is None or kept.all()):
            self._values.update(draft)
            for name in draft:
                self._filled.pop(name, None)
            return
        chosen = slice(None) if kept is None else np.flatnonzero(kept)
        rows = self.rows(self._parties[chosen])
        for name, value in draft.items():
            self._own(name, value)[rows] = value if value.ndim == 1 else value[chosen]
            self._filled[name][rows] = True

    def _own(self, name: str, like: Tensor) -> Tensor:
        """Storage for `name` that no message shares, so that rows can be written in place."""
        if name not in self._filled:
            old = self._values.get(name)
            shape = (len(self.hosted), *(like.shape if like.ndim == 1 else like.shape[1:]))
            self._values[name] = like.new_zeros(shape) if old is None else old.expand(shape).clone()
            self._filled[name] = torch.full((len(self.hosted),), old is not None)
        return self._values[name]

    def snapshot(self) -> Arrays:
        """Everything committed, for a checkpoint."""
        return nest(values=self._values, filled=self._filled, tables=self.tables)

    def restore(self, snapshot: Arrays) -> None:
        self._values = unnest(snapshot, "values")
        self._filled = {name: mask.cpu() for name, mask in unnest(snapshot, "filled").items()}
        self.tables = unnest(snapshot, "tables")


def nest(**groups: Arrays) -> Arrays:
    """Merge groups of tensors, prefixing each name with its group's."""
    return {
        f"{key}/{name}": value for key, group in groups.items() for name, value in group.items()
    }


def unnest(arrays: Arrays, group: str) -> Arrays:
    """One of the groups that `nest` merged."""
    prefix = f"{group}/"
    return {name[len(prefix) :]: v for name, v in arrays.items() if name.startswith(prefix)}
