"""The `phalanx` command. Commands import heavy libraries only when they run."""

import gc
import sys

import typer

from phalanx.cli import advise, audit, listing, network, predict, proxy, run, sweep
from phalanx.core.errors import InputError, PhalanxError

app = typer.Typer(
    help="Train one model across parties who cannot pool their data or fully trust each other.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("run")(run.run)
app.command("sweep")(sweep.sweep)
app.command("report")(sweep.report)
app.command("predict")(predict.predict)
app.command("audit")(audit.audit)
app.command("advise")(advise.advise)
app.command("provision")(network.provision)
app.command("serve")(network.serve)
app.command("join")(network.join)
app.command("list")(listing.list_parts)
app.add_typer(proxy.app, name="proxy")


def main() -> None:
    """Exit with 2 for bad input and 1 for a failed run, each with one message."""
    # Importing PyTorch makes many lasting objects, which the collector would visit repeatedly.
    gc.set_threshold(100_000)
    try:
        app(prog_name="phalanx")
    except (PhalanxError, MemoryError) as error:
        typer.echo(f"error: {str(error) or 'out of memory'}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
