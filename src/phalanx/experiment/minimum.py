"""The least value of a convex objective, from which reports plot `f - f*`."""

import json
import math
import time
from contextlib import suppress

import numpy as np
import torch

from phalanx.kernels.jit import Array
from phalanx.objectives.losses import CrossEntropy, SquaredError
from phalanx.protocols.coordinator import Coordinator
from phalanx.protocols.evaluation.surveys import objective_at
from phalanx.protocols.plan import Plan
from phalanx.protocols.setup import Agreement

_SECONDS = 3.0
_known: dict[str, float | None] = {}


def is_convex(plan: Plan) -> bool:
    plain = type(plan.objective) in (CrossEntropy, SquaredError)
    return plain and plan.model.is_linear and not plan.objective.nonconvex


def known_minimum(agreement: Agreement, fingerprint: str) -> float | None:
    """`f*` if the problem is convex and it can be found. The runs of a sweep share one search."""
    plan = agreement.plan
    if not is_convex(plan):
        return None
    problem = [part.table() for part in (plan.data, plan.model, plan.objective)]
    shares = agreement.facts.measured["rows"].tolist()
    key = json.dumps([fingerprint, problem, shares, plan.dtype, agreement.model.size])
    if key not in _known:
        found = minimise(agreement.coordinator, plan)
        _known[key] = None if found is None else found[0]
    return _known[key]


def minimise(coordinator: Coordinator, plan: Plan) -> tuple[float, torch.Tensor] | None:
    """The honest parties' minimum and its place, by L-BFGS on their evaluations.

    `None` if the gradient does not vanish within a few seconds. Without a penalty, separable
    classes have no minimum, so that search gives up early.
    """
    from scipy.optimize import minimize  # slow to import

    like, deadline = coordinator.state["point"], math.inf
    seen: list[tuple[float, float]] = []
    best = like

    def objective(x: Array) -> tuple[float, Array]:
        nonlocal best, deadline
        if time.process_time() > deadline:
            raise TimeoutError
        point = torch.tensor(x).to(like)
        loss, gradient = objective_at(coordinator, point)
        deadline = min(deadline, time.process_time() + _SECONDS)
        seen.append((float(gradient.norm()), loss))
        best = point if seen[-1] == min(seen) else best
        return loss, gradient.numpy(force=True)

    bounded = plan.objective.l2 or plan.objective.task == "numbers"
    limits = {
        "maxfun": 2000 if bounded else 100,
        "ftol": 0.0,
        "gtol": 0.0,
        "maxcor": 30,
        "maxls": 10,
    }
    with suppress(TimeoutError):
        minimize(objective, np.zeros(len(like)), jac=True, method="L-BFGS-B", options=limits)
    (norm, loss), first = min(seen), seen[0][0]
    tolerance = 1e-6 if like.dtype is torch.float64 else 1e-3
    return (loss, best) if norm <= tolerance * first else None
