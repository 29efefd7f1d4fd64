"""`phalanx run`."""

import typer

from phalanx.cli.arguments import ExperimentArguments, Out, Resume, fresh_folder, read_arguments


def run(arguments: ExperimentArguments = None, out: Out = None, resume: Resume = False) -> None:
    """Train one experiment and write its run folder."""
    saved = out / "experiment.toml" if resume and out else None
    table = read_arguments(arguments, saved if saved and saved.exists() else None)

    from phalanx.cli.watch import watch
    from phalanx.experiment.simulate import options_for, prepare, with_data

    options = options_for(out if out or resume else fresh_folder(), resume)
    training = prepare(*with_data(table), options)
    if (schema := training.agreement.schema).columns:
        typer.echo(schema.describe())
    watch(training)
