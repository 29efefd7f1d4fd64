"""Phalanx: train one model across parties who cannot pool their data or fully trust each other."""

import importlib
from typing import TYPE_CHECKING, Any

from phalanx.core.errors import DivergenceError, InputError, PhalanxError, RunError

if TYPE_CHECKING:
    from phalanx.experiment.api import train
    from phalanx.experiment.result import Result
    from phalanx.experiment.simulate import run

__all__ = ["DivergenceError", "InputError", "PhalanxError", "Result", "RunError", "run", "train"]

# These import PyTorch, which takes seconds, so they load on first use.
_HOMES = {
    "Result": "phalanx.experiment.result",
    "run": "phalanx.experiment.simulate",
    "train": "phalanx.experiment.api",
}
_PACKAGES = {"aggregators", "attacks", "compressors", "methods", "models", "objectives"}


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"phalanx.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'phalanx' has no attribute {name!r}")
