"""Two scalar quadratics whose mean is least at 3, and ways of training on them."""

import numpy as np

import phalanx
from tests.problems import quadratic, scalar_model

PARTIES = [quadratic(1, 0), quadratic(3, 4)]


def repeated(party, rows):
    """The same objective, held as several rows."""
    return tuple(np.repeat(array, rows, axis=0) for array in party)


def scalar_run(method, rounds, parties=PARTIES, **settings):
    if isinstance(method, dict):
        method = {"lr": 0.1, "batch_size": 1, **method}
    settings = {"eval_every": rounds, "objective": "squared-error", **settings}
    return phalanx.train(scalar_model(), parties, method=method, rounds=rounds, **settings)


def end_point(method, rounds, parties=PARTIES, **settings):
    return scalar_run(method, rounds, parties, **settings).model.weight.item()


def traced(folder, *lines, **clock):
    """A `[clock]` table whose trace has these lines."""
    path = folder / "trace.csv"
    path.write_text("\n".join(lines) + "\n")
    return {"trace": str(path), **clock}
