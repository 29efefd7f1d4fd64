"""The `[sweep]` table: from grids of values to a list of cells."""

import hashlib
import itertools
import json
import math
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from phalanx.core.code import is_reference
from phalanx.core.errors import InputError
from phalanx.core.parts import Part
from phalanx.experiment.catalogue import FAMILIES
from phalanx.experiment.file import PATH_KEYS, Table, overridden, with_value
from phalanx.experiment.schema import Experiment, without_null_attack

MOST_CELLS = 100_000
_PARTS = {family.section: family for family in FAMILIES.values() if "." not in family.section}


@dataclass(frozen=True)
class Cell:
    """One run of a sweep."""

    name: str
    """Its folder. Any change to its settings or to the files that they name changes this."""
    table: Table
    """Its whole experiment."""
    values: Table
    """Its settings that other cells do not all share, by dotted key."""

    def __str__(self) -> str:
        return ", ".join(f"{key} = {value}" for key, value in self.values.items()) or self.name


def with_overrides(table: Table, overrides: Sequence[str]) -> Table:
    """Apply `key=value`s. `sweep.key=[...]` sweeps a key in every grid; `key=value` pins it."""
    base, grids = _split(table)
    for override in overrides:
        key = override.partition("=")[0].strip()
        if key.startswith("sweep."):
            added = flatten(overridden({}, [override.strip().removeprefix("sweep.")]))
            grids = [grid | added for grid in grids or [{}]]
        elif key == "sweep":
            grids = _split(overridden({}, [override]))[1]
        else:
            base = overridden(base, [override])
            grids = [_pinned(grid, key, override) for grid in grids]
    return {**base, "sweep": grids}


def _pinned(grid: Table, key: str, override: str) -> Table:
    """`grid` without `key`, and with the override made last where a whole table is swept."""
    kept = {name: values for name, values in grid.items() if not f"{name}.".startswith(f"{key}.")}
    for name, values in kept.items():
        if key.startswith(f"{name}.") and isinstance(values, list):
            tables = (overridden(with_value({}, name, value), [override]) for value in values)
            kept[name] = [_at(table, name) for table in tables]
    return kept


def cells_of(table: Table) -> list[Cell]:
    """Every distinct experiment in the grids. Refuses the sweep if the settings of any are bad."""
    base, grids = _split(table)
    if not grids:
        raise InputError(
            'there is nothing to sweep: add a [sweep] table such as "method.lr" = [0.1, 0.01], '
            "or pass sweep.KEY=[VALUE,VALUE]"
        )
    for key, values in itertools.chain.from_iterable(grid.items() for grid in grids):
        if not isinstance(values, list | tuple):
            raise InputError(f"sweep.{key} must be a list of values, not {reprlib.repr(values)}")
        if not values:
            raise InputError(f"sweep.{key} is an empty list; give it at least one value")
    if (count := sum(math.prod(map(len, grid.values())) for grid in grids)) > MOST_CELLS:
        raise InputError(f"the sweep has {count:,} cells, above the limit of {MOST_CELLS:,}")

    digest = cache(_digest)
    tables: dict[str, Table] = {}
    for cell in itertools.chain.from_iterable(_expand(base, grid) for grid in grids):
        identity = {key: _content(key, value, digest) for key, value in flatten(cell).items()}
        text = json.dumps(identity, sort_keys=True, default=str)
        tables.setdefault(hashlib.sha256(text.encode()).hexdigest()[:12], cell)
    flat = [flatten(cell) for cell in tables.values()]
    keys = dict.fromkeys(key for cell in flat for key in cell)
    varied = [key for key in keys if any(cell.get(key) != flat[0].get(key) for cell in flat)]
    cells = [
        Cell(f"{_slug(values)}-{code}", cell, {key: values[key] for key in varied if key in values})
        for (code, cell), values in zip(tables.items(), flat, strict=True)
    ]
    return [_checked(cell) for cell in cells]


def _checked(cell: Cell) -> Cell:
    try:
        # A party column gives the head count, so such a cell is checked once it is read.
        if "data.party" not in flatten(cell.table):
            Experiment.make(cell.table)
    except InputError as error:
        raise impossible(cell, str(error)) from None
    return cell


def impossible(cell: Cell, reason: str) -> InputError:
    return InputError(f"{reason} (in the cell with {cell}); nothing was run")


def flatten(table: Mapping[str, Any], prefix: str = "") -> Table:
    """The same settings under dotted keys.

    >>> flatten({"seed": 1, "method": {"lr": 0.1}})
    {'seed': 1, 'method.lr': 0.1}
    """
    flat: Table = {}
    for key, value in table.items():
        nested = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat


def _split(table: Table) -> tuple[Table, list[Table]]:
    grids = table.get("sweep", [])
    grids = [grids] if isinstance(grids, Mapping) else grids
    if not (isinstance(grids, list) and all(isinstance(grid, Mapping) for grid in grids)):
        raise InputError("sweep must be a [sweep] table, or several [[sweep]] tables")
    return {k: v for k, v in table.items() if k != "sweep"}, [flatten(grid) for grid in grids]


def _expand(base: Table, grid: Table) -> Iterator[Table]:
    """The grid's cells. Where parts are swept by name, each takes only the keys that it knows."""
    keys = sorted(grid, key=lambda key: key.count("."))
    tables = []
    for values in itertools.product(*(grid[key] for key in keys)):
        table = base
        for key, value in zip(keys, values, strict=True):
            table = with_value(table, key, value)
        tables.append(_spelled_out(table))
    swept = [section for section in _PARTS if section in grid or f"{section}.name" in grid]
    known = {
        section: set().union(*(_keys(section, table) for table in [_spelled_out(base), *tables]))
        for section in swept
    }
    for table in tables:
        for section in swept:
            if _named(section, table) is not None:
                others = known[section] - _keys(section, table)
                table[section] = {k: v for k, v in table[section].items() if k not in others}
        yield without_null_attack(table)


def _spelled_out(table: Table) -> Table:
    named = {k: {"name": v} for k, v in table.items() if k in _PARTS and isinstance(v, str)}
    return table | named


@cache
def _members(section: str) -> dict[str, type[Part]]:
    return _PARTS[section].members()


def _named(section: str, table: Table) -> type[Part] | None:
    part = table.get(section)
    return _members(section).get(str(part.get("name"))) if isinstance(part, Mapping) else None


def _keys(section: str, table: Table) -> set[str]:
    part = _named(section, table)
    return set() if part is None else set(part.model_fields)


def _at(table: Table, key: str) -> Any:
    head, _, rest = key.partition(".")
    return _at(table[head], rest) if rest else table[head]


def _content(key: str, value: Any, digest: Callable[[str], str]) -> Any:
    """`value`, with each file standing for what it holds rather than where it is."""
    if isinstance(value, list | tuple):
        return [_content(key, item, digest) for item in value]
    if isinstance(value, str) and is_reference(value):
        file, _, name = value.rpartition(":")
        return digest(file), name
    return digest(value) if key in PATH_KEYS and isinstance(value, str) else value


def _digest(location: str) -> str:
    try:
        with Path(location).open("rb") as file:
            return f"{Path(location).name}:{hashlib.file_digest(file, 'sha256').hexdigest()}"
    except OSError:
        return location


def _slug(values: Table) -> str:
    """A hint at the cell for people browsing the folder."""
    words = [values.get(key) for key in ("method.name", "aggregator.name", "attack.name")]
    names = (str(word).rpartition(":")[2] for word in words if word)
    return re.sub(r"[^a-z0-9]+", "-", "-".join(names).lower())[:80].strip("-") or "run"
