"""One round in process and on two Ray workers, beside a bare round trip to two actors.

python -m benchmarks.cluster_round ADDRESS
"""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

import phalanx
from benchmarks.harness import print_table, seconds, side_by_side

# The model, the shape of a row, the parties and the rounds.
JOBS = {
    "logistic, 123 features": ("logistic", (123,), 5, 200),
    "CNN, 28 x 28": ("cnn", (1, 28, 28), 20, 6),
}


class Echo:
    def echo(self, message: bytes) -> bytes:
        return message


def a_round(model: str, parties: list[Any], rounds: int, ray: phalanx.Cluster | None) -> float:
    method = {"name": "br-sgdm", "lr": 0.01}
    settings = {"method": method, "aggregator": "median", "eval_every": rounds, "ray": ray}
    return float(phalanx.train(model, parties, rounds=rounds, **settings).history[-1]["seconds"])


def rows(cluster: phalanx.Cluster) -> Iterator[list[object]]:
    ray, rng = cluster.ray, np.random.default_rng(0)
    actors = [ray.remote(num_cpus=0)(Echo).remote() for _ in range(2)]

    def round_trip() -> None:
        ray.get([actor.echo.remote(bytes(1000)) for actor in actors])

    round_trip()
    yield ["bare round trip", "", 1000 * seconds(round_trip, 300)]
    for name, (model, shape, count, rounds) in JOBS.items():
        parties = [(rng.normal(size=(40, *shape)), np.arange(40) % 2) for _ in range(count)]
        timers = {str(on): partial(a_round, model, parties, rounds, on) for on in (None, cluster)}
        times = side_by_side(timers, repeats=3).values()
        yield [f"{name}, {count} parties", *(1000 * time / rounds for time in times)]


if __name__ == "__main__":
    torch.set_num_threads(1)
    with phalanx.Cluster(sys.argv[1], jobs=2) as joined:
        print_table(["job", "one core, ms", "two workers, ms"], rows(joined))
