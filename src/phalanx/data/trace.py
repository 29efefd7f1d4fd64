"""Device traces: a table of each party's speed, link and times online."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from phalanx.core.errors import InputError, suggestion
from phalanx.data.names import fold
from phalanx.data.settings import DataSettings
from phalanx.kernels.jit import Array, Indices

_FIGURES = ("speed", "bandwidth", "latency")
_COLUMNS = ("party", *_FIGURES, "start", "end")


@dataclass(frozen=True)
class Windows:
    """The times at which the listed parties are online, each from a start until an end."""

    keys: Array
    """Sorted complex numbers, `party + end * i`: NumPy orders them by party and then by end."""
    starts: Array
    """The earliest start among this window and its party's later ones, as they may overlap."""
    period: float | None

    @classmethod
    def of(cls, parties: Indices, starts: Array, ends: Array, period: float | None) -> Self:
        order = np.lexsort((ends, parties))
        groups = np.split(starts[order], np.flatnonzero(np.diff(parties[order])) + 1)
        earliest = [np.minimum.accumulate(group[::-1])[::-1] for group in groups]
        # The last entry is no party's, and stops every search.
        keys = np.append(_pairs(parties[order], ends[order]), np.inf)
        return cls(keys, np.concatenate([*earliest, [np.inf]]), period)

    def lists(self, parties: Indices) -> Array:
        """`[k]`: whether each party has any window."""
        return np.asarray(self.keys[np.searchsorted(self.keys, parties + 0j)].real == parties)

    def next(self, parties: Indices, times: Array) -> Array:
        """`[k]`: the first moment online from each time on; infinite if there is none."""
        into = times if self.period is None else times % self.period
        wait = self._start_after(parties, into) - into
        if self.period is not None:
            again = self.period - into + self._start_after(parties, np.zeros(len(parties)))
            wait = np.minimum(wait, again)
        return np.asarray(times + wait.clip(0))

    def _start_after(self, parties: Indices, times: Array) -> Array:
        found = np.searchsorted(self.keys, _pairs(parties, times), side="right")
        return np.where(self.keys[found].real == parties, self.starts[found], np.inf)


def _pairs(parties: Indices, times: Array) -> Array:
    keys = parties.astype(complex)
    keys.imag = times
    return keys


class Trace(NamedTuple):
    figures: dict[str, tuple[Indices, Array]]
    """For each of speed, bandwidth and latency: the parties that give it, and their values."""
    windows: Windows | None


def read_trace(path: Path, count: int, period: float | None) -> Trace:
    """The trace for `count` parties. A party may have many rows, and any other cell be empty."""
    columns, locate = _read_numbers(path)

    def refuse(name: str, bad: Array, problem: str) -> None:
        for row in np.flatnonzero(bad)[:1]:
            value = "empty" if np.isnan(columns[name][row]) else f"{columns[name][row]:.15g}"
            raise InputError(f"{path}, {locate(int(row))}: {name} is {value}, but {problem}")

    if "party" not in columns or len(columns) == 1:
        raise InputError(f"{path} needs a party column and one of {', '.join(_COLUMNS[1:])}")
    named = columns["party"]
    known = (named >= 0) & (named < count) & (named == np.floor(named))
    refuse("party", ~known, f"the {count} parties are numbered 0 to {count - 1}")
    parties = named.astype(np.int64)
    for name, values in columns.items():
        refuse(name, values < 0, "it cannot be negative")

    figures = {}
    for name in (name for name in _FIGURES if name in columns):
        values, given = columns[name], ~np.isnan(columns[name])
        refuse(name, (values == 0) & (name != "latency"), "it must be above 0")
        listed, first = np.unique(parties[given], return_index=True)
        figures[name] = listed, values[given][first]
        earlier = np.empty(count)
        earlier[listed] = figures[name][1]
        refuse(
            name, given & (values != earlier[parties]), "an earlier row gives that party another"
        )

    starts, ends = (columns.get(name, np.full(len(parties), np.nan)) for name in ("start", "end"))
    timed = ~(np.isnan(starts) & np.isnan(ends))
    if not timed.any():
        if period is not None:
            raise InputError(f"{path} has no start or end times for clock.period to repeat")
        return Trace(figures, None)
    refuse("end", ends < starts, "it comes before the start")
    if period is not None:
        for name, times in (("start", starts), ("end", ends)):
            refuse(name, times > period, f"clock.period is only {period:g}")
    starts, ends = np.nan_to_num(starts), np.nan_to_num(ends, nan=period or np.inf)
    # An empty window still lists its party, which is then never online.
    starts[starts == ends] = np.inf
    return Trace(figures, Windows.of(parties[timed], starts[timed], ends[timed], period))


def _read_numbers(path: Path) -> tuple[dict[str, Array], Callable[[int], str]]:
    """The columns, with NaN for an empty cell, and a function that says where a row is."""
    from phalanx.data.tables.delimited import read_delimited  # DuckDB is slow to import

    sheet = read_delimited(path, DataSettings.make({}))
    if not sheet.headed:
        raise InputError(f"{path} needs a header that names its columns: {', '.join(_COLUMNS)}")
    columns = {}
    for position, (title, cells) in enumerate(zip(sheet.names, sheet.columns, strict=True)):
        if (name := fold(title)) not in _COLUMNS:
            raise InputError(f"{path}: unknown column {title!r}: {suggestion(name, _COLUMNS)}")
        if cells.codes is not None:
            row = int(np.argmax(cells.codes >= 0))
            wanted = "a known party: they are numbered from 0" if name == "party" else "a number"
            text = cells.texts[cells.codes[row]]
            raise InputError(f"{sheet.place(row, position)}: {text!r} is not {wanted}")
        columns[name] = np.full(sheet.length, np.nan) if cells.numbers is None else cells.numbers
    return columns, sheet.locate
