"""What the benchmarks share: public data, side-by-side timing and Markdown tables."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from phalanx.experiment.training import Training


def data_path(name: str) -> Path:
    """A file in the folder of public data sets that `PHALANX_DATA` names."""
    path = Path(os.environ.get("PHALANX_DATA", "")).resolve() / name
    if not path.exists():
        sys.exit(f"{name} is missing: set PHALANX_DATA to the folder that holds it")
    return path


def seconds(action: Callable[[], object], calls: int = 1) -> float:
    """The mean time of one call."""
    start = time.perf_counter()
    for _ in range(calls):
        action()
    return (time.perf_counter() - start) / calls


def round_cost(training: "Training", budget: float) -> tuple[float, float]:
    """Seconds and sample gradients for each round."""
    coordinator, oracle = training.coordinator, training.runner.site.oracle
    first, samples, start = coordinator.round, oracle.samples, time.perf_counter()
    while coordinator.round == first or time.perf_counter() - start < budget:
        training.play(coordinator)
        coordinator.round += 1
    rounds = coordinator.round - first
    return (time.perf_counter() - start) / rounds, (oracle.samples - samples) / rounds


def side_by_side(timers: Mapping[str, Callable[[], float]], repeats: int = 5) -> dict[str, float]:
    """The median of each timer's readings, taken in turns so that noise hits all alike."""
    readings = [[timer() for timer in timers.values()] for _ in range(repeats)]
    return dict(zip(timers, map(statistics.median, zip(*readings, strict=True)), strict=True))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print each row as soon as it is known."""
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for row in rows:
        cells = (f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row)
        print("| " + " | ".join(cells) + " |", flush=True)
