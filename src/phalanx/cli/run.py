"""`phalanx run`."""

from typing import Annotated

import typer

from phalanx.cli.arguments import (
    ExperimentArguments,
    Out,
    Ray,
    Resume,
    fresh_folder,
    read_arguments,
)
from phalanx.core.errors import InputError

Jobs = Annotated[
    int | None,
    typer.Option(
        metavar="N", help="With --ray: the most workers. Default: one for each free core."
    ),
]


def run(
    arguments: ExperimentArguments = None,
    out: Out = None,
    resume: Resume = False,
    ray: Ray = None,
    jobs: Jobs = None,
) -> None:
    """Train one experiment and write its run folder."""
    if jobs is not None and ray is None:
        raise InputError("--jobs counts Ray workers, so it needs --ray ADDRESS")
    saved = out / "experiment.toml" if resume and out else None
    table = read_arguments(arguments, saved if saved and saved.exists() else None)

    from phalanx.cli.watch import watch
    from phalanx.experiment.simulate import options_for, prepare, with_data
    from phalanx.runners.cluster.connection import joined

    options = options_for(out if out or resume else fresh_folder(), resume)
    with joined(ray, jobs) as cluster:
        training = prepare(*with_data(table), options, cluster)
        if (schema := training.agreement.schema).columns:
            typer.echo(schema.describe())
        watch(training)
