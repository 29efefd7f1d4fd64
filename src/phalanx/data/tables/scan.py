"""Streaming a DuckDB query's columns into `Cells`, so that the text is never all in memory.

Making a Python string of every cell would cost more than the parsing. So a first pass fetches only
numbers: a cell's value, or its position among the words that the first rows hold. A second pass
fetches the text of the columns in which something else turned up.
"""

from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass

import duckdb
import numpy as np
import pandas

from phalanx.data.names import NUMBER
from phalanx.data.settings import MISSING
from phalanx.data.tables.cells import Cells
from phalanx.data.tables.notation import Notation
from phalanx.kernels.jit import Array

Database = duckdb.DuckDBPyConnection

_CHUNK_CELLS = 1_000_000
_VECTOR = 2048
_MOST_WORDS = 200


@contextmanager
def database() -> Iterator[Database]:
    """A private database in memory, which fetches no extension and writes no file."""
    config: dict[str, str | bool | int | float | list[str]] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
        "temp_directory": "",
    }
    with duckdb.connect(config=config) as connection:
        connection.execute("set enable_progress_bar = false")
        yield connection


@dataclass(frozen=True)
class Scan:
    """Reads the columns `c0`, `c1`, ... of `query`, and its column `record`."""

    connection: Database
    query: str
    parameters: Mapping[str, object]
    notation: Notation

    def read(self, samples: Sequence[Set[str] | None]) -> tuple[list[Cells], Array]:
        """Each sample holds some cells of a text column, or is `None` for a column of doubles."""
        numeric = [i for i, s in enumerate(samples) if s is None or _shows_numbers(s)]
        others = {i: samples[i] or set() for i in sorted(set(range(len(samples))) - set(numeric))}
        worded = [index for index, sample in others.items() if len(sample) <= _MOST_WORDS]
        words = sorted({""}.union(*(others[index] for index in worded)))
        gaps = [text for text in MISSING if self.notation.number(text) is not None]
        self.connection.execute("create table known as select unnest(?) as text", [words])
        self.connection.execute("create type word as enum (select text from known)")
        self.connection.execute("set variable gaps = ?", [gaps])

        # What the first pass cannot express comes as infinity, or as the code -1.
        outputs = {
            index: f"""case when {_is_number(index, samples[index] is None)} then n{index}
                when c{index} is null or c{index}::varchar in getvariable('gaps')
                then 'nan'::double else 'inf'::double end"""
            for index in numeric
        } | {
            index: f"""case when c{index} is null then 0
                else coalesce(enum_code(try_cast(c{index} as word))::integer, -1) end"""
            for index in worded
        }
        chunks: dict[int, list[Array]] = {index: [np.empty(0, np.int8)] for index in outputs}
        records: list[Array] = [np.empty(0, np.int64)]
        narrow = np.min_scalar_type(-len(words))
        typed = {index: samples[index] is None for index in numeric}
        for record, *values in self._chunks(["record", *outputs.values()], typed):
            records.append(record.to_numpy(copy=True))
            for index, column in zip(outputs, values, strict=True):
                chunks[index].append(column.to_numpy(narrow if index in others else None, True))

        columns: dict[int, Cells] = {}
        for index in outputs:
            whole = np.concatenate(chunks.pop(index))
            if index not in others and not np.isinf(whole).any():
                columns[index] = Cells.of(whole, None, (), self.notation)
            elif index in others and whole.min(initial=0) >= 0:
                used = np.bincount(whole) > 0
                codes = (np.cumsum(used) - 1).astype(narrow)[whole]
                texts = [words[code] for code in np.flatnonzero(used).tolist()]
                columns[index] = Cells.of(None, codes, texts, self.notation)
        rest = {i: sample is None for i, sample in enumerate(samples) if i not in columns}
        columns |= self._with_text(rest) if rest else {}
        return [columns[index] for index in range(len(samples))], np.concatenate(records)

    def _with_text(self, typed: Mapping[int, bool]) -> dict[int, Cells]:
        outputs = []
        for index, is_typed in typed.items():
            case = f"case when {_is_number(index, is_typed)} then"
            outputs.append(f"{case} n{index} else 'nan'::double end")
            outputs.append(f"{case} null else c{index}::varchar end")
        gathered = {index: _Gathered() for index in typed}
        for chunk in self._chunks(outputs, typed):
            for column, numbers, texts in zip(
                gathered.values(), chunk[::2], chunk[1::2], strict=True
            ):
                column.add(numbers.to_numpy(copy=True), texts)
        return {index: gathered.pop(index).cells(self.notation) for index in typed}

    def _chunks(
        self, outputs: Sequence[str], typed: Mapping[int, bool]
    ) -> Iterator[list[pandas.Series]]:
        """The outputs, which may use `nI`, the number in `cI`, for each column of `typed`."""
        numbers = "".join(f", {self._number(i, is_typed)} as n{i}" for i, is_typed in typed.items())
        named = ", ".join(f"{output} as o{index}" for index, output in enumerate(outputs))
        self.connection.execute(
            f"select {named} from (select *{numbers} from ({self.query}))", self.parameters
        )
        vectors = max(_CHUNK_CELLS // (_VECTOR * len(outputs)), 1)
        while len(chunk := self.connection.fetch_df_chunk(vectors)):
            yield [column for _, column in chunk.items()]

    def _number(self, index: int, typed: bool) -> str:
        cell = f"c{index}"
        swapped = f"translate({cell}, ',.', '.,')" if self.notation.decimal == "," else cell
        return cell if typed else f"try_cast({swapped} as double)"


def _is_number(index: int, typed: bool) -> str:
    """DuckDB would also read 18_25 and "inf" as numbers."""
    return f"isfinite(n{index})" + ("" if typed else f" and '_' not in c{index}")


def _shows_numbers(sample: Set[str]) -> bool:
    return any(NUMBER.fullmatch(cell.strip().replace(",", ".")) for cell in sample)


class _Gathered:
    """One column's chunks so far. A chunk without numbers takes no memory for them."""

    def __init__(self) -> None:
        self.numbers: list[Array] = []
        self.codes: list[Array] = []
        self.texts: dict[str, int] = {}

    def add(self, numbers: Array, texts: pandas.Series) -> None:
        absent = np.isnan(numbers).all()
        self.numbers.append(np.broadcast_to(np.nan, len(numbers)) if absent else numbers)
        codes, found = pandas.factorize(texts)
        known = [self.texts.setdefault(text, len(self.texts)) for text in found.tolist()]
        self.codes.append(np.array([*known, -1], np.min_scalar_type(-len(self.texts) - 1))[codes])

    def cells(self, notation: Notation) -> Cells:
        any_numbers = any(chunk.flags.writeable for chunk in self.numbers)
        return Cells.of(
            np.concatenate(self.numbers) if any_numbers else None,
            np.concatenate(self.codes) if self.texts else None,
            list(self.texts),
            notation,
        )
