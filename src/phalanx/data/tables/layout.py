"""Which of a file's first rows are a title, which is the header, and where the rows begin."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from phalanx.core.errors import InputError
from phalanx.data.claims import commonest
from phalanx.data.names import fold, tidy
from phalanx.data.settings import DataSettings
from phalanx.data.tables.notation import Notation, resembles_number

Row = Sequence[str]

_EVIDENCE = 50
"""How many rows below a possible header are compared with it."""


@dataclass(frozen=True)
class Layout:
    """The shape of a table whose cells are all text."""

    start: int
    """The position of the first row of values."""
    width: int
    header: Row | None


def find_layout(rows: Sequence[Row], declared: DataSettings, origin: str) -> Layout:
    """The layout that the first `rows` of a file show. No row of values counts as a title."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    used = [index for index, count in enumerate(filled) if count]
    if not used:
        raise InputError(f"{origin} holds no rows")
    notation = Notation.of(declared)
    top = used[0]
    if declared.skip is None:
        usual = sorted(filled[index] for index in used)[3 * len(used) // 4]
        # A header is as full as the rows below it, though row numbers may go without a name.
        top = next(i for i in used if filled[i] + (not rows[i][0].strip()) >= usual)
    header = declared.header
    if header is None:
        below = [rows[index] for index in used if index > top]
        header = _is_header(rows[top], below, declared, notation, origin)
    if header:
        return Layout(top + 1, _extent(rows[top]), list(map(tidy, rows[top])))
    titles = (filled[i] == 1 and _sort(rows[i][0], notation) == "text" for i in used if i < top)
    start = used[next((n for n, title in enumerate(titles) if not title), used.index(top))]
    body = [rows[index] for index in used if index >= start]
    length = commonest(map(len, body))
    extent = max(_extent(row) for row in body if len(row) == length)
    named = len(declared.columns or ())
    return Layout(start, named if extent <= named <= length else length, None)


def _is_header(
    row: Row, below: Sequence[Row], declared: DataSettings, notation: Notation, origin: str
) -> bool:
    cells = [fold(cell) for cell in row[: _extent(row)]]
    sorts = [_sort(cell, notation) for cell in cells]
    columns = [[other[i] for other in below if i < len(other)] for i in range(len(cells))]
    texts = [index for index, sort in enumerate(sorts) if sort == "text"]
    names = sum(_mostly_numbers(columns[index][:_EVIDENCE], notation) for index in texts)
    numbers = sorts.count("number")
    counting = len(cells) > 2 and cells == [str(index) for index in range(len(cells))]
    if names > numbers or (isinstance(declared.label, str) and fold(declared.label) in cells):
        return True
    if names or counting:
        raise InputError(
            f"{origin}: cannot tell whether the row that begins {', '.join(row[:4])[:60]!r} names "
            "the columns; set data.header to true or false"
        )
    if numbers:
        return False
    return 2 * sum(cells[index] in map(fold, columns[index]) for index in texts) <= len(texts)


def _mostly_numbers(cells: Row, notation: Notation) -> bool:
    sorts = [_sort(cell, notation) for cell in cells]
    return sorts.count("number") > sorts.count("text")


def _sort(cell: str, notation: Notation) -> str:
    if (number := notation.number(cell)) is not None:
        return "missing" if math.isnan(number) else "number"
    return "number" if resembles_number(cell) else "text"


def _extent(row: Row) -> int:
    """The row's length without the empty cells at its end."""
    return max((index + 1 for index, cell in enumerate(row) if cell.strip()), default=0)
