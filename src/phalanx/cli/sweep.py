"""`phalanx sweep` and `phalanx report`."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from phalanx.cli.arguments import ExperimentArguments, Out, Ray, fresh_folder
from phalanx.core.errors import RunError
from phalanx.experiment.file import Table, read_experiment

if TYPE_CHECKING:
    from phalanx.experiment.sweeps.grid import Cell
    from phalanx.experiment.sweeps.workers import Workers

Jobs = Annotated[
    int | None, typer.Option(metavar="N", help="Runs at a time. Default: one for each core.")
]
Metric = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="What to compare: gap, or a column of metrics.csv. Default: test_accuracy, else "
        "gap, else loss.",
    ),
]


def sweep(
    arguments: ExperimentArguments = None,
    out: Out = None,
    jobs: Jobs = None,
    ray: Ray = None,
    metric: Metric = None,
) -> None:
    """Run every cell of the [sweep] grids. Repeat it with the same --out to continue."""
    from phalanx.experiment.sweeps.grid import cells_of
    from phalanx.experiment.sweeps.run import workers_for

    hire, out = workers_for(jobs, ray), out or fresh_folder()
    failed = run_with_progress(cells_of(read_grids(arguments)), out, hire)
    report(out, metric)
    if failed:
        raise RunError(f"{failed} run(s) failed; the same command with --out {out} retries them")


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A sweep's or a run's folder.")],
    metric: Metric = None,
) -> None:
    """Write report.html for a run or a sweep; for a sweep, also tables and PDF figures."""
    from phalanx.experiment.reports import write_report

    typer.echo(f"Report: {write_report(folder, metric)}")


def read_grids(arguments: list[str] | None) -> Table:
    """The tables that a file and overrides give, where overrides may add to the grids."""
    from phalanx.experiment.sweeps.grid import with_overrides

    first, *rest = arguments or [""]
    if first and ("=" not in first or Path(first).is_file()):
        return with_overrides(read_experiment(Path(first)), rest)
    return with_overrides({}, arguments or [])


def run_with_progress(cells: Sequence["Cell"], out: Path, hire: Callable[[int], "Workers"]) -> int:
    """Run the cells behind a progress bar, and say how many failed."""
    from rich.console import Console
    from rich.progress import track

    from phalanx.experiment.sweeps.run import run_cells

    console = Console(stderr=True)
    typer.echo(f"Sweeping {len(cells):,} runs into {out}")
    counts: Counter[str] = Counter()
    try:
        with closing(run_cells(cells, out, hire)) as outcomes:
            hidden = not console.is_terminal
            for outcome in track(
                outcomes, "", len(cells), console=console, transient=True, disable=hidden
            ):
                counts["already done" if outcome.skipped else outcome.status] += 1
                if outcome.status == "failed":
                    typer.echo(f"failed: {outcome.cell}: {outcome.message}", err=True)
    except KeyboardInterrupt:
        typer.echo(f"Interrupted. Continue with the same command and --out {out}", err=True)
        raise typer.Exit(130) from None
    typer.echo(", ".join(f"{count:,} {status}" for status, count in counts.items()))
    return counts["failed"]
