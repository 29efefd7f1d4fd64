"""Reading an experiment file, and applying `key=value` overrides."""

import tomllib
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from phalanx.core import limits
from phalanx.core.code import is_reference
from phalanx.core.errors import InputError

Table = dict[str, Any]

PATH_KEYS = {"data.train", "data.test", "clock.trace"}


def read_experiment(path: Path | None, overrides: Sequence[str] = ()) -> Table:
    """The file's tables with the overrides applied, and every path made absolute.

    Paths in the file are relative to the file; those in overrides, to the working directory.
    """
    table: Table = {}
    if path is not None:
        try:
            limits.check_file(path, limits.EXPERIMENT_BYTES)
            table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from None
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise InputError(f"{path} is not valid TOML: {error}") from None
        table = anchored(table, path.parent)
    return overridden(table, overrides)


def table_of(
    experiment: str | PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()
) -> Table:
    """`read_experiment` for a file's path, or for the same tables given as a dictionary."""
    if isinstance(experiment, Mapping):
        return overridden(anchored(experiment, Path()), overrides)
    return read_experiment(Path(experiment), overrides)


def overridden(table: Table, overrides: Sequence[str]) -> Table:
    """`table` with each `key=value` applied. A value is TOML, or else a bare string."""
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"expected key=value, got {override!r}")
        table = with_value(table, key.strip(), anchored(_parse(text), Path(), key.strip()))
    return table


def with_value(table: Mapping[str, Any], key: str, value: Any) -> Table:
    """A copy of `table` with a dotted key set. A part given by name alone becomes a table."""
    head, dot, rest = key.partition(".")
    if not dot:
        return {**table, head: value}
    inner = table.get(head, {})
    if isinstance(inner, str):
        inner = {"name": inner}
    if not isinstance(inner, Mapping):
        raise InputError(f"cannot set {key}: {head} is not a table")
    return {**table, head: with_value(inner, rest, value)}


def anchored(value: Any, folder: Path, key: str = "") -> Any:
    """`value`, found at the dotted `key`, with its paths made absolute from `folder`."""
    if isinstance(value, Mapping):
        prefix = f"{key}." if key and key != "sweep" else ""
        return {name: anchored(item, folder, prefix + name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [anchored(item, folder, key) for item in value]
    if isinstance(value, Path):
        value = str(value)
    if not isinstance(value, str) or value.startswith("builtin:"):
        return value
    if key in PATH_KEYS or is_reference(value):
        return str((folder / Path(value).expanduser()).resolve())
    return value


def _parse(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text
