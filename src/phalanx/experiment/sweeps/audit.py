"""Every attack against one configuration."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from phalanx.attacks.base import Attack
from phalanx.core.errors import InputError
from phalanx.experiment.file import Table
from phalanx.experiment.sweeps.grid import Cell, cells_of, flatten
from phalanx.report.cells import Run, best_groups, higher_is_better


class Finding(NamedTuple):
    attack: str
    mean: float
    """Of the final metric over the seeds; NaN if a run diverged."""
    spread: float


def audit_cells(table: Table, seeds: int) -> list[Cell]:
    """A sweep of `table` over no attack and every attack that can meet its method.

    Attacks run at their defaults, but the file's own keeps its settings, and `attack.count` holds
    for all.
    """
    if any(table["sweep"]):
        raise InputError("an audit is of one configuration: remove the [sweep] table")
    if seeds < 1:
        raise InputError(f"seeds = {seeds} is not valid: expected at least 1")
    own = table.get("attack", {})
    own = {"name": own} if isinstance(own, str) else own
    shared = {"count": own["count"]} if isinstance(own, dict) and "count" in own else {}
    attacks = {name: {"name": name, **shared} for name in ("none", *Attack.members())}
    base = {key: value for key, value in table.items() if key != "attack"}
    cells_of(base | {"sweep": {"attack": [own if "name" in flatten(own) else "none"]}})
    if "name" in own:
        attacks[own["name"]] = own
    usable = [attack for attack in attacks.values() if _can_meet(base, attack)]
    first = table.get("seed", 0)
    grids = [{"attack": [attack], "seed": list(range(first, first + seeds))} for attack in usable]
    return cells_of(base | {"sweep": grids})


def _can_meet(base: Table, attack: Table) -> bool:
    try:
        cells_of(base | {"sweep": {"attack": [attack]}})
    except InputError:
        return False
    return True


def ranked(runs: Sequence[Run], metric: str) -> list[Finding]:
    """Each attack's result, the most harmful first."""
    findings = [
        Finding(group.values.get("attack.name", "none"), *group.final(metric))
        for group in best_groups(runs, metric)
    ]
    sign = 1 if higher_is_better(metric) else -1
    return sorted(findings, key=lambda f: -math.inf if math.isnan(f.mean) else sign * f.mean)
