"""A profile: the seconds of one step, by operator and shape. A profile is private."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self, TypeVar

from phalanx.proxy.catalogue import OPERATORS
from phalanx.proxy.costs import Costs
from phalanx.proxy.operators import Cell

if TYPE_CHECKING:
    from phalanx.proxy.tracing import Trace

_Key = TypeVar("_Key")

DISPATCH = Cell("dispatch", (1,))
UNSEEN = Cell("unseen", (16384,))
DIRECTIONS = ("receive", "collective", "send")


@dataclass(frozen=True)
class Profile:
    """Private: one step's modelled cost at its true shapes, and its sizes."""

    work: dict[Cell, float]
    """Seconds on the machine of `costs`."""
    sizes: dict[str, float]
    """Bytes: `memory`, and each direction of messages."""
    width: float
    """The mean bytes of a floating-point element."""
    costs: Costs = field(repr=False)
    unknown: dict[str, float] = field(default_factory=dict)
    """The seconds of each operator that fell into the generic class."""

    @classmethod
    def of(cls, trace: "Trace", costs: Costs) -> Self:
        factor = costs.scale / trace.steps
        work = {cell: n * factor * costs.price(*cell) for cell, n in trace.calls.items() if n}
        overhead = costs.step_overhead + trace.dispatches / trace.steps * costs.call_overhead
        work[DISPATCH] = max(overhead, costs.price(*DISPATCH))
        unknown = totals(
            (name, count * factor * costs.price("generic", (elements,)))
            for (name, elements), count in trace.unknown.items()
        )
        sizes = {
            direction: trace.message_bytes[direction] / trace.steps for direction in DIRECTIONS
        }
        written = trace.widths.total()
        width = sum(map(math.prod, trace.widths.items())) / written if written else 4
        return cls(work, {"memory": trace.peak_bytes, **sizes}, width, costs, unknown)

    @property
    def seconds(self) -> float:
        return sum(self.work.values())

    def binned(self, soft: bool = False) -> dict[Cell, float]:
        """The same seconds in grid cells: the nearest one, or split among those around."""
        return totals(
            (cell, seconds * share)
            for true, seconds in self.work.items()
            for cell, share in _cells_around(true, soft)
        )


def _cells_around(true: Cell, soft: bool) -> Iterator[tuple[Cell, float]]:
    operator = OPERATORS[true.operator]
    if not soft:
        yield Cell(operator.name, operator.nearest(true.shape)), 1.0
        return
    sides = [
        [(size, 1 - abs(place - i)) for i, size in enumerate(values) if abs(place - i) < 1]
        for place, values in zip(operator.position(true.shape), operator.grid.values(), strict=True)
    ]
    for corner in itertools.product(*sides):
        shape, shares = zip(*corner, strict=True)
        yield Cell(operator.name, shape), math.prod(shares)


def totals(pairs: Iterable[tuple[_Key, float]]) -> dict[_Key, float]:
    """The sum of the amounts given for each key."""
    sums: defaultdict[_Key, float] = defaultdict(float)
    for key, amount in pairs:
        sums[key] += amount
    return dict(sums)


def class_mix(work: Mapping[Cell, float]) -> dict[str, float]:
    """The share of the seconds in each operator class."""
    whole = sum(work.values())
    return totals((OPERATORS[cell.operator].kind, part / whole) for cell, part in work.items())


def distance(shares: Mapping[_Key, float], others: Mapping[_Key, float]) -> float:
    """Total variation: the fraction of the work that must move to turn one into the other."""
    return sum(abs(shares.get(key, 0) - others.get(key, 0)) for key in {*shares, *others}) / 2
