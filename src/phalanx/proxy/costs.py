"""The cost model: the seconds that one call takes on the reference machine, at any shape.

A sum of non-negative terms (overhead, FLOPs, elements of each operand) extrapolates safely. A
smooth factor, fitted by kernel ridge regression, corrects it near the measured shapes, where
caches and the choice of algorithm matter.
"""

import json
import math
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from phalanx.core.errors import InputError
from phalanx.core.settings import Settings
from phalanx.proxy.catalogue import DIGEST, OPERATORS, flops
from phalanx.proxy.files import read_settings, write_file
from phalanx.proxy.operators import Floats, Operator, Shape

_MISALIGNMENT = 1.0
"""How far a size that is no multiple of 8 lies from one that is, in octaves."""


def terms(operator: Operator, shapes: Sequence[Any]) -> list[Any]:
    """What the time of a call is roughly linear in; `shapes` has an array for each dimension."""
    parts = operator.parts(*shapes) if operator.parts else []
    return [
        1,
        flops(operator.name, shapes),
        operator.result(*shapes),
        *map(math.prod, operator.operands(*shapes)),
        *(math.prod(shape[:-1]) for shape in operator.operands(*shapes)[:1]),
        *(times for _, _, times in parts[:1]),
        *(times * math.prod(shape) for _, shape, times in parts[:2]),
    ]


def closeness(sizes: Floats, others: Floats, reach: float) -> Floats:
    """`[len(sizes), len(others)]`: one dimension's factor of the Gaussian kernel."""
    octaves = np.log2(sizes)[:, None] - np.log2(others)
    misaligned = (sizes % 8 == 0)[:, None] != (others % 8 == 0)
    result: Floats = np.exp(-(octaves**2 + _MISALIGNMENT**2 * misaligned) / (2 * reach**2))
    return result


def similarity(shapes: Floats, others: Floats, reach: float) -> Floats:
    """The kernel between two `[count, dimensions]` lists of shapes."""
    result = np.ones((len(shapes), len(others)))
    for sizes, other_sizes in zip(shapes.T, others.T, strict=True):
        distinct, which = np.unique(sizes, return_inverse=True)
        result *= closeness(distinct, other_sizes, reach)[which]
    return result


class Fit(Settings):
    """The cost model of one operator."""

    rates: list[NonNegativeFloat]
    """Seconds for each of `terms`."""
    reach: PositiveFloat
    """The width of the correction's kernel, in octaves."""
    shapes: list[list[PositiveInt]]
    """The measured shapes, as one list for each dimension."""
    weights: list[Annotated[float, Field(ge=-1e3, le=1e3)]]
    """Each measured shape's weight in the logarithm of the correction."""
    nugget: Annotated[float, Field(ge=0, le=100)] = 0.0
    """The kernel's extra weight at a measured shape itself, which may be unlike its neighbours."""
    error: NonNegativeFloat
    """The median relative error on a measured shape when it is left out of the correction."""

    @property
    def centres(self) -> Floats:
        return np.array(self.shapes, float).T

    def trend(self, operator: Operator, shapes: Any) -> Any:
        """The seconds before correction."""
        return sum(map(math.prod, zip(self.rates, terms(operator, shapes), strict=True)))


class Costs(Settings):
    """A cost table, as `phalanx proxy calibrate` writes it. It depends on no private workload."""

    format_version: Literal[1] = 1
    catalogue: str = DIGEST
    machine: str
    """Where it was measured."""
    scale: PositiveFloat = 1.0
    """How much longer calls take in a real step than in a proxy."""
    call_overhead: NonNegativeFloat = 0.0
    """The seconds that Python and autograd add to each call in a real step."""
    step_overhead: NonNegativeFloat = 0.0
    """The seconds that they add once."""
    fits: dict[str, Fit]

    @model_validator(mode="after")
    def _fits_catalogue(self) -> Self:
        if self.catalogue != DIGEST or self.fits.keys() != OPERATORS.keys():
            raise InputError("it was measured for another catalogue; calibrate again")
        for name, fit in self.fits.items():
            operator = OPERATORS[name]
            sound = any(fit.rates) and len(fit.rates) == len(terms(operator, operator.typical))
            if not sound or list(map(len, fit.shapes)) != [len(fit.weights)] * len(operator.grid):
                raise InputError(f"the fit of {name} is malformed")
        return self

    @classmethod
    def read(cls, path: Path | None = None) -> "Costs":
        """The table at `path`, or else the reference table."""
        return _reference() if path is None else read_settings(cls, path, "cost table")

    def write(self, path: Path) -> None:
        write_file(path, json.dumps(self.table(), separators=(",", ":")).replace("},", "},\n"))

    def bare(self) -> "Costs":
        """The prices of the calls alone, with nothing for what surrounds them in a real step."""
        return self.replace(scale=1.0, call_overhead=0.0, step_overhead=0.0)

    def prices(self, operator: str, shapes: Any) -> Floats:
        """The seconds of one call at each of `[count, dimensions]` shapes."""
        fit, sizes = self.fits[operator], np.asarray(shapes, float)
        kernel = similarity(sizes, fit.centres, fit.reach)
        correction = np.exp((kernel + fit.nugget * (kernel == 1)) @ fit.weights)
        result: Floats = fit.trend(OPERATORS[operator], sizes.T) * correction
        return result

    def price(self, operator: str, shape: Shape) -> float:
        return float(self.prices(operator, [shape])[0])

    def grid_prices(self, operator: str) -> Floats:
        """The price of each of the operator's cells."""
        if operator not in self._grid_prices:
            self._grid_prices[operator] = self.prices(operator, OPERATORS[operator].cells)
        return self._grid_prices[operator]

    @cached_property
    def _grid_prices(self) -> dict[str, Floats]:
        return {}


@cache
def _reference() -> Costs:
    return Costs.read(Path(__file__).with_name("costs.json"))
