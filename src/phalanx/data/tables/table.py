"""A sheet whose columns have their roles: label, party, group and features."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from phalanx.core.errors import InputError
from phalanx.data.names import fold, in_order, label_key, listed, positions
from phalanx.data.schema import Schema
from phalanx.data.settings import ColumnName, DataSettings, Task
from phalanx.data.source import Matrix, checksum
from phalanx.data.split import rows_by_owner
from phalanx.data.summary import (
    CATEGORIES,
    CROWD,
    ColumnSummary,
    Kind,
    Summary,
    common_names,
    moments,
    told_classes,
)
from phalanx.data.tables.cells import Sheet
from phalanx.data.tables.encode import encode
from phalanx.data.tables.kinds import kind_of, not_a_number, numbers_of
from phalanx.kernels.jit import Array, Indices


@dataclass(frozen=True)
class Table:
    """Some rows of a sheet. Taking rows copies no cells."""

    sheet: Sheet
    origin: str
    rows: Indices
    labels: Array
    kinds: Mapping[int, Kind]
    """For the position of each possible feature."""
    chosen: frozenset[int]
    """The positions whose kind was declared."""
    label: int | None
    group: int | None
    party: str | None = None
    """The rows' value in the party column."""
    verbatim: bool = False

    @classmethod
    def of(cls, sheet: Sheet, declared: DataSettings, labels: Array | None = None) -> Self:
        """Give the columns their roles. With `labels`, no column is the label."""
        group, party = (
            None if column is None else sheet.position(column, f"which data.{key} names")
            for key, column in (("group", declared.group), ("party", declared.party))
        )
        label = None if labels is not None else label_position(sheet, declared)
        # A name to ignore may be in some tables only; `agree` sees to it that one has it.
        ignored = (
            sheet.find(c) if isinstance(c, str) else sheet.position(c, "which data.ignore names")
            for c in declared.ignored
        )
        taken = {label, group, party, *ignored}
        chosen = _chosen_kinds(sheet, declared)
        if clash := sorted(chosen.keys() & (taken - {party})):
            raise InputError(
                f"{sheet.origin}: {sheet.names[clash[0]]!r} is declared as a feature, but it is "
                "also the label, the group or ignored; is data.label right?"
            )
        free = [index for index in range(len(sheet.names)) if index not in taken]
        kinds = chosen | {
            i: kind_of(sheet, i) for i in free if i not in chosen and not declared.declared
        }
        if not kinds and not declared.declared:
            raise InputError(
                f"{sheet.origin} has no column besides {listed(sheet.names)[:80]} to learn from; "
                "if it was misread, set data.delimiter or data.format"
            )
        if labels is None:
            assert label is not None
            labels = _labels(sheet, label)
        elif len(labels) != sheet.length:
            raise InputError(f"{sheet.origin} has {sheet.length} rows but {len(labels)} labels")
        rows, kinds = np.arange(sheet.length), dict(sorted(kinds.items()))
        return cls(sheet, sheet.origin, rows, labels, kinds, frozenset(chosen), label, group)

    @property
    def groups(self) -> Array | None:
        if self.group is None:
            return None
        codes, names = _complete(self.sheet, self.group, "group")
        return np.array([str(label_key(name)) for name in names])[codes[self.rows]]

    def by_party(self, column: ColumnName) -> dict[str, Self]:
        """Each party's rows, under its folded name, in the order of the names."""
        codes, names = _complete(self.sheet, self.sheet.position(column, "the party"), "party")
        parties = in_order(common_names(names, np.bincount(codes, minlength=len(names)), 1))
        owners = positions(names, parties)[codes[self.rows]]
        return {
            str(label_key(name)): replace(
                self.take(rows), origin=f"{self.origin} ({name})", party=str(name)
            )
            for name, rows in zip(parties, rows_by_owner(owners), strict=True)
        }

    def place(self, row: int) -> str:
        return self.sheet.place(int(self.rows[row]))

    def take(self, rows: Indices) -> Self:
        return replace(self, rows=self.rows[rows], labels=self.labels[rows])

    def summary(self, declared: DataSettings, task: Task, crowd: int = CROWD) -> Summary:
        given = {self.sheet.find(name) for name in (*declared.scalings, *declared.categories)}
        ordered = np.sort(self.rows)
        columns = [
            ColumnSummary(name=self.sheet.names[position], kind=kind)
            if position in given
            else ColumnSummary(
                name=self.sheet.names[position], **self._describe(position, ordered, crowd)
            )
            for position, kind in self.kinds.items()
        ]
        if task == "numbers" and self.label is not None:
            numbers_of(self.sheet, self.label)
        return Summary(
            rows=len(self.rows),
            classes=told_classes(self.labels, self.origin, declared) if task == "classes" else (),
            columns=tuple(columns),
            header=tuple(self.sheet.names),
            label=None if self.label is None else self.sheet.names[self.label],
            verbatim=self.verbatim,
        )

    def _describe(self, position: int, rows: Indices, crowd: int) -> dict[str, Any]:
        kind = self.kinds[position]
        if kind == "numeric":
            values = numbers_of(self.sheet, position)[rows]
            values = values[~np.isnan(values)]
            if len(values) >= crowd:
                place = f"{self.origin}, column {self.sheet.names[position]!r},"
                mean, deviation = map(float, moments(values, place))
                return {"kind": kind, "count": len(values), "mean": mean, "deviation": deviation}
        elif kind == "categorical":
            codes, names = self.sheet.columns[position].categories
            if codes is not None:
                counts = np.bincount(codes[rows].astype(np.int64) + 1, minlength=len(names) + 1)[1:]
                used = np.flatnonzero(counts)
                unique = len(used) > CATEGORIES and 2 * len(used) > counts.sum()
                if unique and position not in self.chosen:
                    return {"kind": "identifier"}
                common = common_names(
                    [names[index] for index in used.tolist()], counts[used].tolist(), crowd
                )
                if len(common) > CATEGORIES and position not in self.chosen:
                    return {"kind": "identifier"}
                return {"kind": kind, "categories": common[:CATEGORIES]}
        return {"kind": kind}

    def encode(self, schema: Schema) -> Matrix:
        sheet = self.sheet
        if schema.label and self.label is not None:
            label = sheet.names[self.label]
            if fold(label) != fold(schema.label):
                raise InputError(
                    f"{sheet.origin}: its label would be {label!r}, but that of the other tables "
                    f"is {schema.label!r}; name the column in data.label"
                )
        numeric = {position for position, kind in self.kinds.items() if kind == "numeric"}
        for column in schema.columns:
            if column.categories and (position := sheet.find(column.name)) in numeric:
                assert position is not None
                if positions(sheet.columns[position].categories[1], column.categories).max() < 0:
                    raise InputError(
                        f"{sheet.origin}: column {column.name!r} holds numbers, but in the other "
                        f"tables it holds {listed(column.categories)}; recode it, or list it in "
                        "data.categorical"
                    )
        return encode(sheet, self.rows, schema)

    def fingerprint(self) -> int:
        parts = [self.rows, self.labels]
        for position in self.kinds:
            cells = self.sheet.columns[position]
            parts += [part for part in (cells.numbers, cells.codes) if part is not None]
            parts.append(np.frombuffer(repr(cells.texts).encode(), np.uint8))
        return checksum(parts)


