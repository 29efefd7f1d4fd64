"""`phalanx proxy`: release, emit, check, loss and calibrate."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from phalanx.core.errors import InputError
from phalanx.core.extras import require

if TYPE_CHECKING:
    from phalanx.proxy.ledger import Ledger
    from phalanx.proxy.privacy import Privacy
    from phalanx.proxy.profiles import Profile

app = typer.Typer(
    help="Give a hardware vendor a synthetic program that performs like a private step.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


def _option(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, show_default=False)


Name = Annotated[
    str,
    typer.Argument(
        metavar="FILE.py:FUNCTION",
        help="A function that returns a function that performs one step; or an experiment file.",
    ),
]
ReleaseFile = Annotated[Path, typer.Argument(metavar="RELEASE.json")]
Steps = Annotated[int | None, _option("How many steps to average. Default: 3.")]
Fake = Annotated[bool | None, _option("Capture shapes without values. Default: above 512 MiB.")]
Timed = Annotated[
    bool | None, _option("Measure work that PyTorch does not see. Default: if it is over a third.")
]
CostsFile = Annotated[Path | None, _option("A table from `calibrate`.", "TABLE.json")]
LedgerFolder = Annotated[
    Path | None, _option("Where releases are counted. Default: beside the workload.", "DIR")
]
Epsilon = Annotated[float | None, _option("Smaller hides more. Default: 1.")]
Rho = Annotated[float | None, _option("The share of work that epsilon covers. Default: 0.01.")]
ClassEpsilon = Annotated[
    list[str] | None, _option("One operator class's own epsilon; may be repeated.", "CLASS=E")
]
SizeNoise = Annotated[float | None, _option("Noise on ln(total cost). Default: 0.02.")]
SideNoise = Annotated[float | None, _option("Noise on ln(memory, messages). Default: 0.1.")]
Duration = Annotated[float | None, _option("Withhold all sizes, and take this long.", "SECONDS")]
Soft = Annotated[bool | None, _option("Split each call among the cells around it.")]


@app.command()
def release(
    context: typer.Context,
    workload: Name,
    out: Annotated[Path, _option("The release to write.", "RELEASE.json")],
    mode: Annotated[str | None, _option("private (default), coarse or exact.")] = None,
    epsilon: Epsilon = None,
    rho: Rho = None,
    class_epsilon: ClassEpsilon = None,
    size_noise: SizeNoise = None,
    side_noise: SideNoise = None,
    duration: Duration = None,
    soft: Soft = None,
    budget: Annotated[float | None, _option("Refuse to take the total epsilon past this.")] = None,
    ledger: LedgerFolder = None,
    steps: Steps = None,
    fake: Fake = None,
    timed: Timed = None,
    costs: CostsFile = None,
) -> None:
    """Capture a step, and write the one file that may be shared."""
    from phalanx.proxy import mechanism

    privacy, book = _privacy(context), _ledger(workload, ledger)
    book.check(privacy, out, budget)
    if privacy.mode == "private":
        require("proxy", "opendp")
    profile = _profile(workload, context)
    drawn = mechanism.release(profile, privacy)
    book.publish(drawn, out, budget)
    typer.echo(f"Wrote {out}.\n\n{drawn.statement}\n\nFor you alone:")
    for line in (*_blind_spots(profile), book.summary(privacy.rho)):
        typer.echo(f"  {line}")


@app.command()
def emit(
    release: ReleaseFile,
    target: Annotated[str, _option("torch, onnx, c or chakra.")],
    out: Annotated[Path, _option("The file to write; for chakra, the start of each.", "PATH")],
    parties: Annotated[int | None, _option("Parties in a chakra trace. Default: 2.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace old files.")] = False,
) -> None:
    """Write a release's program for one target. This reads nothing but the release."""
    from phalanx.proxy import targets
    from phalanx.proxy.releases import Release

    shared = Release.read(release)
    if out.exists() and out.samefile(release):
        raise InputError(f"{out} is the release itself; choose another name")
    if parties is not None and target != "chakra":
        raise InputError("--parties applies only to the chakra target")
    for path in targets.emit(shared, target, out, 2 if parties is None else parties, overwrite):
        typer.echo(f"Wrote {path}")


