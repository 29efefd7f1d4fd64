"""Writing the report of a folder that already holds its runs."""

from os import PathLike
from pathlib import Path

from phalanx.core.errors import InputError
from phalanx.experiment.folder import RunFolder
from phalanx.report.cells import MANIFEST, read_sweep


def write_report(folder: str | PathLike[str], metric: str | None = None) -> Path:
    """Write `report.html` for a run or a sweep, and return its path.

    A sweep also gets `runs.csv`, `best.csv` and `figures/*.pdf`, which compare `metric`.
    """
    # Matplotlib is slow to import.
    from phalanx.report.run import render_run
    from phalanx.report.sweep import sweep_files

    path = Path(folder)
    if (path / MANIFEST).exists():
        files = sweep_files(path.resolve().name, read_sweep(path), metric)
        try:
            (path / "figures").mkdir(exist_ok=True)
            for stale in (path / "figures").glob("sweep-*.pdf"):
                stale.unlink()
        except OSError as error:
            raise InputError(f"cannot write to {path / 'figures'}: {error.strerror}") from None
    elif not (path / "experiment.toml").exists():
        raise InputError(f"{path} is neither a run folder nor a sweep's folder")
    elif metric is not None:
        raise InputError("--metric applies to sweeps; a run's report shows all its metrics")
    else:
        files = {"report.html": render_run(path).encode()}
    for name, content in files.items():
        RunFolder((path / name).parent).write(Path(name).name, content)
    return path / "report.html"
