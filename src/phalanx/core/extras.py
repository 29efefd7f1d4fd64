"""Optional groups of dependencies."""

import importlib.util

from phalanx.core.errors import InputError


def require(extra: str, *modules: str) -> None:
    """Refuse, with the line that installs `extra`, unless its `modules` can be imported."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise InputError(f"this needs {module}: pip install 'phalanx[{extra}]'")