def label_position(sheet: Sheet, declared: DataSettings) -> int:
    """The declared label, or else the last column that has no other role."""
    if declared.label is not None:
        return sheet.position(declared.label, "which data.label names")
    others = (declared.group, declared.party, *declared.ignored)
    taken = {sheet.find(column) for column in others if column is not None}
    free = [position for position in range(len(sheet.names)) if position not in taken]
    # Without a header, a trailing separator looks like one more column.
    return max((p for p in free if sheet.headed or not sheet.columns[p].is_empty), default=0)


def _chosen_kinds(sheet: Sheet, declared: DataSettings) -> dict[int, Kind]:
    kinds: dict[int, Kind] = {}
    for column in declared.numeric or ():
        kinds[position := sheet.position(column, "which data.numeric names")] = "numeric"
        numbers_of(sheet, position)
    for column in declared.categorical or ():
        if (position := sheet.position(column, "which data.categorical names")) in kinds:
            raise InputError(f"data.numeric and data.categorical both name {column!r}")
        kinds[position] = "categorical"
    return kinds


def _labels(sheet: Sheet, position: int) -> Array:
    cells = sheet.columns[position]
    if cells.codes is None and cells.numbers is not None and not np.isnan(cells.numbers).any():
        numbers = cells.numbers.astype(np.float64)
        whole = np.abs(numbers).max() < 2**53 and not (numbers % 1).any()
        return numbers.astype(np.int64) if whole else numbers
    codes, names = _complete(sheet, position, "label")
    if len(names) - len(cells.texts) > 20:
        row = int(np.argmax(codes < len(cells.texts)))
        raise not_a_number(str(names[codes[row]]), sheet.place(row, position))
    return np.array([str(name) for name in names])[codes]


def _complete(sheet: Sheet, position: int, role: str) -> tuple[Array, list[Any]]:
    """The codes and names of a column that may have no gaps."""
    codes, names = sheet.columns[position].categories
    if codes is None or codes.min() < 0:
        place = sheet.place(0 if codes is None else int(codes.argmin()), position)
        raise InputError(
            f"{place}: the {role} is missing; fill it in or delete the row (data.missing lists "
            "what counts as missing)"
        )
    return codes, list(names)
