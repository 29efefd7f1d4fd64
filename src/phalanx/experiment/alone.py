"""What each party of a simulation would have got by training on its own rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from phalanx.core.errors import InputError, RunError
from phalanx.data.holdings import Holdings
from phalanx.data.tables.table import Table
from phalanx.experiment.schema import Experiment

_MOST_PARTIES = 20
_KEPT = ("rounds", "dtype", "device", "seed", "data", "model", "objective")


@dataclass(frozen=True)
class Comparison:
    """Describes the parties for `summary.json`, once the run itself has finished."""

    experiment: Experiment
    holdings: Holdings
    simulate: Callable[[Experiment, Holdings], dict[str, Any]]
    """Runs an experiment and gives its summary."""
    reported: bool
    """Whether the run writes a report. Without one, parties train alone only if asked to."""

    def __post_init__(self) -> None:
        if self.experiment.alone and self._private:
            raise InputError("alone = true would report on models trained without privacy")
        if self.experiment.alone and not self.holdings.test:
            raise InputError("alone = true needs data.test or data.test_fraction")

    @property
    def _private(self) -> bool:
        return getattr(self.experiment, "privacy", None) is not None

    def __call__(self) -> dict[str, Any]:
        experiment, holdings = self.experiment, self.holdings
        honest = experiment.parties.count - experiment.attackers
        parties = np.unique(holdings.starts[:honest], return_index=True)[1].tolist()
        wanted = experiment.alone
        if self._private or not holdings.test or (len(parties) > _MOST_PARTIES and not wanted):
            return {}
        if wanted is None:
            wanted = self.reported and len(parties) > 1 and isinstance(holdings.train[0], Table)
        own_tests = not holdings.dealt and len(holdings.test) == len(holdings.train) > 1
        entries = []
        for source, party in enumerate(parties):
            name = f"party {party}" if holdings.dealt else _name(holdings, source)
            entry: dict[str, Any] = {
                "party": party,
                "name": name,
                "rows": int(holdings.counts[party]),
            }
            if own_tests:
                entry["test_set"] = source
            try:
                summary = self._alone(party) if wanted else None
            except KeyboardInterrupt:  # the run itself is complete, and must still be written
                summary, wanted = None, False
            if summary is not None:
                entry["alone"] = _scores(summary["final"])
                if own_tests:
                    entry["alone_on_own_rows"] = _scores(summary["test_by_party"][source])
            entries.append(entry)
        return {"parties": entries}

    def _alone(self, party: int) -> dict[str, Any] | None:
        """The run's method at one party or, if it needs company, the default method."""
        experiment, holdings = self.experiment, self.holdings
        own = replace(holdings, starts=holdings.starts[[party]], counts=holdings.counts[[party]])
        table = {key: getattr(experiment, key) for key in _KEPT} | {
            "parties": {"count": 1, "byzantine": 0},
            "aggregator": "mean",
            "eval_every": experiment.rounds or 1,
        }
        for method in (experiment.method, None):
            try:
                return self.simulate(Experiment.make(table | {"method": method}), own)
            except (InputError, RunError):
                continue
        return None


def _name(holdings: Holdings, index: int) -> str:
    """The party's value in the party column, or its file's name if that tells it apart."""
    source = holdings.train[index]
    if isinstance(source, Table) and source.party is not None:
        return source.party
    names = [Path(other.origin).name for other in holdings.train]
    return names[index] if names.count(names[index]) == 1 else source.origin


def _scores(metrics: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in metrics.items() if name.startswith("test_")}
