"""The append-only record of what has been released about a data set."""

import fcntl
import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, BinaryIO

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from phalanx.core.errors import InputError
from phalanx.kernels.jit import Indices
from phalanx.privacy.mechanism import UNPROTECTED, Mechanism

FORMAT_VERSION = 1


class Entry(BaseModel):
    """One line: `steps` releases by one mechanism."""

    model_config = ConfigDict(allow_inf_nan=False)

    format_version: int = FORMAT_VERSION
    run: str
    rate: Annotated[float, Field(gt=0, le=1)]
    noise: Annotated[float, Field(ge=0)]
    steps: Annotated[int, Field(gt=0, lt=2**40)]
    accounts: list[NonNegativeInt] | None = None
    """Whom it charges, if not everyone."""
    rows: list[float] | None = None
    """Released noisy row counts, which the same run may repeat at no cost."""


class Ledger:
    """One account for each party of a site. It is kept apart from checkpoints, and only grows.

    Several processes may share the file: each reads what the others wrote before it writes.
    """

    def __init__(self, path: Path | None, accounts: int = 1, durable: bool = True) -> None:
        self.path, self.accounts = path, accounts
        self.durable = durable
        """Whether each entry waits for the disk. Otherwise it survives the process, at least."""
        self.counts: dict[str, list[float]] = {}
        self.foreign = 0
        """How many entries were written by others, or earlier."""
        self._steps: dict[tuple[str, Mechanism], Indices] = {}
        self._file: BinaryIO | None = None
        self._offset = self._lines = 0
        if path is not None and path.exists():
            with self.locked():
                pass

    def steps(self, run: str, mechanism: Mechanism) -> Indices:
        """`[accounts]`: the releases so far. The array stays current."""
        if (run, mechanism) not in self._steps:
            self._steps[run, mechanism] = np.zeros(self.accounts, np.int64)
        return self._steps[run, mechanism]

    def spend(
        self, run: str | None = None, but: tuple[str, Mechanism] | None = None
    ) -> Counter[Mechanism]:
        """A bound on any account's releases in one run, or in all."""
        total: Counter[Mechanism] = Counter()
        for key, steps in self._steps.items():
            if run in (None, key[0]) and key != but:
                total[key[1]] += int(steps.max())
        return total

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Bring the accounts up to date, and keep other processes out meanwhile."""
        if self.path is None:
            yield
            return
        try:
            if not self._offset:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            with open(self.path, "a+b", opener=_for_owner) as self._file:
                fcntl.flock(self._file, fcntl.LOCK_EX)
                self._catch_up(self._file)
                yield
        except OSError as error:
            raise InputError(f"cannot keep the ledger {self.path}: {error.strerror}") from None
        finally:
            self._file = None

    def append(self, entry: Entry) -> None:
        """Record a release. Call it while `locked`, and before the release leaves."""
        if self.path is not None:
            assert self._file is not None
            self._file.write(entry.model_dump_json(exclude_none=True).encode() + b"\n")
            self._file.flush()
            if self.durable:
                os.fsync(self._file.fileno())
            self._offset, self._lines = self._file.tell(), self._lines + 1
        self._add(entry)

    def sync(self) -> None:
        """Wait until every entry is on the disk."""
        with self.locked():
            if self._file is not None:
                os.fsync(self._file.fileno())

    def note_unprotected(self) -> None:
        """Record that the data enters a run without noise of the party's own."""
        with self.locked():
            if not self.spend()[UNPROTECTED]:
                self.append(Entry(run="", rate=UNPROTECTED.rate, noise=UNPROTECTED.noise, steps=1))

    def _add(self, entry: Entry) -> None:
        mechanism = Mechanism(entry.rate, entry.noise) if entry.noise else UNPROTECTED
        everyone = entry.accounts is None or self.accounts == 1
        self.steps(entry.run, mechanism)[slice(None) if everyone else entry.accounts] += entry.steps
        if entry.rows is not None:
            self.counts[entry.run] = entry.rows

    def _catch_up(self, file: BinaryIO) -> None:
        size = file.seek(0, os.SEEK_END)
        if size < self._offset:
            raise InputError(f"the ledger {self.path} was cut short or removed during the run")
        if size == self._offset:
            return
        file.seek(self._offset)
        for line in file.readlines():
            whole = line.endswith(b"\n")
            if not whole and _is_torn(line):
                # A crash interrupted this write, so its release never left.
                file.truncate(self._offset)
                return
            if line.strip():
                self._read(line)
            self._offset += len(line) + (0 if whole else file.write(b"\n"))
            self._lines += 1

    def _read(self, line: bytes) -> None:
        try:
            fields = json.loads(line)
            if fields["format_version"] > FORMAT_VERSION:
                raise InputError(f"{self.path} was written by a newer version of Phalanx")
            self._add(Entry.model_validate(fields))
        except InputError:
            raise
        except (ValidationError, ValueError, LookupError, TypeError):
            raise InputError(
                f"{self.path}, line {self._lines + 1}: this is not a ledger entry, so what has "
                "been spent is unknown; restore the file"
            ) from None
        self.foreign += 1


def _is_torn(line: bytes) -> bool:
    """Whether `line` is the beginning of an entry, and not all of one."""
    opening = b'{"format_version":'
    return b"}" not in line and opening.startswith(line[: len(opening)])


def _for_owner(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
