"""The run folder."""

import csv
import io
import json
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import tomli_w
from torch import nn

from phalanx.core.errors import InputError, RunError
from phalanx.data.schema import Schema

FORMAT_VERSION = 1


class RunFolder:
    """Writes a run's files. Each is replaced atomically, except the growing `metrics.csv`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._columns: dict[str, None] = {}
        self._rows = 0

    def check_unused(self) -> None:
        for parent in self.path.parents:
            if parent.is_file():
                raise InputError(f"cannot create {self.path}: {parent} is a file")
        if self.path.exists() and not (self.path.is_dir() and not any(self.path.iterdir())):
            raise InputError(
                f"{self.path} already exists and is not empty; choose another folder, or pass "
                "--resume to continue the run in it"
            )

    def check_restartable(self) -> None:
        """Without a checkpoint, only a run killed before its first one may start again here."""
        unfinished = (self.path / "schema.json").exists()
        if not unfinished or (self.path / "summary.json").exists():
            try:
                self.check_unused()
            except InputError:
                raise InputError(f"{self.path} holds no checkpoint to resume from") from None

    def begin(self, settings: dict[str, Any], schema: Schema) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot create {self.path}: {error.strerror}") from None
        self.write_json("schema.json", schema.table())
        self.write("experiment.toml", tomli_w.dumps(settings).encode())

    def write_metrics(self, history: Sequence[dict[str, float]]) -> None:
        """Bring `metrics.csv` up to date: by one appended row if that is all that changed."""
        grown = len(history) == self._rows + 1 and history[-1].keys() <= self._columns.keys()
        text = io.StringIO()
        if grown:
            csv.DictWriter(text, self._columns, lineterminator="\n").writerow(history[-1])
            with self._writing("metrics.csv") as path, path.open("a") as file:
                file.write(text.getvalue())
        else:
            self._columns = dict.fromkeys(name for row in history for name in row)
            writer = csv.DictWriter(text, self._columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows(history)
            self.write("metrics.csv", text.getvalue().encode())
        self._rows = len(history)

    def write_model(self, model: nn.Module) -> None:
        # Cloning unties shared weights, so that the file has every key of the state dict.
        weights = {k: v.detach().cpu().contiguous().clone() for k, v in model.state_dict().items()}
        self.write("model.safetensors", safetensors.torch.save(weights))

    def write_json(self, name: str, content: Any) -> None:
        self.write(name, (json.dumps(_finite(content), indent=2) + "\n").encode())

    def write(self, name: str, content: bytes, private: bool = False) -> None:
        """Replace a file whole, or leave the old one. A private file is its owner's alone."""
        with self._writing(name) as path:
            partial = path.with_name(f".{name}.partial")
            try:
                partial.unlink(missing_ok=True)
                partial.touch(0o600 if private else 0o666)
                with partial.open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    @contextmanager
    def _writing(self, name: str) -> Iterator[Path]:
        try:
            yield self.path / name
        except OSError as error:
            raise RunError(f"cannot write {self.path / name}: {error.strerror}") from None


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
