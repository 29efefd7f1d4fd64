"""Excel workbooks. A sheet is read as the CSV file that it would be saved as."""

import csv
import io
import warnings
from pathlib import Path

import pandas

from phalanx.core.errors import InputError, suggestion
from phalanx.data.files import read_bytes
from phalanx.data.settings import DataSettings
from phalanx.data.tables.cells import Sheet
from phalanx.data.tables.delimited import parse


def read_workbook(path: Path, declared: DataSettings) -> Sheet:
    """The one sheet that holds rows, or the one that `data.sheet` names."""
    content = io.BytesIO(read_bytes(path))
    try:
        # openpyxl warns about styles and other features that do not bear on values.
        with warnings.catch_warnings(action="ignore"):
            sheets = pandas.read_excel(
                content, None, header=None, dtype=object, na_filter=False, engine="openpyxl"
            )
    except Exception as error:
        raise InputError(f"{path} is not a readable xlsx file: {error}") from None
    if declared.sheet is not None and declared.sheet not in sheets:
        raise InputError(
            f"{path} has no sheet {declared.sheet!r}: {suggestion(declared.sheet, sheets)}"
        )
    names = [declared.sheet] if declared.sheet else [n for n in sheets if not sheets[n].empty]
    if len(names) > 1:
        raise InputError(f"{path} has several sheets; set data.sheet to one of {names}")
    # pandas reads a formula's error as NaN, and nothing else when it does not filter.
    rows = sheets[names[0]].fillna("#ERROR").to_numpy().tolist() if names else []
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL).writerows(rows)
    # Line ends inside cells would put lines and rows out of step.
    lines = io.StringIO(text.getvalue().replace("\r", ""))
    return parse(
        lines,
        declared.replace(delimiter=",", decimal=declared.decimal and "."),
        str(path),
        lambda record, _, above: f"row {above + record + 1}",
    )
