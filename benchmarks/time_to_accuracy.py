"""Fashion-MNIST on a virtual clock: time to a target accuracy, and CC-FedAdam under attack.

    python -m benchmarks.time_to_accuracy FOLDER RUNS [attacks | METHOD ...]

FOLDER holds Fashion-MNIST's four idx files. Each run's curve is saved in the folder RUNS, and is
not run again. All of it takes about ten minutes of one core.
"""

import hashlib
import json
import math
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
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

# The middle of each method's first grid: its server's step size. Client-centric updates are per
# step, and asynchronous rounds are many and small.
SYNCHRONOUS = {
    **dict.fromkeys(["fedavg", "fedprox", "scaffold", "fednova"], 1),
    **dict.fromkeys(["fedavgm", "fedgm"], 2),
    **dict.fromkeys(["fedadam", "fedams", "fedyogi"], 0.01),
    "fedadagrad": 0.04,
}
ASYNCHRONOUS = {"fedasync": 0.25, "fedbuff": 0.5, "autonomous-fedgm": 0.5 * MEAN_STEPS}
ASYNCHRONOUS |= {"cc-fedadam": 0.0025, "cc-fedams": 0.0025, "cc-fedadagrad": 0.02}


@dataclass(frozen=True)
class Bench:
    data: Loaded
    saved: Path

    def history(self, table: dict[str, Any], target: float = 1, limit: float = 1e9) -> list[Row]:
        """The metrics until the accuracy reaches `target` or the simulated time passes `limit`."""
        table = {"model": "mlp", "parties": {"count": 100}, "eval_parties": 1} | table
        key = json.dumps([table, target, limit])
        file = self.saved / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
        if not file.exists():
            options = Options(
                callback=lambda r: r["test_accuracy"] >= target or r["simulated_seconds"] > limit
            )
            try:
                rows = prepare(Experiment.make(table), self.data, options).run().history
            except DivergenceError as error:
                rows = error.result.history
            file.write_text(json.dumps({"settings": table, "history": rows}))
        return json.loads(file.read_text())["history"]


def reach(
    bench: Bench, name: str, rates: tuple[float, float], seed: int, limit: float = math.inf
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
    rows = bench.history(table, TARGET, limit)[-2:]
    if not rows[-1]["test_accuracy"] >= TARGET:
        return math.inf, math.inf
    accuracy, seconds, rounds = (
        [row[key] for row in rows] for key in ("test_accuracy", "simulated_seconds", "round")
    )
    time, round = (float(np.interp(TARGET, accuracy, values)) for values in (seconds, rounds))
    return time, cohort * round


def tune(bench: Bench, name: str) -> tuple[tuple[float, float], int]:
    """The best pair of step sizes, and the runs tried.

    The grid halves and doubles both, and moves for as long as its best lies on its edge.
    """
    best, middle = (0.1, float((SYNCHRONOUS | ASYNCHRONOUS)[name])), None
    tried = {best: reach(bench, name, best, TUNING_SEED)[0]}
    while best != middle:
        middle = best
        for rates in product(*([rate, 2 * rate, rate / 2] for rate in middle)):
            if rates not in tried:
                tried[rates] = reach(bench, name, rates, TUNING_SEED, tried[best])[0]
                best = min(tried, key=tried.get)
    return best, len(tried)


def times(bench: Bench, names: Sequence[str]) -> Iterator[list[object]]:
    for name in names:
        rates, runs = tune(bench, name)
        seconds, updates = zip(*(reach(bench, name, rates, seed) for seed in SEEDS), strict=True)
        each = ", ".join(f"{value:.0f}" for value in seconds)
        means = (f"{statistics.fmean(values):,.0f}" for values in (seconds, updates))
        yield [f"`{name}`", *rates, runs, each, *means]


def attacks(bench: Bench) -> Iterator[list[object]]:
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
            "method": {"name": "cc-fedadam", "lr": 0.1, "server": server, **WORK},
            "attack": attack,
            "clock": {"spread": 10, "rushing": rushing},
            "rounds": 100,
            "eval_every": 100,
        }
        cells = []
        for rule in ("mean", None):
            runs = (bench.history(table | {"aggregator": rule, "seed": seed}) for seed in SEEDS)
            cells.append(", ".join(f"{100 * rows[-1]['test_accuracy']:.1f}" for rows in runs))
        yield [label, *cells]


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    folder, saved, *chosen = sys.argv[1:]
    Path(saved).mkdir(parents=True, exist_ok=True)
    train, test = (read_idx(Path(folder, f"{n}-images-idx3-ubyte.gz")) for n in ("train", "t10k"))
    fashion = Bench(Loaded(train, [test]), Path(saved))
    chosen = chosen or ["attacks", *SYNCHRONOUS, *ASYNCHRONOUS]
    if "attacks" in chosen:
        print_table(["attack", "mean", "default robust rule"], attacks(fashion))
        print()
    if methods := [name for name in chosen if name != "attacks"]:
        header = ["method", "lr", "server lr", "runs tried", "seconds by seed", "mean", "updates"]
        print_table(header, times(fashion, methods))
