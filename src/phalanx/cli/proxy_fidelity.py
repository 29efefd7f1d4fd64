"""Showing the result of `phalanx proxy check`."""

import io
from pathlib import Path

import typer

from phalanx.proxy.checking import Fidelity
from phalanx.proxy.files import write_file
from phalanx.proxy.privacy import Privacy


def show(fidelity: Fidelity) -> None:
    typer.echo("Keep this private: it describes the original.\n")
    _row("", "original", "proxy", "error")
    for name, pair in fidelity.measures.items():
        error = "" if pair.error is None else f"{pair.error:+.0%}"
        _row(name, f"{pair.original:.3g}", f"{pair.proxy:.3g}", error)
    if fidelity.noise_floor is None:
        typer.echo("The tensors are fake, so nothing ran: seconds are modelled.")
    else:
        typer.echo(
            f"Noise floor: a second copy of the original is {fidelity.noise_floor:+.0%} off."
        )
    if fidelity.mix.get("unseen", (0,))[0]:
        typer.echo("The original's FLOPs and bytes leave out the work that PyTorch does not see.")
    typer.echo(f"\nOperator mix: {fidelity.mix_error:.0%} of the work is in the wrong class.")
    for kind, pair in fidelity.mix.items():
        if max(pair) >= 0.005:
            _row(kind, f"{pair.original:.0%}", f"{pair.proxy:.0%}")
    if fidelity.curve:
        typer.echo("\nMean errors of trial releases, which spend nothing:")
        _row("epsilon", "mix", "FLOPs", "time")
        for epsilon, *errors in fidelity.curve:
            _row(f"{epsilon:g}", *(f"{error:.0%}" for error in errors if error is not None))


def _row(name: str, *cells: str) -> None:
    typer.echo(f"  {name:<22}" + "".join(f"{cell:>11}" for cell in cells))


def plot(fidelity: Fidelity, privacy: Privacy, path: Path) -> None:
    """Error against epsilon, with the noise floor and the checked release marked."""
    from phalanx.report.page import panel  # Matplotlib is slow to import

    label = f"epsilon at rho {privacy.rho:g} (smaller hides more)"
    figure, axes = panel(label, "mean absolute error (%)", (5.6, 3.6))
    epsilons, *series = zip(*fidelity.curve, strict=True)
    for name, errors in zip(("operator mix", "FLOPs", "step time"), series, strict=True):
        if None not in errors:
            axes.plot(epsilons, [100 * error for error in errors], marker="o", label=name)
    if fidelity.noise_floor is not None:
        axes.axhline(100 * abs(fidelity.noise_floor), c="grey", ls=":", label="timing noise floor")
    if privacy.mode == "private":
        axes.axvline(privacy.epsilon, c="grey", lw=0.8, label="this release")
    axes.set_xscale("log")
    axes.set_xticks(epsilons, [f"{epsilon:g}" for epsilon in epsilons])
    axes.minorticks_off()
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False)
    content = io.BytesIO()
    figure.savefig(content, format=path.suffix[1:], dpi=150)
    write_file(path, content.getvalue())
