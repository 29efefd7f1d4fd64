"""Which rows each party holds, before encoding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from phalanx.core.errors import InputError
from phalanx.core.random import Key
from phalanx.data.settings import DataSettings
from phalanx.data.source import Source, distinct_classes
from phalanx.data.split import deal_by_label, deal_evenly, hold_out
from phalanx.kernels.jit import Indices


@dataclass(frozen=True)
class Holdings:
    """Party `i` holds `counts[i]` rows from `starts[i]` on, counting through `train` in order.

    Spans may coincide, so replicated rows are stored once.
    """

    train: Sequence[Source]
    test: Sequence[Source]
    starts: Indices
    counts: Indices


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
        return _with_spans([source], test, counts, np.arange(count) % honest)
    distinct = {id(source): source for source in sources}
    position = {identity: index for index, identity in enumerate(distinct)}
    counts = np.array([len(source.labels) for source in distinct.values()])
    share = np.resize([position[id(source)] for source in sources], count)
    return _with_spans(list(distinct.values()), test, counts, share)


def _hold_out(
    sources: list[Source], fraction: float, key: Key
) -> tuple[list[Source], list[Source]]:
    """Parties that share a source hold out the same rows, so that none trains on a test row."""
    halves: dict[int, list[Source]] = {}
    for index, source in enumerate(sources):
        if id(source) not in halves:
            rows = hold_out(source.labels, fraction, key.generator("test rows", step=index))
            halves[id(source)] = [source.take(half) for half in rows]
    return [halves[id(source)][0] for source in sources], [half[1] for half in halves.values()]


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
        owners = deal_by_label(source.labels, parties, declared.alpha, rng)
    else:
        owners = deal_evenly(rows, parties, rng)
    return source.take(np.argsort(owners, kind="stable")), np.bincount(owners)


def _with_spans(
    train: Sequence[Source], test: Sequence[Source], counts: Indices, share: Indices
) -> Holdings:
    return Holdings(train, test, (np.cumsum(counts) - counts)[share], counts[share])
