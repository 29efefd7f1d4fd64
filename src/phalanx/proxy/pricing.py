"""Turning released seconds into calls. This sees the public cost table and nothing private."""

import math
from collections.abc import Mapping
from functools import cache

import numpy as np

from phalanx.proxy.catalogue import CLASSES, FALLBACKS, OPERATORS
from phalanx.proxy.costs import Costs
from phalanx.proxy.operators import Cell, Operator, Shape
from phalanx.proxy.releases import Entry

_FACTORS = 2 ** np.arange(-6, 12, 0.25)
_CALLS = {"lstm": (1,), "lstm-backward": (1,), "product": (4, 16)}
"""How many calls of each operator a 10 ms step usually makes. Two numbers give two sizes."""


def fallback(kind: str, seconds: float, total: float, costs: Costs) -> list[Cell]:
    """Grid shapes of ordinary proportions for a class that has `seconds` of a step's `total`."""
    names = FALLBACKS.get(kind, [operator.name for operator in CLASSES[kind]])
    # Longer steps have both larger calls and more of them.
    wanted = seconds / len(names) / max(total / 0.01, 1) ** 0.5
    cells = []
    for name in names:
        shapes = typical_cells(name)
        prices = costs.prices(name, shapes)
        for calls in _CALLS.get(kind, (2, 6)):
            cells.append(Cell(name, shapes[np.argmin(np.abs(np.log(prices * calls / wanted)))]))
    return cells


@cache
def typical_cells(name: str) -> list[Shape]:
    """The operator's grid shapes of ordinary proportions, from small to large."""
    operator = OPERATORS[name]
    return sorted({operator.nearest(operator.scaled(operator.typical, f)) for f in _FACTORS})


def entries_for(work: Mapping[Cell, float], costs: Costs) -> list[Entry]:
    """For each cell, the whole calls that its seconds pay for, then one shortened call.

    What is over or under is passed to the next cheaper cell, so the total cost is conserved.
    """
    prices = {cell: costs.price(*cell) for cell in work}
    entries, carried = [], 0.0
    for cell in sorted(work, key=lambda cell: (-prices[cell], cell)):
        budget = work[cell] + carried
        calls = max(math.floor(budget / prices[cell] + 1e-6), 0)
        shapes = _shortened(OPERATORS[cell.operator], cell.shape)
        misses = budget - calls * prices[cell] - np.append(0, costs.prices(cell.operator, shapes))
        best = int(np.argmin(np.abs(misses)))
        last, carried = [None, *shapes][best], misses[best]
        if last == cell.shape:
            calls, last = calls + 1, None
        entries.append(
            Entry(
                operator=cell.operator, shape=cell.shape, seconds=work[cell], calls=calls, last=last
            )
        )
    return sorted(entries, key=lambda entry: (entry.operator, entry.shape))


def _shortened(operator: Operator, shape: Shape) -> list[Shape]:
    """Smaller shapes of like proportions, some with one dimension cut further."""
    shapes = {shape}
    for whole in {
        operator.scaled(shape, factor) for factor in (1, 3 / 4, 1 / 2, 3 / 8, 1 / 4, 1 / 8)
    }:
        for index in range(operator.settings, len(shape)):
            for eighths in range(4, 9):
                size = max(whole[index] * eighths // 8, 1)
                shapes.add((*whole[:index], size, *whole[index + 1 :]))
    return sorted(shapes)
