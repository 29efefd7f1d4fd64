"""A table as it was read, before any column is given a role."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from phalanx.core.errors import InputError, suggestion
from phalanx.data.names import fold, plain_label, tidy
from phalanx.data.settings import ColumnName, Label
from phalanx.data.summary import COLUMNS, NAME_LENGTH
from phalanx.data.tables.notation import Notation
from phalanx.kernels.jit import Array


@dataclass(frozen=True)
class Cells:
    """One column. Each cell holds a number, a text or nothing."""

    numbers: Array | None
    """NaN where there is none. `None` if no cell holds a number."""
    codes: Array | None
    """Positions in `texts`, or -1. `None` if no cell holds text."""
    texts: Sequence[str] = ()

    @classmethod
    def of(
        cls, numbers: Array | None, codes: Array | None, texts: Sequence[str], notation: Notation
    ) -> Self:
        """The cells, once texts that stand for numbers or missing values are read as such."""
        if codes is not None:
            readings = [notation.number(text) for text in texts]
            values = np.array([*readings, None], np.float64)
            if not np.isnan(values).all():
                found = values[codes]
                numbers = found if numbers is None else np.where(codes < 0, numbers, found)
            kept = [index for index, reading in enumerate(readings) if reading is None]
            renumbered = np.full(len(values), -1, np.min_scalar_type(-len(values)))
            renumbered[kept] = np.arange(len(kept))
            codes, texts = renumbered[codes] if kept else None, [tidy(texts[i]) for i in kept]
        if numbers is not None and notation.missing_numbers:
            numbers = np.where(np.isin(numbers, notation.missing_numbers), math.nan, numbers)
        return cls(None if numbers is None or np.isnan(numbers).all() else numbers, codes, texts)

    @property
    def is_empty(self) -> bool:
        return self.numbers is None and self.codes is None

    @cached_property
    def categories(self) -> tuple[Array | None, Sequence[Label]]:
        """Every cell as a position in a list of names, or -1, numbers included."""
        if self.numbers is None:
            return self.codes, self.texts
        present = ~np.isnan(self.numbers)
        values, inverse = np.unique(self.numbers[present], return_inverse=True)
        codes = np.full(len(present), -1) if self.codes is None else self.codes.astype(np.int64)
        codes[present] = len(self.texts) + inverse
        return codes, [*self.texts, *map(plain_label, values.tolist())]


@dataclass(frozen=True)
class Sheet:
    """Named columns of equal length."""

    origin: str
    names: Sequence[str]
    columns: Sequence[Cells]
    length: int
    locate: Callable[[int], str]
    """Says where a row is, such as `line 12`."""
    headed: bool = True
    """Whether the names are the file's own."""

    def __post_init__(self) -> None:
        if not self.length:
            raise InputError(f"{self.origin} holds no rows")
        for name in self.names:
            if len(name) > NAME_LENGTH:
                raise InputError(f"{self.origin}: the column name {name[:40]!r}... is too long")
        for position, name in enumerate(self.names):
            if self._positions[fold(name)] != position:
                raise InputError(f"{self.origin} has two columns named {name!r}; rename one")

    @cached_property
    def _positions(self) -> Mapping[str, int]:
        return {fold(name): position for position, name in enumerate(self.names)}

    def find(self, column: ColumnName) -> int | None:
        """The position of a column, whatever its letter case and spacing."""
        if isinstance(column, str):
            return self._positions.get(fold(column))
        return column % len(self.names) if -len(self.names) <= column < len(self.names) else None

    def position(self, column: ColumnName, role: str) -> int:
        """The position of a column that must be there."""
        if (position := self.find(column)) is not None:
            return position
        if isinstance(column, int):
            advice = f"positions run from 0 to {len(self.names) - 1}"
        elif self.headed:
            advice = suggestion(column, self.names[:200])
        else:
            advice = "the file has no header, and data.columns can name its columns"
        raise InputError(f"{self.origin} has no column {column!r}, {role}: {advice}")

    def place(self, row: int, position: int | None = None) -> str:
        column = "" if position is None else f", column {self.names[position]!r}"
        return f"{self.origin}, {self.locate(row)}{column}"


def check_width(columns: int, origin: str) -> None:
    if columns > COLUMNS:
        raise InputError(f"{origin} has {columns:,} columns; at most {COLUMNS:,} are allowed")


def numbered(position: int) -> str:
    """The name of a column that has none."""
    return f"column{position}"
