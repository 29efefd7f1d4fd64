"""Small problems with known answers, built from the public interface."""

import itertools
import math

import numpy as np
import torch

import phalanx
from phalanx.attacks import Attack
from phalanx.compressors import Dense


def scalar_model(start=0.0):
    model = torch.nn.Linear(1, 1, bias=False).double()
    torch.nn.init.constant_(model.weight, start)
    return model


def quadratic(curvature, centre):
    """One row whose squared error is `curvature * (x - centre)^2 / 2`."""
    root = math.sqrt(curvature)
    return np.array([[root]]), np.array([root * centre])


def weights(result):
    return torch.cat([p.detach().flatten() for p in result.model.parameters()])


def classification(parties=5, rows=40, features=6, classes=2, shift=0.0, seed=0):
    """Noisy linear classes. `shift` moves each party's features apart."""
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=(features, classes))
    shares = []
    for _ in range(parties):
        x = rng.normal(size=(rows, features)) + shift * rng.normal(size=features)
        shares.append((x, (x @ truth + rng.gumbel(size=(rows, classes))).argmax(axis=1)))
    return shares


class Always100(Attack):
    def forge(self, view):
        return torch.full_like(view.honest[0], 100.0)


def scripted_compressor(factors):
    """Multiplies the honest parties' vectors by the next row of `factors` at each call."""
    rows = itertools.chain(factors)

    class Scripted(Dense):
        def compress(self, vectors, seed, parties):
            return {"values": vectors * torch.tensor(next(rows))[parties, None]}

    return Scripted()


def trajectory(method, factors=None, **settings):
    """x^2, x^3 and x^4 from x^0 = 1, for the honest gradients x, 2x - 3 and 4x + 1.

    A fourth party always sends 100, the rule is the median, and the step size is 1/4.
    """
    return [
        phalanx.train(
            scalar_model(1.0),
            [quadratic(1, 0), quadratic(2, 1.5), quadratic(4, -0.25)],
            objective="squared-error",
            method={"lr": 0.25, "batch_size": 1, **method},
            aggregator={"name": "median", "bucket_size": 1},
            compressor=factors and scripted_compressor(factors),
            count=4,
            byzantine=1,
            rounds=rounds,
            **{"attack": Always100(), **settings},
        ).model.weight.item()
        for rounds in (2, 3, 4)
    ]


FACTORS = [(2, 0, 2), (0, 2, 2), (2, 2, 0)]
