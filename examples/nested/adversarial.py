"""Adversarial training beside FedAvg on Fashion-MNIST, where each pixel may move by 0.1.

Give the folder of the four idx files: python examples/nested/adversarial.py FOLDER
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas

import phalanx
from phalanx.data.images import read_idx

ATTACKED = {"name": "adversarial", "epsilon": 0.1, "bounds": [0, 1]}
TRAINING = {
    "fedavg": ("fedavg", "cross-entropy"),
    "per-row": ("local-sgda", ATTACKED | {"steps": 3}),
    "shared": ("local-sgda", ATTACKED | {"perturbation": "shared"}),
}
Rows = tuple[np.ndarray, np.ndarray]


def read(path: Path) -> Rows:
    images = read_idx(path)
    return images.features, images.labels


def compare(seed: int, train: Rows, test: Rows, rounds: int = 100) -> Iterator[dict[str, object]]:
    parties = [(train[0][i::10], train[1][i::10]) for i in range(10)]
    for name, (method, objective) in TRAINING.items():
        model = phalanx.train(
            {"name": "mlp", "hidden": [50]},
            parties,
            objective=objective,
            method={"name": method, "lr": 0.1},
            rounds=rounds,
            eval_every=rounds,
            eval_parties=1,
            seed=seed,
        ).model
        # No rounds: this only evaluates, so every model meets the same attack.
        final = phalanx.train(model, [test], objective=ATTACKED, test=test, rounds=0).history[0]
        clean, attacked = final["test_accuracy"], final["test_adversarial_accuracy"]
        yield {"training": name, "clean": clean, "attacked": attacked}


if __name__ == "__main__":
    sets = [read(Path(sys.argv[1], f"{name}-images-idx3-ubyte.gz")) for name in ("train", "t10k")]
    runs = pandas.DataFrame(row for seed in range(3) for row in compare(seed, *sets))
    print(runs.groupby("training", sort=False).agg(["mean", "std"]).round(3))
