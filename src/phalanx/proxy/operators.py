"""What the catalogue says about one operator."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
Floats = NDArray[np.float64]


class Cell(NamedTuple):
    """An operator at one shape."""

    operator: str
    shape: Shape


class Calls(NamedTuple):
    """Some calls of an operator at one shape. A fraction stands for a cheaper relative."""

    operator: str
    shape: Shape
    times: float = 1


@dataclass(frozen=True)
class Operator:
    """One kind of call. Its formulas take the dimensions in order, as numbers or as arrays."""

    name: str
    kind: str
    """The operator class: the unit in which work is released first."""
    grid: dict[str, Shape]
    """The public values of each dimension."""
    typical: Shape
    """The proportions of the fallback shape."""
    operands: Callable[..., Sequence[Shape]]
    """The shapes of the tensors that a call reads."""
    result: Callable[..., Any]
    """How many elements it writes."""
    parts: Callable[..., Sequence[Calls]] | None = None
    """The same work in basic operators, for targets that lack this one."""
    flops: Callable[..., Any] | None = None
    """Basic operators have this in place of `parts`."""
    settings: int = 0
    """How many leading dimensions, such as a stride, never scale with the amount of work."""

    def elements(self, shape: Sequence[Any]) -> Any:
        """How many elements a call reads and writes."""
        return sum(map(math.prod, self.operands(*shape))) + self.result(*shape)

    @cached_property
    def cells(self) -> NDArray[np.int64]:
        """`[cells, dimensions]`: every grid shape, in the order of `numpy.ravel_multi_index`."""
        return np.stack(np.meshgrid(*self.grid.values(), indexing="ij"), -1).reshape(
            -1, len(self.grid)
        )

    def position(self, shape: Shape) -> list[float]:
        """Each dimension as a fractional index into its grid, linear in log size."""
        return [
            float(np.interp(math.log2(size), np.log2(values), range(len(values))))
            for size, values in zip(shape, self.grid.values(), strict=True)
        ]

    def nearest(self, shape: Shape) -> Shape:
        """The closest grid shape. A size halfway between two grid values takes the larger."""
        places = zip(self.position(shape), self.grid.values(), strict=True)
        return tuple(values[int(place + 0.5)] for place, values in places)

    def scaled(self, shape: Shape, factor: float) -> Shape:
        """`shape` with every dimension but the settings multiplied by `factor`."""
        sizes = (max(round(size * factor), 1) for size in shape[self.settings :])
        return (*shape[: self.settings], *sizes)
