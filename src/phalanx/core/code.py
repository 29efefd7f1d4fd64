"""Load the user's own code, named as `FILE.py:NAME`."""

import hashlib
import importlib.util
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from phalanx.core.errors import InputError, suggestion

USER_MODULE = "_phalanx_user_"
"""How the module names of the user's files begin."""


def is_reference(text: str) -> bool:
    """Whether `text` has the form `FILE.py:NAME`."""
    return re.fullmatch(r".+\.py:\w+", text, re.DOTALL) is not None


def references_in(value: Any) -> set[str]:
    """Every `FILE.py:NAME` in nested tables and lists."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return {reference for item in value for reference in references_in(item)}
    return {value} if isinstance(value, str) and is_reference(value) else set()


def load_reference(reference: str) -> Any:
    """Run the file and return the named object. Call this only on names that the user gave."""
    if not is_reference(reference):
        raise InputError(f"{reference!r} should have the form FILE.py:NAME")
    file, name = reference.rsplit(":", 1)
    module = _load_module(Path(file).resolve())
    if not hasattr(module, name):
        public = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(f"{file} defines no {name!r}: {suggestion(name, public)}")
    return getattr(module, name)


def _load_module(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    name = USER_MODULE + hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:16]
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # As when it runs as a script, the file may import its neighbours.
    sys.path.insert(0, str(path.parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        raise InputError(f"{path} failed to load: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(path.parent))
    return module
