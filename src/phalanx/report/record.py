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
            return cls(
                path,
                tomllib.loads(text("experiment.toml")),
                json.loads(text("schema.json")),
                json.loads(text("summary.json")),
                {name: np.array([float(row[name] or "nan") for row in rows]) for name in rows[0]},
            )
        except (OSError, ValueError, IndexError) as error:
            raise InputError(f"{path} is not a complete run folder: {error}") from None
