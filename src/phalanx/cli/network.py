"""`phalanx provision`, `phalanx serve` and `phalanx join`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from phalanx.cli.arguments import ExperimentArguments, Resume, read_arguments
from phalanx.core.errors import InputError
from phalanx.experiment.file import overridden

_ROSTER = "authority/consortium.json"

IdentityFolder = Annotated[Path, typer.Option(metavar="DIR", help="This member's identity folder.")]


def _option(metavar: str, help: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(metavar=metavar, help=help, show_default=False)
    return option


def provision(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where identities are written.")],
    host: Annotated[
        str, _option("HOST,...", "The names or addresses by which parties reach the coordinator.")
    ] = "",
    parties: Annotated[str, _option("NAME,...", "Parties to make identities for.")] = "",
    request: Annotated[
        str, _option("NAME", "As a party: make a key to keep, and a signing request to send.")
    ] = "",
    sign: Annotated[list[Path] | None, _option("FILE", "Certify a party's request.")] = None,
    revoke: Annotated[str, _option("NAME,...", "Revoke these members' certificates.")] = "",
    days: Annotated[float, typer.Option(help="How long new certificates last.")] = 365,
) -> None:
    """Make a certificate authority and an identity folder for each member, or change them."""
    from phalanx.experiment.consortium import provision as provisioning
    from phalanx.runners.network.authority import REQUEST, fingerprint

    homes = provisioning.provision(
        folder,
        _listed(host),
        _listed(parties),
        request=request,
        sign=sign or [],
        revoke=_listed(revoke),
        days=days,
    )
    for name in _listed(revoke):
        typer.echo(f"Revoked {name}")
    for home in homes:
        typer.echo(f"Wrote {home}, for the key {fingerprint(home)}")
    if request:
        typer.echo(f"Send {homes[0] / REQUEST} to the authority; put what comes back beside it.")
    elif host:
        typer.echo(f"Give each member only its own folder. Keep {folder / 'authority'} offline.")
    else:
        typer.echo(f"If the coordinator is elsewhere, copy {folder / _ROSTER} to its identity.")


def serve(
    identity: IdentityFolder,
    listen: Annotated[str, _option("HOST:PORT", "Where to accept the parties.")],
    out: Annotated[Path, _option("DIR", "The run folder to write.")],
    arguments: ExperimentArguments = None,
    resume: Resume = False,
) -> None:
    """Coordinate an experiment among parties on other machines."""
    saved = out / "experiment.toml"
    table = read_arguments(arguments, saved if resume and saved.exists() else None)
    from phalanx.cli.watch import watch
    from phalanx.experiment.consortium.serve import Server
    from phalanx.experiment.folder import RunFolder
    from phalanx.experiment.training import Options

    _show_events()
    with Server(table, identity, listen, Options(RunFolder(out), resume)) as server:
        typer.echo(f"Listening on {server.address}")
        data = server.experiment.data
        if data.train or data.test or server.experiment.seed:
            typer.echo("Not used on a network: data.train, data.test and seed.")
        watch(server.prepare())
        for party in server.runner.details()["network"]["parties"]:
            faults = [f"{party[n]:,} {n}" for n in ("late", "missing", "malformed") if party[n]]
            if faults:
                typer.echo(f"Answers from {party['name']}: {', '.join(faults)}. See audit.jsonl.")


def join(
    address: Annotated[str, typer.Argument(metavar="HOST:PORT", help="The coordinator.")],
    identity: IdentityFolder,
    data: Annotated[str, _option("FILE", "This party's training rows.")],
    out: Annotated[Path | None, _option("DIR", "Where the model and checkpoints go.")] = None,
    test: Annotated[str | None, _option("FILE", "This party's test rows.")] = None,
    model: Annotated[
        str | None, _option("FILE.py:FUNCTION", "Your copy of the experiment's custom model.")
    ] = None,
    part: Annotated[
        list[str] | None, _option("SECTION=FILE.py:NAME", "Your copy of any other custom part.")
    ] = None,
    read: Annotated[
        list[str] | None, _option("KEY=VALUE", "How your files are read, such as encoding=cp1252.")
    ] = None,
    listen: Annotated[
        str | None, _option("HOST:PORT", "Where neighbours reach you in a serverless run.")
    ] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    max_epsilon: Annotated[
        float | None, _option("E", "Refuse runs that would take this data's spend above E.")
    ] = None,
    require_secure_aggregation: Annotated[
        bool, typer.Option("--require-secure-aggregation", help="Refuse runs that do not mask.")
    ] = False,
    ledger: Annotated[
        Path | None,
        _option("FILE", "The record of privacy spent. Default: in the identity folder."),
    ] = None,
    resume: Resume = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the file and print what would be sent.")
    ] = False,
) -> None:
    """Take part in a run with your own rows, which stay on this machine."""
    parts = {section: code for section, _, code in (text.partition("=") for text in part or [])}
    if model is not None:
        parts["model"] = model
    reading = overridden({}, read or [])
    if out is None and not dry_run:
        raise InputError("give --out DIR, the folder for the model and checkpoints")
    from phalanx.cli.watch import show_metrics
    from phalanx.experiment.consortium import disclosure
    from phalanx.experiment.consortium import join as joining
    from phalanx.experiment.consortium.contribution import Contribution
    from phalanx.privacy.terms import Terms

    if out is None or dry_run:
        terms = Terms(None, max_epsilon, require_secure_aggregation)
        contribution = Contribution(data, test, parts, device, reading, terms)
        typer.echo(disclosure.disclosure(address, identity, contribution))
        return
    _show_events()
    try:
        summary = joining.join(
            address,
            identity=identity,
            data=data,
            out=out,
            test=test,
            parts=parts,
            reading=reading,
            listen=listen,
            device=device,
            max_epsilon=max_epsilon,
            require_secure_aggregation=require_secure_aggregation,
            ledger=ledger,
            resume=resume,
        ).summary
    except KeyboardInterrupt:
        typer.echo("Interrupted. Run the same command with --resume to come back.", err=True)
        raise typer.Exit(130) from None
    typer.echo(f"{summary['rounds']:,} rounds")
    show_metrics(summary["final"])
    typer.echo(f"Model: {out / 'model.safetensors'}")


def _listed(text: str) -> list[str]:
    return [name for item in text.split(",") if (name := item.strip())]


class _Echo(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        typer.echo(record.getMessage(), err=True)


def _show_events() -> None:
    logger = logging.getLogger("phalanx.network")
    logger.handlers = [_Echo()]
    logger.setLevel(logging.INFO)
