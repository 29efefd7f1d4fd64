"""The least value of a convex objective, from which reports plot `f - f*`."""

import math
from contextlib import suppress

import numpy as np
import torch

from phalanx.data.source import checksum
from phalanx.kernels.jit import Array
from phalanx.objectives.losses import CrossEntropy, SquaredError
from phalanx.protocols.evaluation.surveys import objective_at
from phalanx.protocols.plan import Plan
from phalanx.protocols.setup import Agreement

_WORK = 1e9
"""What a search may cost, in products of a weight and a feature: under a second."""
_WORK_FOR_EACH_WEIGHT = 200
"""L-BFGS's own, in each step."""
_WIDEST_DENSE = 1000
"""Wider rows are taken to be sparse."""
_FEWEST_EVALUATIONS, _MOST_EVALUATIONS = 25, 500
_UNPENALISED_EVALUATIONS = 60
"""Without a penalty, separable classes have no minimum, so that search gives up early."""

_known: dict[tuple[str, int, float, int], float | None] = {}


def known_minimum(agreement: Agreement, fingerprint: str) -> float | None:
    """`f*`, if `minimise` finds it. Runs on the same problem share one search."""
    if not (budget := _budget(agreement)):
        return None
    # The value and slope at a random point identify the objective, whatever settings led to it.
    like = agreement.coordinator.state["point"]
    probe = torch.from_numpy(np.random.default_rng(0).normal(size=len(like))).to(like)
    loss, gradient = objective_at(agreement.coordinator, probe)
    key = fingerprint, budget, loss, checksum([gradient.numpy(force=True)])
    if key not in _known:
        found = minimise(agreement)
        _known[key] = None if found is None else found[0]
    return _known[key]


def minimise(agreement: Agreement) -> tuple[float, torch.Tensor] | None:
    """The honest parties' minimum and its place, by L-BFGS on their evaluations.

    `None` if the problem is not convex, or the gradient does not vanish within the budget.
    """
    if not (budget := _budget(agreement)):
        return None
    from scipy.optimize import minimize  # slow to import

    like = best = agreement.coordinator.state["point"]
    # The loss is off by the square of the gradient's norm, so below this it cannot improve.
    exact = math.sqrt(torch.finfo(like.dtype).eps) / 2
    seen: list[tuple[float, float]] = []

    def objective(x: Array) -> tuple[float, Array]:
        nonlocal best
        point = torch.tensor(x).to(like)
        loss, gradient = objective_at(agreement.coordinator, point)
        seen.append((float(gradient.norm()), loss))
        best = point if seen[-1] == min(seen) else best
        if len(seen) == budget or seen[-1][0] <= exact * seen[0][0]:
            raise _Enough
        return loss, gradient.numpy(force=True)

    limits = {"ftol": 0.0, "gtol": 0.0, "maxcor": 30, "maxls": 5}
    with suppress(_Enough):
        minimize(objective, np.zeros(len(like)), jac=True, method="L-BFGS-B", options=limits)
    (norm, loss), first = min(seen), seen[0][0]
    tolerance = 1e-6 if like.dtype is torch.float64 else 1e-3
    return (loss, best) if norm <= tolerance * first else None


class _Enough(Exception):
    """Stops the solver between its own tests."""


def _is_convex(plan: Plan) -> bool:
    plain = type(plan.objective) in (CrossEntropy, SquaredError)
    return plain and plan.model.is_linear and not plan.objective.nonconvex


def _budget(agreement: Agreement) -> int:
    """How many evaluations a search may take; 0 if it is not worth starting.

    It follows from the problem's size and never from the clock, so that results repeat.
    """
    plan, size = agreement.plan, agreement.model.size
    if not _is_convex(plan):
        return 0
    counts, width = agreement.facts.measured["rows"], math.prod(agreement.schema.shape)
    rows = counts.max() if plan.data.split == "replicate" else counts.sum()
    work = size * (rows * min(_WIDEST_DENSE / width, 1) + _WORK_FOR_EACH_WEIGHT)
    bounded = plan.objective.l2 or plan.objective.task == "numbers"
    budget = int(min(_WORK / work, _MOST_EVALUATIONS if bounded else _UNPENALISED_EVALUATIONS))
    return budget if budget >= _FEWEST_EVALUATIONS else 0
