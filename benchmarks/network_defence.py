"""Test accuracy on MNIST under each attack, for the default defence of networks and its rivals.

Pass defences by name to run only those, and `key=value` to change the job.
"""

import statistics
import sys
from collections.abc import Iterator
from typing import Any

import phalanx
from benchmarks.harness import data_path, print_table

DEFENCES: dict[str, dict[str, Any]] = {
    "caf": {"name": "caf", "bucket_size": 1},
    "mean": {"name": "mean"},
    "nnm, trimmed-mean": {"name": "trimmed-mean", "pre": ["nnm"], "bucket_size": 1},
    "buckets, geometric-median": {"name": "geometric-median", "bucket_size": 2},
}
ATTACKS: dict[str, dict[str, Any]] = {
    "ALIE 1.5": {"name": "alie", "z": 1.5},
    "ALIE -1.5": {"name": "alie", "z": -1.5},
    "IPM 0.1": {"name": "ipm", "factor": 0.1},
    "IPM 2": {"name": "ipm", "factor": 2},
    "IPM 10": {"name": "ipm", "factor": 10},
    "sign flip": {"name": "sign-flip"},
    "label flip": {"name": "label-flip"},
}
SEEDS = range(3)


def accuracy(aggregator: Any, attack: Any, seed: int, overrides: list[str]) -> float:
    """In percent. A run that diverges scores what guessing does."""
    experiment = {
        "seed": seed,
        "rounds": 300,
        "eval_every": 300,
        "data": {"train": data_path("mnist/t10k-images-idx3-ubyte.gz"), "test_fraction": 0.2},
        "parties": {"count": 25, "byzantine": 5},
        "model": "mlp",
        "method": {"name": "br-sgdm", "lr": 0.5, "batch_size": 25},
        "aggregator": aggregator,
        "attack": attack,
    }
    try:
        return 100 * phalanx.run(experiment, overrides).summary["final"]["test_accuracy"]
    except phalanx.DivergenceError:
        return 10.0


def rows(names: list[str], overrides: list[str]) -> Iterator[list[str]]:
    for name in names:
        means = [
            statistics.mean(accuracy(DEFENCES[name], attack, seed, overrides) for seed in SEEDS)
            for attack in (None, *ATTACKS.values())
        ]
        yield [name, *(f"{mean:.1f}" for mean in means)]


if __name__ == "__main__":
    chosen = [word for word in sys.argv[1:] if "=" not in word] or list(DEFENCES)
    settings = [word for word in sys.argv[1:] if "=" in word]
    print_table(["defence", "no attack", *ATTACKS], rows(chosen, settings))
