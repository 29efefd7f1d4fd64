"""Arguments that several commands share."""

import time
from itertools import count
from pathlib import Path
from typing import Annotated

import typer

from phalanx.core.code import references_in
from phalanx.core.errors import InputError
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
Ray = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Work on the Ray cluster at HOST:PORT, or at auto."),
]
Resume = Annotated[bool, typer.Option("--resume", help="Continue the run in the --out folder.")]


def read_arguments(arguments: list[str] | None, fallback: Path | None = None) -> Table:
    """The tables that a file and overrides give. Without a file, `fallback` is read.

    The user did not name `fallback`, so it may not name code.
    """
    first, *rest = arguments or [""]
    if first and ("=" not in first or Path(first).is_file()):
        return read_experiment(Path(first), rest)
    if fallback is not None and (code := references_in(read_experiment(fallback))):
        raise InputError(
            f"this run imports {min(code)}; to allow that, name its experiment file: "
            f"phalanx run {fallback} --resume --out {fallback.parent}"
        )
    return read_experiment(fallback, arguments or [])


def fresh_folder() -> Path:
    """A name under `runs/` that nothing has used."""
    stamp = time.strftime("%Y%m%d-%H%M%S")
    names = (stamp if number == 1 else f"{stamp}-{number}" for number in count(1))
    return next(path for name in names if not (path := Path("runs", name)).exists())
