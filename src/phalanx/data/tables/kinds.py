"""Whether a column holds numbers, categories or identifiers. None is retyped silently."""

import re

import numpy as np

from phalanx.core.errors import InputError
from phalanx.data.names import label_key
from phalanx.data.summary import Kind
from phalanx.data.tables.cells import Sheet, numbered
from phalanx.data.tables.notation import resembles_number
from phalanx.kernels.jit import Array

_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?id|unnamed: 0)|.*[a-z]I[dD]")
_SAMPLE = 1000


def kind_of(sheet: Sheet, position: int) -> Kind:
    """What the column's cells show. A few texts among numbers are a fault, not categories."""
    cells = sheet.columns[position]
    numbers = np.empty(0) if cells.numbers is None else cells.numbers
    if cells.codes is None:
        if not len(numbers):
            return "empty"
        name = sheet.names[position]
        named = _IDENTIFIER.fullmatch(name) or (sheet.headed and name == numbered(0))
        return "identifier" if named and _are_serial(numbers) else "numeric"
    if all(label_key(text) in (0, 1) for text in cells.texts):
        return "numeric"
    sample = cells.texts[:_SAMPLE]
    numbers = numbers[~np.isnan(numbers)]
    if (
        len(numbers) >= np.count_nonzero(cells.codes >= 0)
        or len(np.unique(numbers)) > len(cells.texts)
        or 2 * sum(map(resembles_number, sample)) > len(sample)
    ):
        numbers_of(sheet, position)
    return "categorical"


def numbers_of(sheet: Sheet, position: int) -> Array:
    """The column as numbers, with NaN for missing ones. True and false are 1 and 0."""
    cells = sheet.columns[position]
    numbers = np.broadcast_to(np.nan, sheet.length) if cells.numbers is None else cells.numbers
    if cells.codes is None:
        return numbers
    keys = [label_key(text) for text in cells.texts]
    truths = np.array([*(key if key in (0, 1) else np.inf for key in keys), np.nan])[cells.codes]
    if (wrong := np.isinf(truths)).any():
        row = int(wrong.argmax())
        raise not_a_number(cells.texts[cells.codes[row]], sheet.place(row, position))
    return np.where(cells.codes < 0, numbers, truths)


def not_a_number(text: str, place: str) -> InputError:
    if re.fullmatch(r"[+-]?[\d.,]*[.,]\d+", text):
        advice = 'set data.decimal to "." or ","'
    else:
        advice = "mend it, add it to data.missing"
    return InputError(
        f"{place}: cannot read {text[:60]!r} as a number; {advice}, or list the column in "
        "data.categorical or data.ignore"
    )


def _are_serial(numbers: Array) -> bool:
    return not (numbers % 1).any() and len(np.unique(numbers)) == len(numbers)
