"""`phalanx advise`."""

import dataclasses
import json
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from phalanx.cli.arguments import ExperimentArguments, read_arguments

if TYPE_CHECKING:
    from phalanx.experiment.advice import Advice, Promise
    from phalanx.theory.constants import Constants


def advise(
    arguments: ExperimentArguments = None,
    target: Annotated[
        float, typer.Option(metavar="E", help="The error that round counts aim for.")
    ] = 1e-6,
    as_json: Annotated[bool, typer.Option("--json", help="Print the numbers as JSON.")] = False,
) -> None:
    """Say what a set-up tolerates, what it costs, and which step sizes the theory allows."""
    table = read_arguments(arguments)

    from phalanx.experiment import advice

    found = advice.advise(table, target=target)
    if as_json:
        typer.echo(json.dumps(dataclasses.asdict(found), indent=2))
        return
    for line in (*_set_up(found), *_constants(found), *_theorems(found)):
        indent = " " * (len(line) - len(line.lstrip()))
        typer.echo(textwrap.fill(line, 96, subsequent_indent=indent, break_on_hyphens=False))


def _set_up(advice: "Advice") -> Iterator[str]:
    yield advice.guarantee
    if advice.most_tolerated:
        yield (
            f"The largest safe bucket size is {advice.largest_bucket}. Without bucketing, this "
            f"rule could tolerate up to {advice.most_tolerated} Byzantine."
        )
    total = (advice.bytes_up + advice.bytes_down) * advice.rounds
    yield (
        f"In a typical round the parties send {_size(advice.bytes_up)} and receive "
        f"{_size(advice.bytes_down)}; {advice.rounds:,} rounds move about {_size(total)}."
    )
    theory = "" if advice.theory_lr is None else f'; lr = "theory" gives {advice.theory_lr:.3g}'
    yield f"The step size is {advice.lr:.3g}{theory}."


def _constants(advice: "Advice") -> Iterator[str]:
    known = advice.constants
    if known is None:
        return
    yield ""
    yield (
        "Constants, computed from the data as bounds"
        if known.exact
        else "Constants, ESTIMATED near the starting model; they are not bounds"
    )
    rows = {
        "smoothness L": known.smoothness,
        "largest smoothness of a row": known.largest_smoothness,
        "global Hessian variance Lg^2": known.global_variance,
        "local Hessian variance Ll^2": known.local_variance,
        "heterogeneity zeta^2, anywhere": known.heterogeneity,
        "heterogeneity zeta^2, as seen": advice.heterogeneity_seen,
        "strong convexity mu": known.convexity or None,
        "aggregator's c * delta": advice.c_delta,
        "compressor's omega": advice.omega,
        "chance p of a full round": advice.p,
    }
    for name, value in rows.items():
        yield f"  {name:<34}{'not known' if value is None else format(value, '.4g')}"


def _theorems(advice: "Advice") -> Iterator[str]:
    yield ""
    if advice.nonconvex is None or advice.constants is None:
        yield f"Byz-VR-MARINA's theorems do not apply: {advice.obstacle}."
        return
    yield "What Byz-VR-MARINA's theorems promise here, against any attack that is tolerated"
    subject = 'the squared gradient norm of the drawn iterate (output = "drawn")'
    yield f"  Non-convex: {_promise(advice.nonconvex, subject, advice.target)}"
    if advice.linear_rate is None:
        yield f"  Linear rate: none, for lack of a known mu{_way_to_mu(advice.constants)}."
    else:
        yield f"  Linear rate: {_promise(advice.linear_rate, 'f - f*', advice.target)}"
    if advice.nonconvex.floor:
        seen = "" if advice.constants.heterogeneity else ", which is only estimated here"
        yield f"  The floors come from the differences between the parties' data{seen}."
    yield "  These are worst cases: the step sizes are a safe lower end for a sweep."


def _promise(promise: "Promise", subject: str, target: float) -> str:
    goal = (
        f"within {target:g} of a floor of {promise.floor:.3g}"
        if promise.floor
        else f"below {target:g}"
    )
    return (
        f"at step size {promise.lr:.3g}, {subject} is expected to be {goal} after "
        f"{promise.rounds:,} rounds, with {_size(promise.bytes_up)} sent and "
        f"{_size(promise.bytes_down)} received."
    )


def _way_to_mu(constants: "Constants") -> str:
    return "; objective.l2 above 0 with model.bias = false gives one" if constants.exact else ""


def _size(count: float) -> str:
    from rich.filesize import decimal

    return decimal(round(count))
