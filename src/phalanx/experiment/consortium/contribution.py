"""What a party brings to a run: its rows, its own code and its terms."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

from phalanx.core.errors import InputError, suggestion
from phalanx.core.random import Key
from phalanx.data.arrays import from_python
from phalanx.data.holdings import Holdings, deal
from phalanx.data.read import BUILTIN, read
from phalanx.data.settings import DataSettings
from phalanx.data.source import Source
from phalanx.privacy.terms import Terms
from phalanx.protocols.plan import Plan

_READING = {"format", "encoding", "delimiter", "decimal", "skip", "header", "columns", "sheet"}


@dataclass(frozen=True)
class Contribution:
    """What a party brings. Nothing that a coordinator says can add to it."""

    data: Any
    test: Any
    parts: Mapping[str, Any]
    """Its own copies of the experiment's custom parts, by section."""
    device: str = "cpu"
    reading: Mapping[str, Any] = field(default_factory=dict)
    """Keys of the `[data]` table that describe its own files."""
    terms: Terms = field(default_factory=Terms)

    def __post_init__(self) -> None:
        for key in self.reading.keys() - _READING:
            raise InputError(f"a party cannot set data.{key}: {suggestion(key, _READING)}")
        DataSettings(**self.reading)
        for rows in (self.data, self.test):
            named = isinstance(rows, str | PathLike) and not str(rows).startswith(BUILTIN)
            if named and not Path(rows).is_file():
                raise InputError(f"{rows}: no such file")

    def holdings(self, plan: Plan, key: Key) -> Holdings:
        """The rows, read as the plan declares. They fill every party's span; only one is used."""
        declared = plan.data.replace(**self.reading)
        if self.test is not None:
            declared = declared.replace(test_fraction=None)

        def source(rows: Any, origin: str) -> Source:
            if isinstance(rows, str | PathLike):
                return read(str(rows), declared)
            return from_python(rows, origin)

        test = [] if self.test is None else [source(self.test, "test")]
        own = deal([source(self.data, "data")], test, declared, 1, 1, key)
        count = plan.parties.count
        return replace(own, starts=own.starts.repeat(count), counts=own.counts.repeat(count))
