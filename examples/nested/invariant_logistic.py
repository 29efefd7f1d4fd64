"""Invariant logistic regression, as in Wu et al., "Federated Conditional Stochastic Optimization".

Sixteen parties see each 10-dimensional row only through noisy copies of it. More copies and less
noise give a better classifier of clean rows.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas

import phalanx

CELLS = [("fcsg", noise, copies) for noise in (1.0, 1.5, 2.0) for copies in (1, 10, 100)]
CELLS += [("fcsg-m", 2.0, 1), ("acc-fcsg-m", 2.0, 1)]


def compare(
    seed: int, rounds: int = 500, cells: Sequence[tuple[str, float, int]] = CELLS
) -> Iterator[dict[str, object]]:
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=10)
    blocks = [rng.normal(size=(rows, 10)) for rows in [5000] * 16 + [50_000]]
    *parties, test = [(features, features @ truth > 0) for features in blocks]
    for method, noise, copies in cells:
        result = phalanx.train(
            {"name": "logistic", "bias": False},
            parties,
            objective={"name": "invariant-logistic", "noise": noise, "inner_samples": copies},
            method={"name": method, "lr": 0.01, "batch_size": 1, "local_steps": 50},
            test=test,
            rounds=rounds,
            eval_every=rounds // 10,
            seed=seed,
        )
        # With one row a step, the model keeps jittering, so average the run's second half.
        accuracy = result.metrics["test_accuracy"].tail(5).mean()
        yield {"method": method, "noise": noise, "copies": copies, "accuracy": accuracy}


if __name__ == "__main__":
    runs = pandas.DataFrame(row for seed in range(3) for row in compare(seed))
    print(runs.groupby(["method", "noise", "copies"], sort=False).agg(["mean", "std"]).round(3))
