"""The owner's record of releases. Losses add up, so each one is counted before it is written."""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from phalanx.core.errors import InputError
from phalanx.core.settings import Settings
from phalanx.proxy.catalogue import CLASSES
from phalanx.proxy.files import read_settings, write_file
from phalanx.proxy.privacy import Privacy
from phalanx.proxy.releases import Release


class Line(Settings):
    """One release."""

    format_version: Literal[1] = 1
    workload: str
    file: str
    privacy: Privacy
    seeded: bool


@dataclass(frozen=True)
class Ledger:
    """Private: a folder with a file for each release, so that concurrent ones are all counted."""

    folder: Path
    workload: str
    """Only the releases under this name are added up."""

    def spent(self) -> list[Privacy]:
        """The settings of the earlier releases. Seeded noise counts as none."""
        lines = [read_settings(Line, path, "ledger entry") for path in self.folder.glob("*.json")]
        own = [line for line in lines if line.workload == self.workload]
        return [Privacy(mode="coarse") if line.seeded else line.privacy for line in own]

    def check(self, privacy: Privacy, path: Path, budget: float | None = None) -> None:
        """Refuse to replace a release, or to take the total epsilon past `budget`."""
        _refuse(path, [*self.spent(), privacy], privacy.rho, budget)

    def publish(self, release: Release, path: Path, budget: float | None = None) -> None:
        """Record the release, then write it to `path`."""
        line = Line(
            workload=self.workload, file=str(path), privacy=release.privacy, seeded=release.seeded
        )
        stamp = datetime.now(UTC).strftime("%Y%m%d-%H%M%S-%f")
        entry = write_file(self.folder / f"{stamp}-{os.getpid()}.json", json.dumps(line.table()))
        try:
            # Counting after recording means that two releases at once cannot both slip under.
            _refuse(path, self.spent(), release.privacy.rho, budget)
            release.write(path)
        except InputError:
            entry.unlink()
            raise

    def summary(self, rho: float) -> str:
        spent = self.spent()
        lead = f"Releases of {self.workload} in {self.folder}: {len(spent)}."
        if any(privacy.mode != "private" for privacy in spent):
            return f"{lead} Some have no guarantee, and void it for whoever holds them."
        precision = sum(1 / privacy.size_noise for privacy in spent if privacy.duration is None)
        size = f"size noise {1 / precision:.3g}" if precision else "the total withheld"
        return f"{lead} Together: epsilon {total_epsilon(spent, rho):g} at rho {rho:g}, {size}."


def _refuse(path: Path, spent: Sequence[Privacy], rho: float, budget: float | None) -> None:
    if path.exists():
        raise InputError(
            f"{path} already exists. One release serves every target, and each new one spends "
            "more privacy; to make another, choose another name"
        )
    total = total_epsilon(spent, rho)
    if budget is not None and not total <= budget * (1 + 1e-9):
        raise InputError(
            f"this release would bring the total epsilon to {total:g} at rho {rho:g}, "
            f"over the budget of {budget:g}"
        )


def total_epsilon(spent: Sequence[Privacy], rho: float) -> float:
    """The epsilon of several releases together, at `rho`, in the class where it is largest."""
    if any(privacy.mode != "private" for privacy in spent):
        return math.inf
    return rho * max(sum(privacy.rate(kind) for privacy in spent) for kind in CLASSES)
