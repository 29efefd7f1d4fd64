"""A sweep's folder, read back and grouped by seed and step size."""

import json
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from phalanx.core.errors import InputError, suggestion
from phalanx.kernels.jit import Array
from phalanx.report.record import Record

MANIFEST = "sweep.json"
FAILURE = "failure.txt"
SEED, LR = "seed", "method.lr"
_READABLE_VERSION = 1
_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)

Values = dict[str, Any]


@dataclass(frozen=True)
class Run:
    """One cell, whether or not it has run."""

    folder: str
    values: Values
    """The swept settings, by dotted key."""
    status: str
    """That of `summary.json`, or `failed`, `unreadable` or `not run`."""
    message: str = ""
    record: Record | None = None

    def curve(self, name: str) -> Array | None:
        """A column of the run's metrics, or `gap`."""
        if self.record is None:
            return None
        return self.record.gap() if name == "gap" else self.record.metrics.get(name)

    def final(self, name: str) -> float:
        """The value for the returned model; NaN if it has none."""
        if self.record is None or self.status != "finished":
            return math.nan
        final = self.record.summary["final"]
        if name == "gap" and "loss" in final:
            return float(self.record.above_minimum(final["loss"]))
        curve = self.curve(name)
        value = final.get(name, None if curve is None else curve[-1])
        return math.nan if value is None else float(value)


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed, and have ended."""

    values: Values
    runs: Sequence[Run]

    @property
    def diverged(self) -> int:
        return sum(run.status == "diverged" for run in self.runs)

    def final(self, name: str) -> tuple[float, float]:
        """The mean and standard deviation over the seeds; NaN if any diverged."""
        values = np.array([run.final(name) for run in self.runs])
        return float(values.mean()), float(values.std(ddof=1)) if len(values) > 1 else math.nan

    def curves(self, name: str) -> Array | None:
        """`[seeds, evaluations]`, at the rounds at which every seed was evaluated."""
        curves = [run.curve(name) for run in self.runs]
        rounds = [run.record.metrics["round"] for run in self.runs if run.record is not None]
        shared = list(set.intersection(*map(set, rounds)))
        rows = [c[np.isin(r, shared)] for c, r in zip(curves, rounds, strict=True) if c is not None]
        return np.array(rows) if len(rows) == len(curves) else None


def read_sweep(path: Path) -> list[Run]:
    """The cells that the folder's latest sweep listed."""
    try:
        manifest = json.loads((path / MANIFEST).read_text(encoding="utf-8-sig"))
        newer = manifest["format_version"] > _READABLE_VERSION
        cells = [(Path(cell["folder"]).name, dict(cell["values"])) for cell in manifest["cells"]]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path / MANIFEST} is damaged or unreadable: {error!r}") from None
    if newer:
        raise InputError(f"{path} was written by a newer version of Phalanx")
    return [_read_run(path / name, values) for name, values in cells]


def _read_run(path: Path, values: Values) -> Run:
    if (path / FAILURE).exists():
        message = (path / FAILURE).read_text(encoding="utf-8", errors="replace").strip()
        return Run(path.name, values, "failed", message)
    if not (path / "summary.json").exists():
        return Run(path.name, values, "not run")
    try:
        record = Record.read(path)
    except InputError as error:
        return Run(path.name, values, "unreadable", str(error))
    summary = record.summary
    return Run(path.name, values, summary["status"], summary.get("message", ""), record)


def metric_names(runs: Iterable[Run]) -> list[str]:
    """Every metric that some run has."""
    names: dict[str, None] = {}
    for run in runs:
        if run.record is not None:
            names |= dict.fromkeys(run.record.metrics)
            names |= {"gap": None} if "minimum" in run.record.summary else {}
    return list(names)


def choose_metric(runs: Sequence[Run], wanted: str | None) -> str:
    names = metric_names(runs)
    if wanted is not None:
        if names and wanted not in names:
            raise InputError(f"the runs have no metric {wanted!r}: {suggestion(wanted, names)}")
        return wanted
    finished = [run for run in runs if run.status == "finished"]
    for name in ("test_accuracy", "test_mse", "gap"):
        if finished and all(run.curve(name) is not None for run in finished):
            return name
    return "loss"


def higher_is_better(metric: str) -> bool:
    return any(word in metric for word in ("accuracy", "auroc", "precision"))


def best_groups(runs: Sequence[Run], metric: str) -> list[Group]:
    """For each setting, its seeds at the step size with the lowest mean final training loss.

    Choosing on the training loss keeps the test rows out of the tuning. Runs that report no
    loss are compared on `metric`.
    """

    def badness(group: Group) -> tuple[int, float]:
        value = group.final("loss")[0]
        if math.isnan(value):
            value = group.final(metric)[0] * (-1 if higher_is_better(metric) else 1)
        return group.diverged, math.inf if math.isnan(value) else value

    ended = [run for run in runs if run.status in ("finished", "diverged")]
    groups = [
        Group(without(same[0].values, SEED), same)
        for same in grouped(ended, lambda run: identity(without(run.values, SEED))).values()
    ]
    rivals = grouped(groups, lambda group: identity(without(group.values, LR)))
    return [min(same, key=badness) for same in rivals.values()]


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups: dict[_Key, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def without(values: Values, key: str) -> Values:
    return {name: value for name, value in values.items() if name != key}


def identity(values: Values) -> str:
    return json.dumps(values, sort_keys=True)
