"""A run folder, read back."""

import csv
import json
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from phalanx.core.errors import InputError
from phalanx.kernels.jit import Array

_READABLE_VERSION = 1


@dataclass(frozen=True)
class Record:
    """Everything that a report may draw on."""

    path: Path
    settings: dict[str, Any]
    schema: dict[str, Any]
    summary: dict[str, Any]
    metrics: dict[str, Array]
    """The columns of `metrics.csv`; an empty cell is NaN."""

    @classmethod
    def read(cls, path: Path) -> Self:
        def text(name: str) -> str:
            return (path / name).read_text(encoding="utf-8-sig")

        try:
            rows = list(csv.DictReader(text("metrics.csv").splitlines()))
            record = cls(
                path,
                tomllib.loads(text("experiment.toml")),
                json.loads(text("schema.json")),
                json.loads(text("summary.json")),
                {name: np.array([float(row[name] or "nan") for row in rows]) for name in rows[0]},
            )
            newer = record.summary["format_version"] > _READABLE_VERSION
            whole = "round" in record.metrics and {"status", "final"} <= record.summary.keys()
        except (OSError, ValueError, LookupError, TypeError, csv.Error) as error:
            raise InputError(f"{path} is not a complete run folder: {error}") from None
        if newer:
            raise InputError(f"{path} was written by a newer version of Phalanx")
        if not whole:
            raise InputError(f"{path} is damaged: metrics.csv or summary.json lacks a field")
        return record

    @property
    def first_attacker(self) -> int:
        """A simulation's attackers are its last parties."""
        return int(
            self.settings["parties"]["count"] - self.settings.get("attack", {}).get("count", 0)
        )

    def gap(self) -> Array | None:
        """`f - f*` at each evaluation, if the run knows its minimum."""
        return self.above_minimum(self.metrics["loss"]) if "minimum" in self.summary else None

    def above_minimum(self, loss: Array | float) -> Array:
        """`loss - f*`, but no less than the rounding error of `f*`; NaN if that is unknown."""
        minimum = self.summary.get("minimum", np.nan)
        rounding = float(np.finfo(self.settings["dtype"]).eps) * max(abs(minimum), 1e-16)
        return np.asarray(np.maximum(loss - minimum, rounding))
