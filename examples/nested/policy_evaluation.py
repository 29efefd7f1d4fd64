"""Policy evaluation in reinforcement learning, as a minimax objective of your own.

Eight parties follow one policy in one Markov chain, each with its own rewards and its own log of
transitions. They learn the value of each state under their mean reward. The squared projected
Bellman error has an expectation inside a square, which its dual form removes:

    min_x max_y E[error * y.features - (y.features)^2 / 2]
    error = reward + discount * value(next state) - value(state)
"""

from collections.abc import Iterator

import numpy as np
import pandas
import torch
from torch import Tensor, nn

import phalanx
from phalanx.objectives import Minimax
from phalanx.objectives.defined import Rows

STATES, FEATURES, DISCOUNT = 50, 8, 0.8


class BellmanError(Minimax):
    """A row is `[2, features]`, for a state and the next one. Its label is the reward."""

    discount: float = DISCOUNT

    def dual(self, shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(shape[-1])

    def value(self, model: nn.Module, dual: Tensor, batch: Rows) -> Tensor:
        now, then = model(batch.inputs).unbind(dim=1)
        error = batch.labels + self.discount * then - now
        estimate = batch.inputs[:, 0] @ dual
        return error * estimate - estimate.square() / 2


def logs(rng: np.random.Generator, steps: int = 2000) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each party's transitions and rewards."""
    features = rng.normal(size=(STATES, FEATURES))
    moves, shared = rng.dirichlet(np.full(STATES, 0.1), STATES), rng.normal(size=STATES)
    for _ in range(8):
        rewards, path = shared + rng.normal(size=STATES), [rng.integers(STATES)]
        for _ in range(steps):
            path.append(rng.choice(STATES, p=moves[path[-1]]))
        yield np.stack([features[path[:-1]], features[path[1:]]], axis=1), rewards[path[:-1]]


def least_squares(pairs: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """The exact solution, which needs the rows in one place (LSTD)."""
    now, then = pairs[:, 0], pairs[:, 1]
    return np.linalg.solve(now.T @ (now - DISCOUNT * then), now.T @ rewards)


def compare(seed: int, rounds: int = 200) -> Iterator[dict[str, object]]:
    parties = list(logs(np.random.default_rng(seed)))
    exact = least_squares(*map(np.concatenate, zip(*parties, strict=True)))
    model = nn.Sequential(nn.Linear(FEATURES, 1, bias=False), nn.Flatten())
    nn.init.zeros_(model[0].weight)
    learned = {"one party alone": least_squares(*parties[0])}
    for method in ("local-sgda", "fedsgda-m"):
        result = phalanx.train(
            model,
            parties,
            objective=BellmanError(),
            method={"name": method, "schedule": "cosine"},
            rounds=rounds,
            eval_every=rounds,
            seed=seed,
        )
        learned[method] = result.model[0].weight.numpy(force=True)[0]
    for name, weights in learned.items():
        yield {"method": name, "error": np.linalg.norm(weights - exact) / np.linalg.norm(exact)}


if __name__ == "__main__":
    runs = pandas.DataFrame(row for seed in range(3) for row in compare(seed))
    print(runs.groupby("method", sort=False).agg(["mean", "std"]).round(3))
