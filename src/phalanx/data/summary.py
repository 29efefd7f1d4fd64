"""What a party tells about its rows. It comes from strangers, so every field is bounded."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from phalanx.core import limits
from phalanx.core.errors import InputError
from phalanx.core.settings import Settings
from phalanx.data.names import fold, in_order, label_key, plain_label, positions
from phalanx.data.settings import DataSettings, Label
from phalanx.kernels.jit import Array

CROWD = 10
"""A name or a statistic leaves a party only if this many of its rows stand behind it."""
COLUMNS = 50_000
CATEGORIES = 1000
"""The most that one party may name for one column."""
NAME_LENGTH = 1000
MAGNITUDE = 1e100
"""Numbers up to this size can be squared and summed without overflow."""
_CODES = frozenset(range(-1, 1000))
"""Labels that only number the classes, and so name nothing."""

Kind = Literal["numeric", "categorical", "identifier", "empty"]
_Count = Annotated[int, Field(strict=True, ge=0, le=10**12)]
_Size = Annotated[int, Field(strict=True, ge=0, le=limits.FEATURES + 1)]
_Mean = Annotated[float, Field(strict=True, ge=-MAGNITUDE, le=MAGNITUDE)]
_Deviation = Annotated[float, Field(strict=True, ge=0, le=MAGNITUDE)]
_Name = Annotated[str, Field(strict=True, max_length=NAME_LENGTH)]
_Label = Annotated[int, Field(strict=True, ge=-(10**100), le=10**100)] | _Mean | _Name


class ColumnSummary(Settings):
    """What is told about one column of a table."""

    section = "summary.columns"

    name: _Name
    kind: Kind
    count: _Count = 0
    """How many numbers `mean` and `deviation` describe; 0 if they are withheld."""
    mean: _Mean = 0.0
    deviation: _Deviation = 0.0
    categories: tuple[_Label, ...] = Field(default=(), max_length=CATEGORIES)
    """The commonest first."""


class Summary(Settings):
    """What is told about one party's rows, so that an encoding can be agreed."""

    section = "summary"

    rows: _Count
    classes: tuple[_Label, ...] = Field(default=(), max_length=limits.CLASSES)

    shape: tuple[_Size, ...] = Field(default=(), max_length=8)
    """Of one row of numbers. For indexed rows, one more than the largest index."""
    lowest_index: Literal[0, 1] | None = None
    """Set for indexed (LIBSVM) rows: 0 if any of them uses that index."""
    sparse: bool = False
    mean: tuple[_Mean, ...] | None = None
    deviation: tuple[_Deviation, ...] | None = None

    columns: tuple[ColumnSummary, ...] = Field(default=(), max_length=COLUMNS)
    """A table's possible features."""
    header: tuple[_Name, ...] = Field(default=(), max_length=COLUMNS)
    """The names of all a table's columns."""
    label: _Name | None = None
    verbatim: bool = False
    """Set for a data frame of numbers alone, which by default reaches the model as it is."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.shape) == bool(self.columns):
            raise InputError("a summary describes either a shape or columns")
        if self.lowest_index is not None and len(self.shape) != 1:
            raise InputError("a summary of indexed rows has a shape of one number")
        lengths = {None if part is None else len(part) for part in (self.mean, self.deviation)}
        if lengths not in ({None}, {math.prod(self.shape)}):
            raise InputError("a summary needs one mean and one deviation for each feature")
        if len({fold(column.name) for column in self.columns}) < len(self.columns):
            raise InputError("a summary names a column twice")
        return self

    def outline(self) -> Self:
        """Only the layout, which is all that test rows may contribute."""
        columns = [ColumnSummary(name=column.name, kind="empty") for column in self.columns]
        return self.replace(classes=(), mean=None, deviation=None, columns=columns)


def check_magnitude(values: Array, origin: str) -> None:
    if max(-float(values.min(initial=0)), float(values.max(initial=0))) > MAGNITUDE:
        raise InputError(f"{origin} holds a number larger than {MAGNITUDE:.0e}")


def moments(values: Array, origin: str) -> tuple[Array, Array]:
    """The mean and standard deviation along the first axis; exact for a constant."""
    check_magnitude(values, origin)
    shifted = np.subtract(values, values[0], dtype=np.float64)
    return values[0] + shifted.mean(axis=0), shifted.std(axis=0)


def common_names(names: Iterable[Label], counts: Iterable[int], least: int = CROWD) -> list[Label]:
    """The names that `least` rows share, commonest first, each in its commonest spelling."""
    totals: Counter[Label] = Counter()
    spellings: dict[Label, Label] = {}
    for name, count in sorted(zip(names, counts, strict=True), key=lambda pair: -pair[1]):
        if count and len(str(name)) <= NAME_LENGTH:
            totals[key := label_key(name)] += count
            spellings.setdefault(key, plain_label(name))
    common = in_order(key for key, total in totals.items() if total >= least)
    return [spellings[key] for key in sorted(common, key=lambda key: -totals[key])]


def distinct_classes(labels: Array, origin: str) -> tuple[list[Label], list[int]]:
    """The label values in use and their counts; refuses labels that cannot be classes."""
    if labels.ndim != 1:
        raise InputError(f"{origin}: expected one class for each row, got shape {labels.shape}")
    values, counts = np.unique(labels, return_counts=True)
    continuous = values.dtype.kind == "f" and len(values) > 20 and (values % 1).any()
    if continuous or len(values) > limits.CLASSES:
        raise InputError(
            f"{origin}: the label takes {len(values):,} values, which cannot be classes; name "
            "the right column in data.label or, to predict a number, set objective.name = "
            '"squared-error"'
        )
    return [plain_label(value) for value in values.tolist()], counts.tolist()


def told_classes(labels: Array, origin: str, declared: DataSettings) -> tuple[Label, ...]:
    """The classes that may be named: common ones, declared ones and plain class numbers."""
    values, counts = distinct_classes(labels, origin)
    public = positions(values, (*(declared.classes or ()), *declared.positives)) >= 0
    weights = [
        count + CROWD * bool(known or label_key(value) in _CODES)
        for value, count, known in zip(values, counts, public, strict=True)
    ]
    return in_order(common_names(values, weights))
