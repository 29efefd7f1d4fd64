"""The encoding that all parties share: declared in advance, or agreed from their summaries."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from phalanx.core import limits
from phalanx.core.errors import InputError, suggestion
from phalanx.core.settings import Settings
from phalanx.data.claims import commonest, pooled_moments, tolerable, vouched, widest
from phalanx.data.columns import Column, agree_columns, declared_columns
from phalanx.data.names import fold, in_order, label_key, listed, plain_label, positions
from phalanx.data.settings import DataSettings, Label, Scale, Task
from phalanx.data.summary import CROWD, Summary
from phalanx.kernels.jit import Array

__all__ = ["Schema", "Summary", "Task", "agree", "declared_schema", "undeclared"]

_OWN_CLASSES = 100
"""How many classes a party may add on its word alone, where that can do no harm."""


class Schema(Settings):
    """How any party's rows become model inputs and labels. It is saved with the model."""

    section = "schema"

    task: Task
    shape: tuple[int, ...]
    """Of one encoded row."""
    classes: tuple[Label, ...] = ()
    positive: tuple[Label, ...] = ()
    scale: Scale = "none"

    index_base: Literal[0, 1] = 0
    centre: tuple[float, ...] | None = None
    """For rows of numbers. Sparse ones are scaled but not centred, so that they stay sparse."""
    deviation: tuple[float, ...] | None = None

    columns: tuple[Column, ...] = ()
    """For tables: the columns that become features, in order."""
    header: tuple[str, ...] = ()
    """All the training tables' columns, by which a file without a header is read."""
    label: str | None = None
    notes: tuple[str, ...] = ()
    """What the user should know, such as which columns are left out."""

    @property
    def class_count(self) -> int:
        """The number of classes after encoding; 0 if labels are not classes."""
        return 2 if self.positive else len(self.classes)

    @property
    def outputs(self) -> int:
        """How many outputs a built-in model gets. Two classes, or a number, take one."""
        return self.class_count if self.class_count > 2 else 1

    @property
    def class_names(self) -> tuple[Label, ...]:
        """The label that each encoded class stands for. Merged labels are joined by `or`."""
        if not self.positive:
            return self.classes
        sides = positions(self.classes, self.positive) >= 0
        negative = [label for label, side in zip(self.classes, sides, strict=True) if not side]
        spelt = [label for label, side in zip(self.classes, sides, strict=True) if side]
        return tuple(
            side[0] if len(side) == 1 else " or ".join(map(str, side)) or "other"
            for side in (negative if len(negative) <= 5 else [], spelt or self.positive)
        )

    def describe(self) -> str:
        """For tables, in a sentence: what is predicted, and from how much."""
        classes = f" ({listed(self.class_names)})" if self.class_names else ""
        label = "the label" if self.label is None else repr(self.label)
        return f"Predicting {label}{classes} from {len(self.columns):,} columns."

    def encode_labels(self, labels: Array, origin: str) -> Array:
        """Class numbers, or numbers, according to the task."""
        if self.task == "classes":
            values, inverse = np.unique(labels, return_inverse=True)
            found = positions(values.tolist(), self.positive or self.classes)
            if self.positive:
                return (found >= 0).astype(np.int64)[inverse]
            if (found < 0).any():
                raise self.unknown_label(values[found.argmin()].item(), origin)
            return found[inverse]
        if labels.dtype.kind not in "biuf":
            text = next((v for v in labels.ravel().tolist() if isinstance(plain_label(v), str)), "")
            raise InputError(f"{origin}: this objective needs numbers as labels, not {text!r}")
        return labels.astype(np.float64) if self.task == "numbers" else labels

    def unknown_label(self, label: Label, place: str) -> InputError:
        return InputError(
            f"{place}: the label {plain_label(label)!r} is not among the training classes "
            f"({listed(self.classes)}); if it is a rare class, list them all in data.classes"
        )


def agree(
    train: Sequence[Summary],
    test: Sequence[Summary],
    declared: DataSettings,
    task: Task,
    byzantine: int = 0,
) -> Schema:
    """The encoding that the summaries support. Only its width depends on the test rows.

    Up to `byzantine` summaries may be lies. So a claim that does not fit is passed over here, and
    it is for the party whose rows do not fit the result to say so when it encodes them.
    """
    if declared.declared:
        return declared_schema(declared, task)
    liars = tolerable(byzantine, len(train))
    labels = _agree_labels(train, declared, task, liars)
    tables = commonest(bool(summary.columns) for summary in train)
    train = [summary for summary in train if bool(summary.columns) == tables]
    if tables:
        return _with_columns(task, declared, **labels, **_agree_table(train, declared, liars))
    shape, base = _agree_shape(train, [s for s in test if s.shape], declared, liars)
    schema = Schema(
        task=task, shape=shape, index_base=base, scale=declared.scale or "none", **labels
    )
    return _with_scaling(schema, train, liars) if schema.scale == "standard" else schema


