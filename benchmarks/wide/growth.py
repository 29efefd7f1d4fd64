"""How time and memory grow when one dimension of a job is ten times larger."""

import tracemalloc
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import phalanx
from benchmarks.harness import seconds
from benchmarks.wide.jobs import Job, chosen

USUAL = Job(parties=20, rows=1000, features=200, classes=2)
ROUNDS = 300


def _cost(job: Job, rounds: int) -> tuple[float, int]:
    features, labels = job.data
    shares = [
        (features[start : start + job.rows], labels[start : start + job.rows])
        for start in range(0, len(labels), job.rows)
    ]
    train = partial(phalanx.train, job.model, shares, attack="alie", rounds=rounds, eval_every=100)
    tracemalloc.start()
    train()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds(train), peak


def growth(words: list[str]) -> Iterator[list[object]]:
    """A whole default run with ten times as much, as a multiple of the usual run."""
    yield ["ten times the", "time", "peak NumPy memory"]
    _cost(USUAL, 2)
    usual = _cost(USUAL, ROUNDS)
    for name in chosen(("parties", "rows", "features", "rounds"), words):
        job = USUAL if name == "rounds" else replace(USUAL, **{name: 10 * getattr(USUAL, name)})
        cost = _cost(job, ROUNDS * (10 if name == "rounds" else 1))
        yield [name, *(f"{large / small:.1f}" for large, small in zip(cost, usual, strict=True))]
