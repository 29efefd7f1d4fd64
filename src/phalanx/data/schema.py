"""The encoding that all parties share, and how it is agreed from their summaries."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import NonNegativeInt

from phalanx.core import limits
from phalanx.core.errors import InputError
from phalanx.core.settings import Settings
from phalanx.data.settings import DataSettings, Label, Scale
from phalanx.kernels.jit import Array

Task = Literal["classes", "numbers", "raw"]
"""What labels mean to an objective. Raw labels reach a user's loss as they were given."""


class Summary(Settings):
    """What is told about one source's rows, so that an encoding can be agreed."""

    rows: NonNegativeInt
    shape: tuple[NonNegativeInt, ...]
    """Of one row. For indexed rows, one more than the largest index."""
    lowest_index: Literal[0, 1] | None = None
    """Set for indexed (LIBSVM) rows: 0 if any of them uses that index."""
    classes: tuple[Label, ...] = ()
    mean: tuple[float, ...] | None = None
    """Absent for sparse rows, which are scaled but not centred so that they stay sparse."""
    mean_square: tuple[float, ...] | None = None


class Schema(Settings):
    """How any party's rows become model inputs and labels. It is saved with the model."""

    task: Task
    shape: tuple[int, ...]
    """Of one encoded row."""
    index_base: Literal[0, 1] = 0
    classes: tuple[Label, ...] = ()
    positive: tuple[Label, ...] = ()
    scale: Scale = "none"
    centre: tuple[float, ...] | None = None
    deviation: tuple[float, ...] | None = None

    @property
    def class_count(self) -> int:
        """The number of classes after encoding; 0 if labels are not classes."""
        return 2 if self.positive else len(self.classes)

    def encode_labels(self, labels: Array, origin: str) -> Array:
        """Class numbers, or numbers, according to the task."""
        if self.task == "classes":
            values, inverse = np.unique(labels, return_inverse=True)
            number = {label: index for index, label in enumerate(self.classes)}
            if self.positive:
                number = {label: int(label in self.positive) for label in self.classes}
            for value in values.tolist():
                if value not in number:
                    raise InputError(
                        f"{origin}: the label {plain_label(value)!r} is not among the training "
                        f"classes ({_listed(self.classes)})"
                    )
            return np.array([number[value] for value in values.tolist()], np.int64)[inverse]
        if labels.dtype.kind not in "biuf":
            raise InputError(f"{origin}: this objective needs numbers as labels, not text")
        return labels.astype(np.float64) if self.task == "numbers" else labels


def plain_label(value: Label) -> Label:
    """One spelling for each label: 1.0 and True are both 1."""
    return int(value) if not isinstance(value, str) and value == int(value) else value


def agree(
    train: Sequence[Summary], test: Sequence[Summary], declared: DataSettings, task: Task
) -> Schema:
    """The encoding that fits every source. Classes and scaling come from training rows alone."""
    shape, index_base = _agree_shape([*train, *test], declared.features)
    schema = Schema(task=task, shape=shape, index_base=index_base, scale=declared.scale or "none")
    if task == "classes":
        schema = schema.replace(**_agree_classes(train, declared))
    elif declared.positive is not None or declared.classes is not None:
        raise InputError("data.positive and data.classes need an objective that classifies")
    if schema.scale == "standard":
        schema = schema.replace(**_agree_scaling(train, schema))
    return schema


def _agree_shape(
    summaries: Sequence[Summary], features: int | None
) -> tuple[tuple[int, ...], Literal[0, 1]]:
    indexed = [summary for summary in summaries if summary.lowest_index is not None]
    base: Literal[0, 1] = 1 if indexed and all(s.lowest_index for s in indexed) else 0
    shapes = {summary.shape for summary in summaries if summary.lowest_index is None}
    if len(shapes) > 1:
        raise InputError(f"the rows differ in shape: {' and '.join(map(str, sorted(shapes)))}")
    used = max((summary.shape[0] - base for summary in indexed), default=0)
    shape = shapes.pop() if shapes else (features or used,)
    width = math.prod(shape)
    if used > width or features not in (None, width):
        raise InputError(f"the data has {max(used, width)} features, not {features or width}")
    if not 0 < width <= limits.FEATURES:
        raise InputError(f"the data has {width:,} features; 1 to {limits.FEATURES:,} are allowed")
    return shape, base


def _agree_classes(train: Sequence[Summary], declared: DataSettings) -> dict[str, object]:
    seen = {label for summary in train for label in summary.classes}
    named = seen if declared.classes is None else set(map(plain_label, declared.classes))
    classes = tuple(sorted(named, key=lambda label: (isinstance(label, str), label)))
    if len(classes) < 2 or len(seen) == 1:
        raise InputError(
            f"the training labels hold a single class ({_listed(tuple(seen or named))}); "
            "classification needs at least two"
        )
    if declared.positive is None:
        return {"classes": classes}
    given = declared.positive if isinstance(declared.positive, tuple) else (declared.positive,)
    positive = tuple(map(plain_label, given))
    if not set(positive) & named or named <= set(positive):
        raise InputError(
            f"data.positive ({_listed(positive)}) must name some, but not all, of the labels "
            f"({_listed(classes)})"
        )
    return {"classes": classes, "positive": positive}


def _agree_scaling(train: Sequence[Summary], schema: Schema) -> dict[str, object]:
    width = math.prod(schema.shape)

    def pooled(moments: Sequence[tuple[float, ...] | None]) -> Array:
        total = np.zeros(width)
        for summary, moment in zip(train, moments, strict=True):
            values = np.array(moment)[0 if summary.lowest_index is None else schema.index_base :]
            total[: len(values)] += summary.rows * values
        return total / sum(summary.rows for summary in train)

    square = pooled([summary.mean_square for summary in train])
    centred = all(summary.mean is not None for summary in train)
    centre = pooled([summary.mean for summary in train]) if centred else np.zeros(width)
    variance = square - centre**2
    deviation = np.sqrt(np.where(variance > 1e-14 * square, variance, 1.0))
    return {"centre": centre.tolist() if centred else None, "deviation": deviation.tolist()}


def _listed(labels: Sequence[Label]) -> str:
    return ", ".join(map(repr, labels[:12])) + (", ..." if len(labels) > 12 else "")