def undeclared(declared: DataSettings, task: Task) -> list[str]:
    """What the `[data]` table must still give before the encoding needs no summaries."""
    wanted = []
    # With `positive` alone, a misspelt label would silently count as negative.
    if task == "classes" and declared.classes is None:
        wanted.append("data.classes, with every value of the label")
    if isinstance(declared.numeric, tuple):
        wanted.append("data.numeric as a table of name = [centre, deviation]")
    if isinstance(declared.categorical, tuple):
        wanted.append("data.categorical as a table of name = [categories]")
    if declared.numeric is None and declared.categorical is None:
        if declared.features is None:
            wanted.append(
                "data.features or, for tables, data.numeric (name = [centre, deviation]) and "
                "data.categorical (name = [categories])"
            )
        elif declared.scale == "standard":
            wanted.append('a data.scale that needs no statistics: "none" or "unit-rows"')
    return wanted


def declared_schema(declared: DataSettings, task: Task) -> Schema:
    """The encoding from the `[data]` table alone. Undeclared columns are not used.

    >>> declared_schema(DataSettings(features=123, classes=[-1, 1]), "classes").shape
    (123,)
    """
    if wanted := undeclared(declared, task):
        raise InputError(f"the encoding must be declared in full; give {'; and '.join(wanted)}")
    labels = _agree_labels([], declared, task, 0)
    scale = declared.scale or "standard"
    if columns := list(declared_columns(declared, scale).values()):
        return _with_columns(
            task,
            declared,
            **labels,
            scale=scale,
            columns=columns,
            header=declared.columns or (),
            label=declared.label if isinstance(declared.label, str) else None,
            notes=[f"Only the {len(columns)} declared columns are used."],
        )
    assert declared.features is not None
    base: Literal[0, 1] = 0 if declared.index_base == 0 else 1
    scale = declared.scale or "none"
    return Schema(task=task, shape=(declared.features,), index_base=base, scale=scale, **labels)


def _agree_labels(
    train: Sequence[Summary], declared: DataSettings, task: Task, liars: int
) -> dict[str, Any]:
    positive = tuple(map(plain_label, declared.positives))
    if task != "classes":
        if positive or declared.classes is not None:
            raise InputError("data.positive and data.classes need an objective that classifies")
        return {}
    claims = _with_one_spelling([summary.classes for summary in train], positive, liars)
    # One invented class would turn two into three, so a class needs witnesses. But extra names
    # cannot change which are positive, and without two witnessed classes there is no run to spoil.
    classes = vouched(claims, liars)
    if positive or len(classes) < 2:
        classes = vouched(claims, liars, _OWN_CLASSES)
    if declared.classes is not None:
        if len(classes) == 1 and len(set(map(label_key, declared.classes))) > 1:
            raise InputError(f"the training labels hold a single class ({listed(classes)})")
        classes = in_order(set(map(plain_label, declared.classes)))
    if len(classes) < 2 and (train or declared.classes is not None):
        raise _too_few_classes(classes, commonest(s.label for s in train) if train else None)
    if not positive and declared.classes is None and _are_amounts(classes, train):
        raise InputError(
            f"the label takes {len(classes):,} values, with few rows each; to predict a number, "
            'set objective.name = "squared-error", or list them in data.classes if they are classes'
        )
    if positive and classes and len(set(positions(classes, positive) >= 0)) < 2:
        raise InputError(
            f"data.positive ({listed(positive)}) must name some, but not all, of the labels "
            f"({listed(classes)})"
        )
    return {"classes": classes, "positive": positive}


def _with_one_spelling(
    claims: list[tuple[Label, ...]], positive: Sequence[Label], liars: int
) -> list[tuple[Label, ...]]:
    """The claims, less any that shares no label with those that show both sides of `positive`."""
    whole = [claim for claim in claims if len(set(positions(claim, positive) >= 0)) == 2]
    if len(whole) <= liars:
        return claims
    known = (*{label for claim in whole for label in claim}, *positive)
    return [claim if (positions(claim, known) >= 0).any() else () for claim in claims]


