"""Streaming a DuckDB query's columns into `Cells`, so that the text is never all in memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import duckdb
import numpy as np
import pandas

from phalanx.data.tables.cells import Cells
from phalanx.data.tables.notation import Notation
from phalanx.kernels.jit import Array

Database = duckdb.DuckDBPyConnection

_CHUNK_CELLS = 2_000_000
_VECTOR = 2048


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


def scan(
    connection: Database,
    query: str,
    parameters: Sequence[object],
    numeric: Sequence[bool],
    notation: Notation,
) -> tuple[list[Cells], Array]:
    """The columns `c0`, `c1`, ... of `query`, and its column `record`.

    Those marked in `numeric` are doubles, and the others text.
    """
    outputs = ["record"]
    for index, typed in enumerate(numeric):
        cell = f"c{index}"
        swapped = f"translate({cell}, ',.', '.,')" if notation.decimal == "," else cell
        number = cell if typed else f"try_cast({swapped} as double)"
        # DuckDB reads 18_25 and "inf" as numbers.
        plain = f"isfinite({number})" if typed else f"isfinite({number}) and '_' not in {cell}"
        outputs.append(f"case when {plain} then {number} else 'nan'::double end as n{index}")
        outputs.append(f"case when {plain} then null else {cell}::varchar end as t{index}")
    connection.execute(f"select {', '.join(outputs)} from ({query})", parameters)
    records: list[Array] = [np.empty(0, np.int64)]
    columns = [_Gathered() for _ in numeric]
    vectors = max(_CHUNK_CELLS // (_VECTOR * len(numeric)), 1)
    while len(chunk := connection.fetch_df_chunk(vectors)):
        records.append(chunk["record"].to_numpy(copy=True))
        for index, column in enumerate(columns):
            column.add(chunk[f"n{index}"].to_numpy(copy=True), chunk[f"t{index}"])
    return [columns.pop(0).cells(notation) for _ in numeric], np.concatenate(records)


class _Gathered:
    """One column's chunks so far. A chunk without numbers, or without text, takes no memory."""

    def __init__(self) -> None:
        self.numbers: list[Array] = []
        self.codes: list[Array] = []
        self.texts: dict[str, int] = {}

    def add(self, numbers: Array, texts: pandas.Series) -> None:
        absent = np.isnan(numbers)
        self.numbers.append(np.broadcast_to(np.nan, len(numbers)) if absent.all() else numbers)
        codes = np.broadcast_to(np.int8(-1), len(numbers))
        if absent.any():
            codes, found = pandas.factorize(texts)
            known = [self.texts.setdefault(text, len(self.texts)) for text in found.tolist()]
            codes = np.array([*known, -1], np.min_scalar_type(-len(self.texts) - 1))[codes]
        self.codes.append(codes)

    def cells(self, notation: Notation) -> Cells:
        any_numbers = any(chunk.flags.writeable for chunk in self.numbers)
        return Cells.of(
            np.concatenate(self.numbers) if any_numbers else None,
            np.concatenate(self.codes) if self.texts else None,
            list(self.texts),
            notation,
        )
