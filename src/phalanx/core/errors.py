"""The errors that Phalanx raises on purpose."""

import difflib
from collections.abc import Iterable
from typing import Any


class PhalanxError(Exception):
    """A problem whose message is meant for the user."""


class InputError(PhalanxError, ValueError):
    """A file, setting or argument that cannot work. The command line exits with status 2."""


class RunError(PhalanxError, RuntimeError):
    """A run that started and could not finish. The command line exits with status 1."""

    result: Any = None
    """The `Result` up to the failure, if training had begun."""


class DivergenceError(RunError):
    """The model or the parties' replies grew without bound."""


class BudgetSpent(RunError):
    """The privacy budget allows no further round. The run ends with the model that it has."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of an error message: the nearest known word, or else all of them.

    >>> suggestion("medain", ["mean", "median"])
    "did you mean 'median'?"
    """
    choices = sorted(known)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices)}"
