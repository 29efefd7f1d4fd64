"""Targets. Each is a module of this package with `files(program, path)`, found by its name."""

import importlib
import pkgutil
from os import PathLike
from pathlib import Path

from phalanx.core.errors import InputError, suggestion
from phalanx.core.extras import require
from phalanx.proxy.files import write_file
from phalanx.proxy.program import synthesize
from phalanx.proxy.releases import Release

Files = dict[Path, str | bytes]


def emit(
    release: Release,
    target: str,
    path: str | PathLike[str],
    parties: int = 2,
    overwrite: bool = False,
) -> list[Path]:
    """Write the release's program for a target, and return the files written."""
    modules = [module.name for module in pkgutil.iter_modules(__path__)]
    targets = [name for name in modules if not name.endswith("_runtime")]
    if target not in targets:
        raise InputError(f"unknown target {target!r}: {suggestion(target, targets)}")
    if target == "onnx":
        require("proxy", "onnx")
    writer = importlib.import_module(f"{__name__}.{target}")
    files: Files = writer.files(synthesize(release, parties), Path(path))
    for name in files:
        if name.exists() and not overwrite:
            raise InputError(f"{name} already exists; choose another name, or pass --overwrite")
    return [write_file(name, content) for name, content in files.items()]
