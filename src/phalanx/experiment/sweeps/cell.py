"""What a sweep's worker does with one cell. Tasks and results are plain JSON values."""

import json
import shutil
from pathlib import Path

from phalanx.core.errors import DivergenceError, InputError, PhalanxError
from phalanx.data.read import Loaded, load
from phalanx.data.settings import DataSettings
from phalanx.experiment.checkpoint import CHECKPOINT
from phalanx.experiment.folder import RunFolder
from phalanx.experiment.simulate import prepare, with_data
from phalanx.experiment.sweeps.workers import Task
from phalanx.experiment.training import Options, Training

_AFTER_READING = ("split", "alpha", "test_fraction", "scale")
_loaded: dict[str, Loaded] = {}


def rehearse_cell(task: Task) -> Task:
    """Read the data of `task["table"]` and set the run up, without training or writing."""
    try:
        _prepare(task, Options())
    except InputError as error:
        return {"status": "impossible", "message": str(error)}
    except Exception as error:
        return _failure(error)
    return {"status": "possible"}


def run_cell(task: Task) -> Task:
    """Run `task["table"]` into the run folder `task["folder"]`, from its checkpoint if it has one.

    The result's `status` is `finished`, `diverged` or `failed`, the last two with a `message`.
    """
    folder = RunFolder(Path(task["folder"]))
    try:
        resume = (folder.path / CHECKPOINT).exists()
        if not resume:
            shutil.rmtree(folder.path, ignore_errors=True)
        _prepare(task, Options(folder, resume, report=False)).run()
    except DivergenceError as error:
        return {"status": "diverged", "message": str(error)}
    except Exception as error:
        return _failure(error)
    return {"status": "finished"}


def forget_data() -> None:
    """Drop the data sets that this process has kept."""
    _loaded.clear()


def _prepare(task: Task, options: Options) -> Training:
    return prepare(*with_data(task["table"], _data), options)


def _data(declared: DataSettings) -> Loaded:
    key = json.dumps({k: v for k, v in declared.table().items() if k not in _AFTER_READING})
    if key not in _loaded:
        _loaded[key] = load(declared)
    return _loaded[key]


def _failure(error: Exception) -> Task:
    kind = "" if isinstance(error, PhalanxError) else f"{type(error).__name__}: "
    return {"status": "failed", "message": f"{kind}{error}"}
