"""`phalanx list`."""

import textwrap
from typing import Annotated

import typer

from phalanx.core.errors import InputError, suggestion


def list_parts(
    family: Annotated[
        str | None,
        typer.Argument(help="methods, aggregators, attacks, compressors, objectives or models."),
    ] = None,
) -> None:
    """List the built-in parts; for one family, with their settings."""
    from phalanx.experiment.catalogue import FAMILIES, keys_of, summary_of

    if family is not None and family not in FAMILIES:
        raise InputError(f"unknown family {family!r}: {suggestion(family, FAMILIES)}")
    for title in FAMILIES if family is None else [family]:
        base = FAMILIES[title]
        typer.secho(title, bold=True)
        shared = keys_of(base)
        for name, member in base.members().items():
            _entry(f"  {name}", summary_of(member))
            for key in keys_of(member) if family else []:
                if key not in shared:
                    _entry(f"      {key.assignment}", key.meaning)
        if family and shared:
            typer.echo("  all of them take")
            for key in shared:
                _entry(f"      {key.assignment}", key.meaning)


def _entry(term: str, text: str) -> None:
    lead = f"{term}  ".ljust(32)
    typer.echo(
        textwrap.fill(text or " ", 100, initial_indent=lead, subsequent_indent=" " * 32) or term
    )