def _are_amounts(classes: Sequence[Label], train: Sequence[Summary]) -> bool:
    """Whether the labels are many rare numbers with gaps between them, unlike class numbers."""
    numbers = [value for value in classes if not isinstance(value, str)]
    rare = sum(summary.rows for summary in train) < CROWD * len(numbers)
    return len(numbers) > 20 and rare and max(numbers) - min(numbers) > 1.25 * len(numbers)


def _too_few_classes(classes: Sequence[Label], column: str | None) -> InputError:
    shown = f"a single class ({listed(classes)})" if classes else "no class"
    where, otherwise = "", ""
    if column is not None:
        where, otherwise = f" in column {column!r}", ", or name the right column in data.label"
    return InputError(
        f"the training labels{where} show {shown}, and classification needs two. A party names "
        f"only labels that {CROWD} of its rows share, so list rarer ones in data.classes, as in "
        f'["no", "yes"]{otherwise}'
    )


def _agree_table(train: Sequence[Summary], declared: DataSettings, liars: int) -> dict[str, Any]:
    present = {fold(name) for summary in train for name in summary.header}
    for name in declared.ignored:
        if isinstance(name, str) and fold(name) not in present:
            raise InputError(
                f"data.ignore names {name!r}, which no table has: {suggestion(name, present)}"
            )
    verbatim = commonest(summary.verbatim for summary in train)
    scale = declared.scale or ("none" if verbatim else "standard")
    columns, notes = agree_columns(train, declared, scale, liars)
    label = commonest(summary.label and fold(summary.label) for summary in train)
    return {
        "scale": scale,
        "columns": columns,
        "notes": notes,
        "header": commonest(summary.header for summary in train),
        "label": next((s.label for s in train if s.label and fold(s.label) == label), None),
    }


def _with_columns(task: Task, declared: DataSettings, **parts: Any) -> Schema:
    width = sum(len(column.categories) or 1 for column in parts["columns"])
    if declared.features not in (None, width):
        raise InputError(f"the columns make {width} features, not {declared.features}")
    return Schema(task=task, shape=(width,), **parts)


def _agree_shape(
    train: Sequence[Summary], test: Sequence[Summary], declared: DataSettings, liars: int
) -> tuple[tuple[int, ...], Literal[0, 1]]:
    indexed = [summary for summary in (*train, *test) if summary.lowest_index is not None]
    base = declared.index_base
    if base is None:
        # Counting from 0 costs one idle feature at worst, unless the width is declared.
        full = any(summary.shape[0] - 1 == declared.features for summary in indexed)
        zeros = max(sum(s.lowest_index == 0 for s in side) for side in (train, test))
        base = 1 if indexed and zeros <= (liars if full else 0) else 0
    shapes = [summary.shape for summary in train if summary.lowest_index is None]
    if len(shapes) > min(liars, len(train) - 1):
        shape = commonest(shapes)
    elif declared.features is not None:
        shape = (declared.features,)
    else:
        sides = ([s.shape[0] for s in side if s.lowest_index is not None] for side in (train, test))
        shape = (widest(next(sides), next(sides), liars) - base,)
    width = math.prod(shape)
    if declared.features not in (None, width):
        raise InputError(f"the data has {width} features, not {declared.features}")
    if not 0 < width <= limits.FEATURES:
        raise InputError(f"the data has {width:,} features; 1 to {limits.FEATURES:,} are allowed")
    return shape, base


def _with_scaling(schema: Schema, train: Sequence[Summary], liars: int) -> Schema:
    told = [summary for summary in train if summary.mean and summary.rows]
    if not told:
        raise InputError(
            f'data.scale = "standard" needs a party with {CROWD} rows or more, because fewer '
            'would show through their mean; set data.scale to "none" or "unit-rows"'
        )
    width = math.prod(schema.shape)
    claims = np.zeros((2, len(told), width))
    for party, summary in enumerate(told):
        first = 0 if summary.lowest_index is None else schema.index_base
        claim = np.array([summary.mean, summary.deviation])[:, first : first + width]
        claims[:, party, : claim.shape[1]] = claim
    counts = np.array([summary.rows for summary in told], np.float64)
    mean, deviation = pooled_moments(counts, claims[0], claims[1], liars)
    if sum(summary.sparse for summary in told) > tolerable(liars, len(told)):
        deviation = np.hypot(mean, deviation)
    else:
        schema = schema.replace(centre=mean.tolist())
    return schema.replace(deviation=np.where(deviation > 0, deviation, 1.0).tolist())
