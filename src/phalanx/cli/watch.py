"""Showing a run in the terminal."""

from dataclasses import replace

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from phalanx.experiment.training import Row, Training


def watch(training: Training) -> None:
    """Say what the run tolerates, train behind a progress bar, and print the outcome."""
    folder, console = training.options.folder, Console(stderr=True)
    assert folder is not None
    typer.echo(training.experiment.guarantee())
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    bar = Progress(
        *columns,
        TextColumn("{task.description}"),
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not console.is_terminal,
    )
    task = bar.add_task("", total=training.experiment.rounds)

    def show(round: int, row: Row) -> None:
        bar.update(
            task, completed=round, description=f"loss {row['loss']:.6g}" if "loss" in row else ""
        )

    training.options = replace(training.options, progress=show)
    try:
        with bar:
            summary = training.run().summary
    except KeyboardInterrupt:
        typer.echo(f"Interrupted. Continue with --resume --out {folder.path}", err=True)
        raise typer.Exit(130) from None
    if summary["status"] == "budget-spent":
        typer.echo("Stopped early: the privacy budget is spent.")
    typer.echo(f"{summary['rounds']:,} rounds in {summary['train_seconds']:.3g} s")
    show_metrics(summary["final"])
    typer.echo(f"Report: {folder.path / 'report.html'}")


def show_metrics(metrics: Row) -> None:
    for name, value in metrics.items():
        typer.echo(f"  {name:<26} {value:.10g}")
