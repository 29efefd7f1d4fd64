"""Arguments that several commands share."""

import time
from itertools import count
from pathlib import Path
from typing import Annotated

import typer

from phalanx.experiment.file import Table, read_experiment

ExperimentArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[EXPERIMENT.toml] [key=value ...]",
        help="An experiment file, and settings that override it.",
        show_default=False,
    ),
]
Out = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The folder to write. Default: a new one in runs/."),
]
Resume = Annotated[bool, typer.Option("--resume", help="Continue the run in the --out folder.")]


def read_arguments(arguments: list[str] | None, fallback: Path | None = None) -> Table:
    """The tables that a file and overrides give. Without a file, `fallback` is read."""
    first, *rest = arguments or [""]
    if first and ("=" not in first or Path(first).is_file()):
        return read_experiment(Path(first), rest)
    return read_experiment(fallback, arguments or [])


def fresh_folder() -> Path:
    """A name under `runs/` that nothing has used."""
    stamp = time.strftime("%Y%m%d-%H%M%S")
    names = (stamp if number == 1 else f"{stamp}-{number}" for number in count(1))
    return next(path for name in names if not (path := Path("runs", name)).exists())
