"""Which rows each party holds, before encoding."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from phalanx.core.errors import InputError
from phalanx.core.random import Key
from phalanx.data.names import in_order, listed, positions
from phalanx.data.schema import Schema
from phalanx.data.settings import DataSettings, Task
from phalanx.data.source import Numbers, Source
from phalanx.data.split import deal_by_label, deal_evenly, hold_out, hold_out_groups
from phalanx.data.summary import CROWD, Summary, common_names, distinct_classes
from phalanx.kernels.jit import Array, Indices

_LEAST_ROWS, _MOST_SUMMARIES = 100, 100
"""Shares of a dealt file are summarised with their neighbours if they are fewer rows, or more."""


@dataclass(frozen=True)
class Holdings:
    """Party `i` holds `counts[i]` rows from `starts[i]` on, counting through `train` in order.

    Spans may coincide, so replicated rows are stored once.
    """

    train: Sequence[Source]
    test: Sequence[Source]
    starts: Indices
    counts: Indices
    dealt: bool = False
    """Whether the rows are one file, which a simulation has shared out."""

    def fingerprint(self) -> int:
        """Identifies the rows, so that a run is not resumed on others."""
        checksums = [source.fingerprint() for source in (*self.train, *self.test)]
        return zlib.crc32(str(checksums).encode())

    def summaries(self, declared: DataSettings, task: Task) -> dict[str, list[Summary]]:
        """What the parties tell of their `train` and `test` rows: nothing, if all is declared."""
        if declared.declared:
            return {"train": [], "test": []}
        layout = declared.replace(scale="none")
        test = [source.summary(layout, "raw").outline() for source in self.test]
        if not self.dealt:
            return {
                "train": [source.summary(declared, task) for source in self.train],
                "test": test,
            }
        # The dealer knows the classes, however few parties it dealt each of them to.
        (source,) = self.train
        known = {}
        if task == "classes":
            names = common_names(*distinct_classes(source.labels, source.origin), least=1)
            known["classes"] = in_order(names)
        shares = self._summarised_shares(source, declared)
        # One file has no secrets from itself, so a small one need not lose its categories.
        crowd = min(max(len(source.labels) // 10, 2), CROWD)
        train = [share.summary(declared, task, crowd).replace(**known) for share in shares]
        return {"train": train, "test": test}

    def _summarised_shares(self, source: Source, declared: DataSettings) -> Iterator[Source]:
        if isinstance(source, Numbers) and declared.scale != "standard":
            yield source
            return
        rows, first = len(source.labels), 0
        least = max(_LEAST_ROWS, rows // _MOST_SUMMARIES)
        for end in np.union1d(self.starts + self.counts, rows).tolist():
            if end == rows or min(end - first, rows - end) >= least:
                yield source.take(np.arange(first, end))
                first = end

    def check_labels(self, schema: Schema, declared: DataSettings) -> None:
        """Refuse a label that is not a class, and a test label that training never saw."""
        if schema.task != "classes":
            return
        known, checked = schema.classes, (*self.train, *self.test)
        if schema.positive and declared.classes is None:
            own = []
            for source in self.train:
                own += (spelt := np.unique(source.labels).tolist())
                if known and (positions(spelt, (*known, *schema.positive)) < 0).all():
                    raise InputError(
                        f"{source.origin} has none of the other parties' labels, only "
                        f"{listed(spelt)}; spell them alike, or list them all in data.classes and "
                        "the positive ones in data.positive"
                    )
            # Any other label is negative, and the rare ones were never named.
            known, checked = (*known, *schema.positive, *own), (*self.test,) if known else ()
        for source in checked:
            values, rows = np.unique(source.labels, return_index=True)
            if len(unknown := rows[positions(values.tolist(), known) < 0]):
                row = int(unknown.min())
                raise schema.unknown_label(source.labels[row].item(), source.place(row))


def deal(
    train: Source | Sequence[Source],
    test: Sequence[Source],
    declared: DataSettings,
    count: int,
    honest: int,
    key: Key,
) -> Holdings:
    """Give each of `count` parties its rows: one source is split, and a list is taken as it is.

    Rows go to the first `honest` parties. Attackers without a source of their own reuse those.
    """
    sources = list(train) if isinstance(train, Sequence) else [train]
    if declared.test_fraction is not None:
        if test:
            raise InputError("give either test data or data.test_fraction, not both")
        sources, test = _hold_out(sources, declared.test_fraction, key)
    if isinstance(train, Sequence):
        _check_one_each(len(sources), declared, count, honest)
    elif declared.split != "replicate":
        source, counts = _split(sources[0], declared, honest, key.generator("split"))
        return replace(_with_spans([source], test, counts, np.arange(count) % honest), dealt=True)
    distinct = {id(source): source for source in sources}
    position = {identity: index for index, identity in enumerate(distinct)}
    counts = np.array([len(source.labels) for source in distinct.values()])
    share = np.resize([position[id(source)] for source in sources], count)
    holdings = _with_spans(list(distinct.values()), test, counts, share)
    return replace(holdings, dealt=not isinstance(train, Sequence))


def _hold_out(
    sources: list[Source], fraction: float, key: Key
) -> tuple[list[Source], list[Source]]:
    """Parties that share a source hold out the same rows, so that none trains on a test row."""
    halves: dict[int, list[Source]] = {}
    sides: dict[str, bool] = {}
    for index, source in enumerate(sources):
        if id(source) not in halves:
            rng, labels = key.generator("test rows", step=index), _strata(source)
            if (groups := source.groups) is None:
                tested = hold_out(labels, fraction, rng)
            else:
                tested = hold_out_groups(labels, groups, fraction, rng, sides)
            if tested.all() or not tested.any():
                raise InputError(
                    f"{source.origin}: data.test_fraction = {fraction} leaves one side of its "
                    f"{len(labels)} rows empty"
                )
            rows = np.flatnonzero(~tested), np.flatnonzero(tested)
            halves[id(source)] = [source.take(half) for half in rows]
    return [halves[id(source)][0] for source in sources], [half[1] for half in halves.values()]


def _strata(source: Source) -> Array:
    """The labels, with text as ranks that do not depend on its spelling."""
    if source.labels.dtype.kind != "U":
        return source.labels
    values, inverse = np.unique(source.labels, return_inverse=True)
    names = in_order(common_names(values.tolist(), [1] * len(values), least=1))
    return positions(values.tolist(), names)[inverse]


def _check_one_each(sources: int, declared: DataSettings, count: int, honest: int) -> None:
    if not honest <= sources <= count:
        raise InputError(
            f"there is data for {sources} parties, but parties.count is {count} with {honest} "
            "honest; each honest party needs its own, and only attackers may go without"
        )
    if declared.split != "iid":
        raise InputError(f'data.split = "{declared.split}" needs a single file, not one per party')


def _split(
    source: Source, declared: DataSettings, parties: int, rng: np.random.Generator
) -> tuple[Source, Indices]:
    rows = len(source.labels)
    if rows < parties:
        raise InputError(f"{source.origin} has {rows} rows, too few for {parties} honest parties")
    if declared.split == "dirichlet":
        distinct_classes(source.labels, source.origin)
        owners = deal_by_label(_strata(source), parties, declared.alpha, rng)
    else:
        owners = deal_evenly(rows, parties, rng)
    return source.take(np.argsort(owners, kind="stable")), np.bincount(owners)


def _with_spans(
    train: Sequence[Source], test: Sequence[Source], counts: Indices, share: Indices
) -> Holdings:
    return Holdings(train, test, (np.cumsum(counts) - counts)[share], counts[share])
