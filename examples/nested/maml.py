"""MAML beside joint training on few-shot regression, the sine waves of Finn et al. (2017).

Each of 200 parties holds points of its own wave. Each model then adapts to 40 new waves from 10
points each, with whichever step size suits it best.
"""

from collections.abc import Iterator

import numpy as np
import pandas
from torch import nn

import phalanx

MAML = {"name": "maml", "loss": "squared-error", "shots": 10}
METHOD = {"name": "fcsg-m", "cohort": 10, "local_steps": 2, "batch_size": 10}
TRAINING = [
    ("joint", "squared-error", 0.05),  # the best of 0.005, 0.02, 0.05 and 0.1
    ("maml", MAML | {"inner_lr": 0.02}, 0.02),
]
Rows = tuple[np.ndarray, np.ndarray]


def waves(rng: np.random.Generator, count: int) -> list[Rows]:
    inputs = rng.uniform(-5, 5, (count, 100))
    heights, phases = rng.uniform([0.1, 0], [5, np.pi], (count, 2)).T[..., None]
    return list(zip(inputs[..., None], heights * np.sin(inputs + phases), strict=True))


def adapted_error(model: nn.Module, tasks: list[Rows], inner_lr: float) -> float:
    """The mean squared error on the tasks' other rows, after three steps on 10 of them."""
    objective = MAML | {"inner_lr": inner_lr}
    result = phalanx.train(model, tasks[:1], objective=objective, test=tasks, rounds=0)
    return 2 * result.summary["final"]["test_adapted_loss"]


def compare(seed: int, rounds: int = 1500) -> Iterator[dict[str, object]]:
    rng = np.random.default_rng(seed)
    parties, tasks = waves(rng, 200), waves(rng, 40)
    for name, objective, lr in TRAINING:
        model = phalanx.train(
            {"name": "mlp", "hidden": [40, 40]},
            parties,
            objective=objective,
            method=METHOD | {"lr": lr},
            rounds=rounds,
            eval_every=rounds,
            eval_parties=10,
            seed=seed,
        ).model
        before, *after = (adapted_error(model, tasks, step) for step in (0, 0.01, 0.02, 0.05, 0.1))
        yield {"training": name, "lr": lr, "before": before, "after": np.nanmin(after)}


if __name__ == "__main__":
    runs = pandas.DataFrame(row for seed in range(3) for row in compare(seed))
    print(runs.groupby(["training", "lr"], sort=False).agg(["mean", "std"]).round(3))
