"""`phalanx audit`."""

import math
from typing import Annotated

import typer

from phalanx.cli.arguments import ExperimentArguments, Out, fresh_folder
from phalanx.cli.sweep import Jobs, Metric, read_grids, report, run_with_progress
from phalanx.core.errors import InputError, RunError


def audit(
    arguments: ExperimentArguments = None,
    out: Out = None,
    jobs: Jobs = None,
    metric: Metric = None,
    seeds: Annotated[int, typer.Option(metavar="N", help="Runs of each attack.")] = 1,
) -> None:
    """Run every attack against one configuration, and name the worst."""
    from phalanx.experiment.sweeps.audit import audit_cells, ranked
    from phalanx.experiment.sweeps.run import workers_for
    from phalanx.report.cells import choose_metric, read_sweep
    from phalanx.report.comparison import metric_title

    hire, out = workers_for(jobs), out or fresh_folder()
    failed = run_with_progress(audit_cells(read_grids(arguments), seeds), out, hire)
    report(out, metric)
    runs = read_sweep(out)
    metric = choose_metric(runs, metric)
    findings, title = ranked(runs, metric), metric_title(metric)
    typer.echo(f"Final {title}, the most harmful attack first")
    for attack, mean, spread in findings:
        value = "diverged" if math.isnan(mean) else f"{mean:.6g}"
        typer.echo(f"  {attack:<23} {value}" + ("" if math.isnan(spread) else f" +- {spread:.2g}"))
    if failed:
        raise RunError(f"{failed} run(s) failed, so the worst attack is not known")
    attacks = [finding for finding in findings if finding.attack != "none"]
    if not attacks:
        raise InputError("no attack can meet this configuration")
    worst = attacks[0]
    if worst.mean == findings[-1].mean:
        typer.echo(f"No attack changed the final {title}.")
    else:
        typer.echo(f"The worst attack is {worst.attack}, by the final {title}.")