@app.command()
def check(
    context: typer.Context,
    workload: Name,
    release: ReleaseFile,
    plot: Annotated[Path, typer.Option(help="Fidelity against privacy: PNG, SVG or PDF.")] = Path(
        "proxy-check.png"
    ),
    curve: Annotated[bool, typer.Option(help="Try other epsilons, and plot them.")] = True,
    threads: Annotated[int, typer.Option(min=1, max=1024)] = 1,
    steps: Steps = None,
    fake: Fake = None,
    timed: Timed = None,
    costs: CostsFile = None,
) -> None:
    """Compare a proxy with its original. The result is private."""
    from phalanx.proxy.releases import Release

    shared = Release.read(release)
    if plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"{plot} should end in .png, .svg or .pdf")

    from phalanx.cli import proxy_fidelity, proxy_workload
    from phalanx.proxy import checking, timing
    from phalanx.proxy.costs import Costs

    loaded = proxy_workload.load_workload(workload, **_given(context, "steps", "fake", "timed"))
    with timing.threads(threads):
        fidelity = checking.check(loaded, shared, checking.EPSILONS * curve, Costs.read(costs))
    proxy_fidelity.show(fidelity)
    if curve:
        proxy_fidelity.plot(fidelity, shared.privacy, plot)
        typer.echo(f"Plot: {plot}")


@app.command()
def loss(
    context: typer.Context,
    workload: Name,
    alternative: Annotated[str, typer.Argument(help="Another workload, named in the same way.")],
    epsilon: Epsilon = None,
    rho: Rho = None,
    class_epsilon: ClassEpsilon = None,
    size_noise: SizeNoise = None,
    side_noise: SideNoise = None,
    duration: Duration = None,
    soft: Soft = None,
    ledger: LedgerFolder = None,
    steps: Steps = None,
    fake: Fake = None,
    timed: Timed = None,
    costs: CostsFile = None,
) -> None:
    """Say how well a release would tell a workload from an alternative. This spends nothing."""
    from phalanx.proxy.mechanism import privacy_loss

    privacy, spent = _privacy(context), _ledger(workload, ledger).spent()
    pair = _profile(workload, context), _profile(alternative, context)
    terms = privacy_loss(*pair, privacy)
    typer.echo(f"One release: {_odds(sum(terms.values()))}")
    for name, term in terms.items():
        typer.echo(f"  {name:<12}{term:.3g}")
    if spent:
        total = sum(sum(privacy_loss(*pair, each).values()) for each in spent)
        typer.echo(f"The {len(spent)} already made: {_odds(total)}")


@app.command()
def calibrate(
    out: Annotated[Path, _option("The cost table to write.", "TABLE.json")],
    effort: Annotated[float, typer.Option(min=0.01, max=10, help="1 takes half a minute.")] = 1.0,
) -> None:
    """Measure what each public operator costs on this machine, for use with --costs."""
    if out.exists():
        raise InputError(f"{out} already exists; choose another name")

    from phalanx.proxy import calibration

    costs = calibration.calibrate(effort)
    costs.write(out)
    errors = sorted(fit.error for fit in costs.fits.values())
    typer.echo(
        f"Wrote {out}. The median error on a left-out shape is {errors[len(errors) // 2]:.0%} "
        f"for the middle operator and {errors[-1]:.0%} for the worst."
    )


def _given(context: typer.Context, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := context.params.get(name)) not in (None, ())}


def _privacy(context: typer.Context) -> "Privacy":
    from phalanx.proxy.privacy import Privacy

    given = _given(context, *Privacy.model_fields)
    if pairs := given.pop("class_epsilon", ()):
        if not all("=" in pair for pair in pairs):
            raise InputError("--class-epsilon takes CLASS=EPSILON, such as attention=0.25")
        given["class_epsilon"] = dict(pair.split("=", 1) for pair in pairs)
    return Privacy(**given)


def _ledger(workload: str, folder: Path | None) -> "Ledger":
    from phalanx.proxy.ledger import Ledger

    return Ledger(folder or Path(workload).parent / ".proxy-ledger", Path(workload).name)


def _profile(workload: str, context: typer.Context) -> "Profile":
    from phalanx.cli.proxy_workload import load_workload
    from phalanx.proxy.costs import Costs

    table = context.params["costs"]
    costs = Costs.read(None if table is None else Path(table))
    return load_workload(workload, **_given(context, "steps", "fake", "timed")).profile(costs)


def _blind_spots(profile: "Profile") -> list[str]:
    from phalanx.proxy.profiles import UNSEEN

    names = ", ".join(sorted(profile.unknown, key=profile.unknown.__getitem__, reverse=True))
    share = sum(profile.unknown.values()) / profile.seconds
    lines = [f"Unknown operators, in the generic class: {share:.1%} of the cost. {names}".strip()]
    if UNSEEN in profile.work:
        lines.append(
            f"Work that PyTorch does not see: {profile.work[UNSEEN] / profile.seconds:.0%} of the "
            "cost. It was timed before noise was added. The proxy fills that time with a "
            "one-thread loop, which matches its length and not its behaviour."
        )
    return lines


def _odds(loss: float) -> str:
    best = 1 / (1 + math.exp(-loss))
    verdict = (
        "assume that a vendor can tell which of the two you ran"
        if best > 0.99
        else f"a vendor who thinks both equally likely guesses right at most {best:.0%} of the time"
    )
    return f"L = {loss:.3g}; {verdict}."
