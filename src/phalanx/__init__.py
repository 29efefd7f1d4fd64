"""Phalanx: train one model across parties who cannot pool their data or fully trust each other."""

import importlib
from typing import TYPE_CHECKING, Any

from phalanx.core.errors import DivergenceError, InputError, PhalanxError, RunError

if TYPE_CHECKING:
    from phalanx.aggregators.standalone import aggregate
    from phalanx.experiment.advice import advise
    from phalanx.experiment.api import train
    from phalanx.experiment.consortium.join import join
    from phalanx.experiment.consortium.provision import provision
    from phalanx.experiment.consortium.serve import serve
    from phalanx.experiment.predictor import Predictor, load
    from phalanx.experiment.reports import write_report
    from phalanx.experiment.result import Result
    from phalanx.experiment.simulate import run
    from phalanx.experiment.sweeps.run import sweep
    from phalanx.runners.cluster.connection import Cluster

__all__ = [
    "Cluster",
    "DivergenceError",
    "InputError",
    "PhalanxError",
    "Predictor",
    "Result",
    "RunError",
    "advise",
    "aggregate",
    "join",
    "load",
    "provision",
    "run",
    "serve",
    "sweep",
    "train",
    "write_report",
]

# These import PyTorch, which takes seconds, so they load on first use.
_HOMES = {
    "Cluster": "phalanx.runners.cluster.connection",
    "Predictor": "phalanx.experiment.predictor",
    "Result": "phalanx.experiment.result",
    "aggregate": "phalanx.aggregators.standalone",
    "load": "phalanx.experiment.predictor",
    "advise": "phalanx.experiment.advice",
    "join": "phalanx.experiment.consortium.join",
    "provision": "phalanx.experiment.consortium.provision",
    "run": "phalanx.experiment.simulate",
    "serve": "phalanx.experiment.consortium.serve",
    "sweep": "phalanx.experiment.sweeps.run",
    "train": "phalanx.experiment.api",
    "write_report": "phalanx.experiment.reports",
}
_PACKAGES = {"aggregators", "attacks", "compressors", "methods", "models", "objectives", "testing"}


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"phalanx.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'phalanx' has no attribute {name!r}")
