"""CSV, TSV and their kin. DuckDB finds the delimiter and parses the rows."""

import csv
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO

import duckdb

from phalanx.core.errors import InputError
from phalanx.data.files import open_text
from phalanx.data.settings import DataSettings
from phalanx.data.tables.cells import Cells, Sheet, check_width, numbered
from phalanx.data.tables.layout import Layout, find_layout
from phalanx.data.tables.notation import Notation
from phalanx.data.tables.scan import Database, Scan, database

_HEAD_LINES = 1000
_HEAD_CHARACTERS = 2**20
_DIALECT = """quote = '"', escape = '"', comment = '', header = false, null_padding = true"""


def read_delimited(path: Path, declared: DataSettings) -> Sheet:
    """The table in a text file."""

    def line_of(record: int, delimiter: str, above: int) -> str:
        # DuckDB counts neither blank lines nor those inside quotes, so the file is read again.
        with open_text(path, declared.encoding) as file:
            lines = (n for n, row in _rows(islice(file, above, None), delimiter, str(path)) if row)
            return f"line {above + 1 + next(islice(lines, record, None), record)}"

    with open_text(path, declared.encoding) as file:
        return parse(file, declared, str(path), line_of)


def parse(
    file: IO[str], declared: DataSettings, origin: str, locate: Callable[[int, str, int], str]
) -> Sheet:
    """The table in `file`. `locate(record, delimiter, lines above)` says where a row is."""
    skipped = sum(1 for _ in islice(file, declared.skip or 0))
    head = [*islice(file, 20), *file.readlines(_HEAD_CHARACTERS)]
    if any("\0" in line[:2] for line in head[:2]):
        raise UnicodeError("text never begins with NUL, but UTF-16 read as UTF-8 does")
    with tempfile.TemporaryDirectory() as folder, database() as connection:
        # A plain copy spares DuckDB other encodings, mixed line ends and wildcards in the name.
        copy = Path(folder, "rows")
        delimiter = declared.delimiter or _delimiter(connection, head[:_HEAD_LINES], copy, origin)
        numbered_rows = list(islice(_rows(iter(head), delimiter, origin), _HEAD_LINES))
        rows = [row for _, row in numbered_rows]
        layout = find_layout(rows, declared, origin)
        check_width(longest := max(map(len, rows)), origin)
        if layout.start == len(rows):
            raise InputError(f"{origin} holds a header but no rows")
        first = numbered_rows[layout.start][0]
        with copy.open("w", encoding="utf-8", newline="") as target:
            target.writelines(head[first:])
            shutil.copyfileobj(file, target, _HEAD_CHARACTERS)
        body = [row for row in rows[layout.start :] if len(row) >= layout.width]
        samples = [{row[index] for row in body} for index in range(layout.width)]
        notation = Notation.of(declared, chain.from_iterable(samples))
        query, parameters = (
            _query(layout.width, longest + 1),
            {"file": str(copy), "mark": delimiter},
        )
        above = skipped + first
        try:
            columns, records = Scan(connection, query, parameters, notation).read(samples)
        except duckdb.Error as error:
            if ragged := re.search(r"ragged record (\d+)", str(error)):
                place = locate(int(ragged[1]), delimiter, above)
                raise _ragged(origin, place, layout) from None
            raise _unreadable(error, origin, above, layout) from None

    if _ends_in_open_quote(columns[-1], delimiter, layout.width):
        raise _ragged(origin, locate(int(records[-1]), delimiter, above), layout)
    names = _names(layout, declared, origin)
    # An unnamed column without values is only a gap in the sheet.
    kept = [
        index
        for index, cells in enumerate(columns)
        if layout.header is None or layout.header[index] or not cells.is_empty
    ]
    return Sheet(
        origin,
        [names[index] for index in kept],
        [columns[index] for index in kept],
        len(records),
        lambda row: locate(int(records[row]), delimiter, above),
        headed=layout.header is not None,
    )


def _delimiter(connection: Database, head: list[str], copy: Path, origin: str) -> str:
    # Without the quoted text, a quote that is left open cannot hide the delimiter.
    copy.write_text(re.sub(r'"[^"\n]*"|"', "_", "".join(head)), encoding="utf-8", newline="")
    query = (
        f"select Delimiter from sniff_csv(?, {_DIALECT}, all_varchar = true, strict_mode = false)"
    )
    try:
        return str(connection.execute(query, [str(copy)]).fetchall()[0][0])
    except duckdb.Error:
        raise InputError(
            f"{origin}: cannot tell what separates cells; set data.delimiter"
        ) from None


def _rows(lines: Iterator[str], delimiter: str, origin: str) -> Iterator[tuple[int, list[str]]]:
    """Each row, after the number of lines above it."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ")
    above = 0
    try:
        for row in reader:
            yield above, row
            above = reader.line_num
    except csv.Error as error:
        raise InputError(f"{origin}, line {above + 1}: {error}; is a quote left open?") from None


def _query(width: int, room: int) -> str:
    """Reads the rows that are not blank. Absent cells are NULL, unlike empty ones."""
    types = ", ".join(f"c{index}: 'varchar'" for index in range(room))
    cells = [f"c{index}" for index in range(room)]
    spare = f"trim(concat({', '.join(cells[width:])}))"
    return f"""
        from (
            select row_number() over () - 1 as record, * from read_csv(
                $file, delim = $mark, {_DIALECT}, columns = {{{types}}}, auto_detect = false,
                new_line = '\\n', nullstr = chr(1), parallel = false, hive_partitioning = false
            )
        )
        where case
            when c{width - 1} > ' ~' and c{width} is null then true
            when trim(concat({", ".join(cells)}), ' ' || chr(9) || chr(26)) = '' then false
            when c{width - 1} is not null and {spare} = '' then true
            else error('ragged record ' || record)
        end"""


def _ends_in_open_quote(last: Cells, delimiter: str, width: int) -> bool:
    """DuckDB lets the end of the file close a quote, so the last cell may hold further rows."""
    if last.codes is None or last.codes[-1] < 0:
        return False
    _, newline, tail = last.texts[last.codes[-1]].rpartition("\n")
    return bool(newline) and tail.count(delimiter) >= width - 1


def _names(layout: Layout, declared: DataSettings, origin: str) -> list[str]:
    if layout.header is not None:
        return [name or numbered(index) for index, name in enumerate(layout.header)]
    if declared.columns is None:
        return [numbered(index) for index in range(layout.width)]
    if len(declared.columns) != layout.width:
        raise InputError(
            f"{origin} has {layout.width} columns, but data.columns names {len(declared.columns)}"
        )
    return list(declared.columns)


def _ragged(origin: str, place: str, layout: Layout) -> InputError:
    return InputError(
        f"{origin}, {place}: the row does not have the table's {layout.width} cells, or leaves "
        "a quote open; mend it, or set data.delimiter or data.skip if the table was misread"
    )


def _unreadable(error: Exception, origin: str, above: int, layout: Layout) -> InputError:
    message = str(error)
    if not (line := re.search(r"CSV Error on Line: (\d+)", message)):
        return InputError(f"{origin} is not a readable table: {message.splitlines()[0]}")
    place = f"line {above + int(line[1])}"
    if "Expected Number of Columns" in message:
        return _ragged(origin, place, layout)
    cause = "the row is too long" if "Maximum line size" in message else "a quote is out of place"
    return InputError(f"{origin}, {place}: {cause}")
