"""SLATE's time and memory as the graph grows. Each party holds 40 rows of 100 features."""

import resource
import time
from collections.abc import Iterator

import numpy as np
import torch

import phalanx
from benchmarks.harness import print_table

ROUNDS = 100
# In rising order of memory, since a process's peak never falls.
GRAPHS = [("ring", 250), ("ring", 1000), ("exponential", 1000), ("ring", 4000), ("ring", 16_000)]


def train(topology: str, count: int) -> phalanx.Result:
    features = np.random.default_rng(0).standard_normal((count, 40, 100), np.float32)
    return phalanx.train(
        "logistic",
        [(rows, rows[:, 0] > 1) for rows in features],
        method={"name": "slate", "batch_size": 20},
        topology=topology,
        rounds=ROUNDS,
        eval_every=ROUNDS,
    )


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measurements() -> Iterator[list[object]]:
    train("ring", 10)
    idle = peak_megabytes()
    for topology, count in GRAPHS:
        start = time.perf_counter()
        summary = train(topology, count).summary
        whole, memory = time.perf_counter() - start, peak_megabytes() - idle
        links, step = summary["topology"]["link_count"], summary["train_seconds"] / ROUNDS
        yield [topology, count, links, 1e3 * step, 1e6 * step / links, whole, memory]


if __name__ == "__main__":
    torch.set_num_threads(1)
    header = ["graph", "parties", "links", "step (ms)", "a link (us)", "whole run (s)"]
    print_table([*header, "added peak memory (MB)"], measurements())
