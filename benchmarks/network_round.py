"""One round on MNIST beside ByzFL: 20 + 5 parties, momentum, ALIE, NNM then trimmed mean."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import phalanx
from benchmarks.harness import data_path, print_table, seconds, side_by_side
from benchmarks.peer_byzfl import byzfl, momentum_round
from phalanx.data.images import read_idx

HONEST, ATTACKERS, BATCH = 20, 5, 25
JOBS = {"mlp": ("fc_mnist", 40), "cnn": ("cnn_mnist", 6)}


def ours(model: str, shares: list[Any], rounds: int) -> float:
    result = phalanx.train(
        model,
        shares,
        count=HONEST + ATTACKERS,
        byzantine=ATTACKERS,
        method={"name": "br-sgdm", "lr": 0.1, "batch_size": BATCH},
        aggregator={"name": "trimmed-mean", "pre": ["nnm"], "bucket_size": 1},
        attack={"name": "alie", "z": 1.5},
        rounds=rounds,
        eval_every=rounds,
    )
    return result.summary["train_seconds"] / rounds


def measurements() -> Iterator[list[object]]:
    digits = read_idx(data_path("mnist/t10k-images-idx3-ubyte.gz"))
    # A round's cost does not depend on the number of rows; fewer keep the evaluations short.
    images, labels = torch.tensor(digits.features[:2000]), torch.tensor(digits.labels[:2000]).long()
    shares = list(zip(images.chunk(HONEST), labels.chunk(HONEST), strict=True))
    for model, (theirs, rounds) in JOBS.items():
        peer = momentum_round(
            getattr(byzfl("fed_framework.models"), theirs),
            "NLLLoss",
            shares,
            attackers=ATTACKERS,
            batch_size=BATCH,
            lr=0.1,
            l2=0.0,
            z=1.5,
            rule="TrMean",
            pre=[{"name": "NNM", "parameters": {"f": ATTACKERS}}],
        )
        peer()
        timers = {"peer": partial(seconds, peer, 2), "ours": partial(ours, model, shares, rounds)}
        times = side_by_side(timers, repeats=3)
        yield [model, times["peer"] * 1e3, times["ours"] * 1e3, times["peer"] / times["ours"]]


if __name__ == "__main__":
    print_table(["model", "ByzFL (ms)", "Phalanx (ms)", "speed-up"], measurements())
