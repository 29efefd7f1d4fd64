"""Fashion-MNIST on a virtual clock: time to a target accuracy, and CC-FedAdam under attack.

    python -m benchmarks.time_to_accuracy FOLDER [METHOD ... | attacks]

FOLDER holds Fashion-MNIST's four idx files. All of it takes about ten minutes of one core.
"""

import math
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import print_table
from phalanx.core.errors import DivergenceError
from phalanx.data.images import read_idx
from phalanx.data.read import Loaded
from phalanx.experiment.schema import Experiment
from phalanx.experiment.simulate import prepare
from phalanx.experiment.training import Options, Row

TARGET = 0.78
AT_WORK, BUFFER = 10, 2
UPDATES_PER_EVALUATION, MOST_UPDATES = 100, 4000
TUNING_SEED, SEEDS = 0, (1, 2, 3)
WORK = {"fewest_steps": 3, "local_steps": 7, "batch_size": 20}
MEAN_STEPS = 5

# Where each method's search starts: its server's step size. Client-centric updates are per step.
SYNCHRONOUS = {
    **dict.fromkeys(["fedavg", "fedprox", "scaffold", "fednova"], 1),
    **dict.fromkeys(["fedavgm", "fedgm"], 2),
    **dict.fromkeys(["fedadam", "fedams", "fedyogi"], 0.01),
    "fedadagrad": 0.04,
}
ASYNCHRONOUS = {"fedasync": 0.25, "fedbuff": 0.5, "autonomous-fedgm": 0.5 * MEAN_STEPS}
ASYNCHRONOUS |= {"cc-fedadam": 0.0025, "cc-fedams": 0.0025, "cc-fedadagrad": 0.02}


def history(data: Loaded, table: dict[str, Any], stop: Callable[[Row], bool]) -> list[Row]:
    base = {"model": "mlp", "parties": {"count": 100}, "eval_parties": 1}
    try:
        return prepare(Experiment.make(base | table), data, Options(callback=stop)).run().history
    except DivergenceError as error:
        return error.result.history


def reach(
    data: Loaded, name: str, rates: tuple[float, float], seed: int, limit: float = math.inf
) -> tuple[float, float]:
    """Simulated seconds and updates until the target, interpolated between evaluations."""
    lr, server_lr = rates
    cohort = 1 if name == "fedasync" else BUFFER if name in ASYNCHRONOUS else AT_WORK
    method = {"name": name, "lr": lr, "cohort": cohort, **WORK}
    if name == "fedasync":
        if server_lr > 1:
            return math.inf, math.inf
        method["alpha"] = server_lr
    else:
        eps = {"eps": 1e-3 / MEAN_STEPS} if name.startswith("cc-") else {}
        method["server"] = {"lr": server_lr, **eps}
    table = {
        "seed": seed,
        "data": {"split": "dirichlet", "alpha": 0.5},
        "method": method,
        "clock": {"spread": 10} | ({"concurrency": AT_WORK} if name in ASYNCHRONOUS else {}),
        "rounds": MOST_UPDATES // cohort,
        "eval_every": UPDATES_PER_EVALUATION // cohort,
    }
    rows = history(
        data, table, lambda row: row["test_accuracy"] >= TARGET or row["simulated_seconds"] > limit
    )[-2:]
    if not rows[-1]["test_accuracy"] >= TARGET:
        return math.inf, math.inf
    accuracy, seconds, rounds = (
        [row[key] for row in rows] for key in ("test_accuracy", "simulated_seconds", "round")
    )
    return np.interp(TARGET, accuracy, seconds), cohort * np.interp(TARGET, accuracy, rounds)


def tune(data: Loaded, name: str) -> tuple[tuple[float, float], int]:
    """Double or halve either step size for as long as that helps: the best, and the runs tried."""
    best = 0.1, (SYNCHRONOUS | ASYNCHRONOUS)[name]
    tried = {best: reach(data, name, best, TUNING_SEED)[0]}
    while True:
        moves = [(2, 1), (1, 2), (0.5, 1), (1, 0.5)]
        for rates in [(best[0] * a, best[1] * b) for a, b in moves]:
            if rates not in tried:
                tried[rates] = reach(data, name, rates, TUNING_SEED, tried[best])[0]
            if tried[rates] < tried[best]:
                best = rates
                break
        else:
            return best, len(tried)


def times(data: Loaded, names: Sequence[str]) -> Iterator[list[object]]:
    for name in names:
        rates, runs = tune(data, name)
        seconds, updates = zip(*(reach(data, name, rates, seed) for seed in SEEDS), strict=True)
        each = ", ".join(f"{value:.0f}" for value in seconds)
        means = (f"{statistics.fmean(values):,.0f}" for values in (seconds, updates))
        yield [f"`{name}`", *rates, runs, each, *means]


def attacks(data: Loaded) -> Iterator[list[object]]:
    ipm, server = {"name": "ipm", "factor": 10}, {"lr": 0.005, "eps": 1e-3 / MEAN_STEPS}
    for label, attack, rushing in [
        ("none", None, False),
        ("IPM, factor 10", ipm, False),
        ("ALIE", {"name": "alie"}, False),
        ("label flip", {"name": "label-flip"}, False),
        ("IPM, factor 10, rushing", ipm, True),
    ]:
        table = {
            "parties": {"count": 100, "byzantine": 20},
            "method": {"name": "cc-fedadam", "lr": 0.1, "cohort": 50, "server": server, **WORK},
            "attack": attack,
            "clock": {"spread": 10, "rushing": rushing},
            "rounds": 100,
            "eval_every": 100,
        }
        ends = (
            history(data, table | {"aggregator": rule}, lambda _: False) for rule in ("mean", None)
        )
        yield [label, *(f"{100 * rows[-1]['test_accuracy']:.1f}" for rows in ends)]


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    folder, *chosen = sys.argv[1:]
    train, test = (read_idx(Path(folder, f"{n}-images-idx3-ubyte.gz")) for n in ("train", "t10k"))
    fashion, chosen = Loaded(train, [test]), chosen or [*SYNCHRONOUS, *ASYNCHRONOUS, "attacks"]
    if methods := [name for name in chosen if name != "attacks"]:
        header = ["method", "lr", "server lr", "runs tried", "seconds by seed", "mean", "updates"]
        print_table(header, times(fashion, methods))
    if "attacks" in chosen:
        print()
        print_table(["attack", "mean", "default robust rule"], attacks(fashion))
