"""`phalanx predict`."""

import csv
import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from phalanx.core.errors import InputError
from phalanx.core.spreadsheets import inert
from phalanx.experiment.file import overridden

_FIRST_COLUMN = "prediction"


def predict(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")],
    file: Annotated[str, typer.Argument(metavar="FILE", help="New rows; no label is needed.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[data.key=value ...]", help="How to read FILE, if it is unclear."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE.csv", help="The file to write. Default: standard output."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="FILE.py:FUNCTION", help="The model's code, if it is your own."),
    ] = None,
) -> None:
    """Apply a trained model to new rows, and write one line of CSV for each."""
    tables = overridden({}, overrides or [])
    reading = tables.pop("data", {})
    if tables or not isinstance(reading, dict):
        raise InputError("predict takes only keys of the [data] table, such as data.delimiter")
    if out is not None:
        _check_replaceable(out, Path(file))

    from phalanx.experiment.folder import RunFolder
    from phalanx.experiment.predictor import load

    columns = load(folder, model).table(file, **reading)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    labels, *numbers = (column.tolist() for column in columns.values())
    writer.writerows(zip(map(inert, labels), *numbers, strict=True))
    if out is None:
        sys.stdout.write(text.getvalue())
    else:
        RunFolder(out.parent).write(out.name, text.getvalue().encode())


def _check_replaceable(out: Path, source: Path) -> None:
    """Earlier predictions may be replaced, but nothing else."""
    if not out.parent.is_dir():
        raise InputError(f"cannot write {out}: there is no folder {out.parent}")
    if not out.exists():
        return
    if out.is_file() and out.resolve() != source.resolve():
        with out.open(encoding="utf-8-sig", errors="replace") as file:
            names = file.readline(100).strip().split(",")[:2]
        if names[0] == _FIRST_COLUMN and names[-1].lstrip('"').startswith(("predict", "probab")):
            return
    raise InputError(f"{out} already exists and does not hold predictions; choose another name")
