"""Running every cell of a grid into one folder."""

import json
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import filelock

from phalanx.core.errors import InputError
from phalanx.experiment.file import table_of
from phalanx.experiment.folder import FORMAT_VERSION, RunFolder
from phalanx.experiment.sweeps.cell import forget_data, rehearse_cell, run_cell
from phalanx.experiment.sweeps.cluster import RayWorkers
from phalanx.experiment.sweeps.grid import Cell, cells_of, flatten, impossible, with_overrides
from phalanx.experiment.sweeps.workers import Workers, local_workers
from phalanx.report.cells import FAILURE, MANIFEST
from phalanx.runners.cluster.connection import Cluster

_LOCK = ".lock"
# Set-up succeeds or fails whatever these are, so one cell rehearses for many.
_NOT_IN_SET_UP = ("seed", "rounds", "eval_every", "attack.", "aggregator.", "method.lr")


@dataclass(frozen=True)
class Outcome:
    """How one cell ended."""

    cell: Cell
    status: str
    """`finished`, `diverged` or `failed`."""
    message: str = ""
    skipped: bool = False
    """Whether an earlier sweep had already run it."""


def sweep(
    experiment: str | PathLike[str] | Mapping[str, Any],
    overrides: Sequence[str] = (),
    *,
    out: str | PathLike[str],
    jobs: int | None = None,
    ray: str | Cluster | None = None,
) -> list[Outcome]:
    """Run the grids of an experiment file, or of the same tables given as a dictionary.

    Each cell becomes a run folder in `out`; those that are already there are skipped. Unless
    `jobs` is 1, workers import the calling script, so guard it with `if __name__ == "__main__"`.
    With `ray`, the cells run on the Ray cluster at that address.

    Raises:
        InputError: Before anything runs, if some cell cannot work.
    """
    cells = cells_of(with_overrides(table_of(experiment), overrides))
    outcomes = {o.cell.name: o for o in run_cells(cells, Path(out), workers_for(jobs, ray))}
    return [outcomes[cell.name] for cell in cells]


def workers_for(jobs: int | None, ray: str | Cluster | None = None) -> Callable[[int], Workers]:
    """Workers for `run_cells`, here or on a cluster: `jobs` of them, or one for each core."""
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs = {jobs} is not valid: expected at least 1")
    return lambda tasks: local_workers(jobs, tasks) if ray is None else RayWorkers(ray, jobs)


def run_cells(
    cells: Sequence[Cell], out: Path, hire: Callable[[int], Workers]
) -> Generator[Outcome, None, None]:
    """Yield each cell's outcome as it becomes known. `hire` gets the number of cells to run."""
    _check_folder(out)
    done = {cell.name: outcome for cell in cells if (outcome := _earlier(cell, out))}
    # Long runs go first, so that the workers finish together.
    pending = sorted((c for c in cells if c.name not in done), key=_length, reverse=True)
    try:
        with closing(hire(len(pending))) as workers:
            _rehearse(pending, workers)
            with _claimed(out, cells):
                yield from done.values()
                yield from _run(pending, out, workers)
    finally:
        forget_data()


def _check_folder(out: Path) -> None:
    if (out / MANIFEST).exists() or not out.exists():
        return
    if not out.is_dir() or any(not path.name.startswith(".") for path in out.iterdir()):
        raise InputError(f"{out} already holds something other than a sweep; choose another folder")


def _earlier(cell: Cell, out: Path) -> Outcome | None:
    try:
        summary = json.loads((out / cell.name / "summary.json").read_bytes())
        if summary["status"] in ("finished", "diverged"):
            return Outcome(cell, summary["status"], summary.get("message", ""), skipped=True)
    except (OSError, ValueError, LookupError, TypeError):
        pass
    return None


def _length(cell: Cell) -> float:
    return float(cell.table.get("rounds", 0))


def _rehearse(cells: Sequence[Cell], workers: Workers) -> None:
    """Find what only the data can refuse, such as a missing file or too few rows."""
    kinds: dict[str, Cell] = {}
    for cell in cells:
        flat = flatten(cell.table)
        ignored = () if "data.party" in flat else _NOT_IN_SET_UP
        kept = {key: value for key, value in flat.items() if not key.startswith(ignored)}
        lr, attackers = flat.get("method.lr"), ("attack" in cell.table, flat.get("attack.count"))
        rule = cell.table.get("aggregator") if lr == "theory" else None
        kind = kept, lr if isinstance(lr, str) else None, rule, attackers
        kinds.setdefault(json.dumps(kind, default=str), cell)
    sample = list(kinds.values())
    for index, result in workers.map(rehearse_cell, [{"table": cell.table} for cell in sample]):
        if result["status"] == "impossible":
            raise impossible(sample[index], result["message"])


@contextmanager
def _claimed(out: Path, cells: Sequence[Cell]) -> Iterator[None]:
    """Hold the folder against other sweeps, and list the cells in it."""
    lock = filelock.FileLock(out / _LOCK, blocking=False)
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"another sweep is running in {out}") from None
    except OSError as error:
        raise InputError(f"cannot create {out}: {error.strerror}") from None
    try:
        listed = [{"folder": cell.name, "values": cell.values} for cell in cells]
        RunFolder(out).write_json(MANIFEST, {"format_version": FORMAT_VERSION, "cells": listed})
        yield
    finally:
        lock.release()


def _run(cells: Sequence[Cell], out: Path, workers: Workers) -> Iterator[Outcome]:
    tasks = [{"table": cell.table, "folder": str((out / cell.name).resolve())} for cell in cells]
    for index, result in workers.map(run_cell, tasks):
        outcome = Outcome(cells[index], result["status"], result.get("message", ""))
        folder = out / outcome.cell.name
        if outcome.status == "failed":
            folder.mkdir(exist_ok=True)
            RunFolder(folder).write(FAILURE, f"{outcome.message}\n".encode())
        else:
            (folder / FAILURE).unlink(missing_ok=True)
        yield outcome
