"""A release: all that leaves the owner. Reading one trusts nothing in it."""

import json
import math
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from phalanx.core.errors import InputError
from phalanx.core.settings import Settings
from phalanx.proxy.catalogue import DIGEST, OPERATORS, effort
from phalanx.proxy.files import read_settings, write_file
from phalanx.proxy.operators import Cell
from phalanx.proxy.privacy import Privacy

DTYPES = {"bfloat16": 2, "float32": 4, "float64": 8}
LARGEST_BYTES = 2**46
MOST_ENTRIES = 10_000
MOST_CALLS = 10**11
MOST_WORK = 10**18
"""FLOPs and elements together."""
LARGEST_CALL = 2**38
"""In elements."""

Bytes = Annotated[int, Field(ge=0, le=LARGEST_BYTES)]
Shape = Annotated[tuple[Annotated[int, Field(ge=1, le=LARGEST_CALL)], ...], Field(max_length=6)]


class Entry(Settings):
    """The work released in one cell."""

    section = "entries"

    operator: str
    shape: Shape
    seconds: Annotated[float, Field(ge=0, le=1e9)]
    """On the machine of the cost table."""
    calls: Annotated[int, Field(ge=0, le=MOST_CALLS)]
    """The whole calls that those seconds pay for."""
    last: Shape | None = None
    """The shape of one more, shorter call, which pays for the remainder."""

    @model_validator(mode="after")
    def _in_catalogue(self) -> Self:
        if self.operator not in OPERATORS:
            raise InputError(f"the catalogue has no operator {self.operator!r:.40}")
        operator = OPERATORS[self.operator]
        for shape in (self.shape, self.last or self.shape):
            if len(shape) != len(operator.grid):
                raise InputError(f"a shape of {operator.name} needs {', '.join(operator.grid)}")
        for (_, shape), _ in self.counts():
            if operator.elements(shape) > LARGEST_CALL:
                raise InputError(f"one call of {operator.name} has over {LARGEST_CALL:,} elements")
        return self

    def counts(self) -> list[tuple[Cell, int]]:
        """The calls at each shape."""
        shapes = [(self.shape, self.calls), (self.last, 1)]
        return [(Cell(self.operator, shape), count) for shape, count in shapes if shape and count]


class Release(Settings):
    """May be shared: no names, order or timestamps; in private mode, only noisy quantities."""

    format_version: Literal[1] = 1
    catalogue: str = DIGEST
    privacy: Privacy
    seeded: bool = False
    """The noise came from a seed, so it protects nothing."""
    dtype: Literal["bfloat16", "float32", "float64"]
    memory_bytes: Bytes = 0
    receive_bytes: Bytes = 0
    collective_bytes: Bytes = 0
    send_bytes: Bytes = 0
    entries: Annotated[list[Entry], Field(min_length=1)]

    def __init__(self, /, **values: Any) -> None:
        if values.get("catalogue", DIGEST) != DIGEST:
            raise InputError(f"it comes from another catalogue than this version's, {DIGEST}")
        if isinstance(entries := values.get("entries"), list) and len(entries) > MOST_ENTRIES:
            raise InputError(f"a release has at most {MOST_ENTRIES:,} entries")
        # The file repeats these for its readers. They are derived, and never believed.
        super().__init__(**{k: v for k, v in values.items() if k not in ("statement", "seconds")})

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        counts = [pair for entry in self.entries for pair in entry.counts()]
        if not self.seconds:
            raise InputError("its entries hold no work")
        if sum(count for _, count in counts) > MOST_CALLS:
            raise InputError(f"a step has over {MOST_CALLS:.0e} calls")
        if sum(count * effort(cell) for cell, count in counts) > MOST_WORK:
            raise InputError(f"a step has over {MOST_WORK:.0e} FLOPs and elements")
        return self

    @property
    def seconds(self) -> float:
        """The released total cost of a step."""
        return math.fsum(entry.seconds for entry in self.entries)

    @property
    def work(self) -> dict[Cell, float]:
        return {Cell(entry.operator, entry.shape): entry.seconds for entry in self.entries}

    @property
    def statement(self) -> str:
        if self.seeded:
            return "The noise in this release came from a seed: no privacy guarantee."
        return self.privacy.statement()

    @classmethod
    def read(cls, path: str | PathLike[str]) -> Self:
        return read_settings(cls, Path(path), "release")

    def write(self, path: str | PathLike[str]) -> None:
        """One entry a line, so that the owner can read what they are about to share."""
        table = self.table()
        entries = ",\n".join(f"    {json.dumps(entry)}" for entry in table.pop("entries"))
        head = json.dumps(table | {"statement": self.statement, "seconds": self.seconds}, indent=2)
        write_file(Path(path), f'{head[:-2]},\n  "entries": [\n{entries}\n  ]\n}}\n')
