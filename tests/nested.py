"""Saddle and conditional problems with known answers, and a look inside a run."""

import numpy as np
import torch

from phalanx.data.arrays import from_python
from phalanx.data.read import Loaded
from phalanx.experiment.schema import Experiment
from phalanx.experiment.simulate import prepare
from phalanx.experiment.training import Options
from phalanx.objectives import Minimax
from phalanx.objectives.oracle import Oracle
from tests.problems import scalar_model

SADDLE = [(np.array([row], float), np.zeros(1)) for row in ([-1, 2, 1, 1, 2], [3, 0, 3, -5, 0])]
"""Each party's one row is (a, b, c, p, q). The saddle is at (5/3, 1/3)."""


class Scalar(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.x = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))

    def forward(self, rows):
        return self.x.expand(len(rows), 1)


class QuadraticSaddle(Minimax):
    def dual(self, shape):
        return torch.zeros(1)

    def value(self, model, dual, batch):
        a, b, c, p, q = batch.inputs.T
        x, y = model.x, dual[0]
        return a * x * x / 2 + b * x * y - c * y * y / 2 + p * x - q * y


class ByHand(QuadraticSaddle):
    """The same objective with its gradient written out, which is quicker over many steps."""

    def oracle(self, model, shares, schema):
        return ByHandOracle(model, shares)


class ByHandOracle(Oracle):
    def gradients(self, points, batch):
        a, b, c, p, q = self.shares.features[batch.parties].T
        x, y = points.numpy().T
        return torch.from_numpy(np.array([a * x + b * y + p, c * y + q - b * x]).T.copy())

    def evaluate(self, point, parties):
        return 0.0, torch.zeros_like(point)

    def smoothness(self, point, parties):
        raise NotImplementedError


def with_unit_noise(features, labels):
    """Two rows in place of a quadratic's one, whose gradients are off by +1 and -1."""
    return features.repeat(2, axis=0), labels + np.array([1, -1]) / features.item()


def set_up(parties, count=None, **tables):
    """A run before its first round. By default it fits one weight by least squares."""
    defaults = {"model": scalar_model(), "objective": "squared-error", "eval_every": 10**6}
    heads = {"count": count or len(parties)}
    experiment = Experiment.make({**defaults, "parties": heads, **tables})
    sources = [from_python(rows, "party") for rows in parties]
    return prepare(experiment, Loaded(sources, []), Options())


def final_point(parties, **tables):
    """The model's weights and the objective's own variables at the end of a run."""
    training = set_up(parties, **tables)
    training.run()
    return training.coordinator.state["point"].numpy()


def held(training, name="point"):
    """What the parties remember under `name`."""
    return training.runner.site.memory.snapshot()[f"values/{name}"].numpy()
