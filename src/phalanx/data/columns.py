"""How each column of a table becomes features, as declared or as the parties' summaries show."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from phalanx.core.errors import InputError
from phalanx.core.settings import Settings
from phalanx.data.claims import commonest, pooled_moments, vouched
from phalanx.data.names import fold, listed, plain_label
from phalanx.data.settings import DataSettings, Label, Scale
from phalanx.data.summary import CROWD, ColumnSummary, Summary

BOUND = 100.0
"""Under a scale that the parties claimed, values are cut off at this many deviations."""
_OWN_CATEGORIES = 20
"""How many categories a party may add to a column on its word alone."""


class Column(Settings):
    """One feature for a column of numbers, or one for each category."""

    name: str
    categories: tuple[Label, ...] = ()
    """Empty for numbers. A missing or unknown category sets none of the features."""
    fill: float = 0.0
    """Stands in for a missing number."""
    centre: float = 0.0
    deviation: float = 1.0
    bound: float | None = None

    @property
    def features(self) -> list[str]:
        return [f"{self.name}={category}" for category in self.categories] or [self.name]


def declared_columns(declared: DataSettings, scale: Scale) -> dict[str, Column]:
    """The columns whose encoding the experiment gives in full, by their folded names."""
    columns = [_numeric(name, *pair, scale, None) for name, pair in declared.scalings.items()]
    for name, categories in declared.categories.items():
        if not categories:
            raise InputError(f"data.categorical declares no categories for {name!r}")
        distinct = tuple(dict.fromkeys(map(plain_label, categories)))
        columns.append(Column(name=name, categories=distinct))
    named = {fold(column.name): column for column in columns}
    if len(named) < len(columns):
        raise InputError("data.numeric and data.categorical declare a column twice")
    return named


def agree_columns(
    train: Sequence[Summary], declared: DataSettings, scale: Scale, liars: int
) -> tuple[list[Column], list[str]]:
    """The columns in the commonest order, and notes on those that are left out."""
    claims: defaultdict[str, list[ColumnSummary]] = defaultdict(list)
    for summary in train:
        for claim in summary.columns:
            claims[fold(claim.name)].append(claim)
    order = commonest(tuple(fold(column.name) for column in s.columns) for s in train)
    given = declared_columns(declared, scale)
    columns: list[Column] = []
    left_out: defaultdict[str, list[str]] = defaultdict(list)
    for key in dict.fromkeys([*order, *claims, *given]):
        column = given.get(key) or _learn(claims[key], scale, liars)
        if isinstance(column, Column):
            columns.append(column)
        else:
            left_out[column].append(claims[key][0].name)
    notes = [f"Columns left out ({listed(names)}): {why}." for why, names in left_out.items()]
    if not columns:
        raise InputError(" ".join(["no column can be used as a feature.", *notes]))
    return columns, notes


def _learn(claims: Sequence[ColumnSummary], scale: Scale, liars: int) -> Column | str:
    """The column's encoding, or the reason why it has none."""
    if len(claims) <= liars:
        return "too few parties have them"
    kinds: list[str] = [claim.kind for claim in claims if claim.kind != "empty"]
    if not kinds:
        return "they hold no values"
    name = commonest(claim.name for claim in claims)
    kind = max(("numeric", "categorical", "identifier"), key=kinds.count)
    if kind == "identifier":
        return "they look like identifiers; data.numeric or data.categorical brings them in"
    if kind == "categorical":
        categories = vouched([claim.categories for claim in claims], liars, _OWN_CATEGORIES)
        if categories:
            return Column(name=name, categories=categories)
        return (
            f"no value fills {CROWD} rows at one party; to use them, declare data.categorical.NAME "
            '= ["a", "b"]'
        )
    told = [(claim.count, claim.mean, claim.deviation) for claim in claims if claim.count]
    if not told:
        if scale != "standard":
            return Column(name=name)
        return (
            f"no party has {CROWD} values to scale them by; to use them, declare data.numeric.NAME "
            '= [centre, deviation], or set data.scale = "none"'
        )
    counts, means, deviations = np.array(told).T
    mean, deviation = pooled_moments(counts, means[:, None], deviations[:, None], liars)
    return _numeric(name, mean[0], deviation[0] or 1.0, scale, BOUND)


def _numeric(name: str, mean: float, deviation: float, scale: Scale, bound: float | None) -> Column:
    if scale != "standard":
        return Column(name=name, fill=mean)
    return Column(name=name, fill=mean, centre=mean, deviation=deviation, bound=bound)
