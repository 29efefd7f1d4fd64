"""The noise that a plan calls for, and the defaults that follow from it. Nothing here sees data."""

import math
from typing import Any

import numpy as np

from phalanx.core.facts import Facts
from phalanx.privacy import accounting
from phalanx.privacy.budget import count_mechanism
from phalanx.privacy.mechanism import Mechanism
from phalanx.privacy.settings import LEAST_CLIP, Privacy
from phalanx.protocols.plan import Plan
from phalanx.protocols.private.rules import steps_per_round

_AMPLE_NOISE = 1.5
"""Batches so large that they need more noise than this gain little more accuracy."""
_LARGEST_DEFAULT_BATCH = 1024
_DRIFT = {True: 0.3, False: 0.2}
"""How far the whole run's noise may move each weight of a linear model, and of a network."""
_LONGEST_STEP = 0.5
_LONGEST_WITH_MOMENTUM = {True: 2.0, False: 1.0}
_LOCAL_LR = 0.1


def _privacy(plan: Plan) -> Privacy:
    assert plan.privacy is not None
    return plan.privacy


def rate(plan: Plan) -> float:
    """The chance that one unit is in one release, where that is kept secret; otherwise 1."""
    privacy = _privacy(plan)
    if privacy.unit == "record":
        assert privacy.rows is not None
        return min(plan.method.batch_size / privacy.rows, 1.0)
    central = privacy.noise_at == "coordinator"
    return plan.method.inputs(plan) / plan.parties.count if central else 1.0


def mechanism(plan: Plan) -> Mechanism:
    noise = _privacy(plan).noise_multiplier
    assert noise is not None
    return Mechanism(rate(plan), noise)


def cost(plan: Plan) -> int:
    """The releases in one reply."""
    return steps_per_round(plan) if _privacy(plan).unit == "record" else 1


def planned_releases(plan: Plan) -> int:
    """What one account must afford. A party knows when it is drawn, and pays for just those rounds.

    The allowance is two deviations above the expected draws; a party that uses it up sits out.
    """
    rounds, share = max(plan.rounds, 1), plan.method.inputs(plan) / plan.parties.count
    if _privacy(plan).noise_at == "coordinator":
        return rounds
    draws = rounds * share + 2 * math.sqrt(rounds * share * (1 - share))
    return min(math.ceil(draws), rounds) * cost(plan)


def deviation(plan: Plan) -> float:
    """The noise on each coordinate of one release.

    A party that is seen to reply hides one update among all others, up to twice the clip away.
    """
    privacy = _privacy(plan)
    assert privacy.clip is not None
    replaced = privacy.unit == "party" and privacy.noise_at == "party"
    return mechanism(plan).noise * privacy.clip * (2 if replaced else 1)


def divisor(plan: Plan) -> int:
    """The public number that divides one release: the expected size of its sample."""
    privacy = _privacy(plan)
    if privacy.unit == "record":
        assert privacy.rows is not None
        return min(plan.method.batch_size, privacy.rows)
    return plan.method.inputs(plan) if privacy.noise_at == "coordinator" else 1


def calibrated(plan: Plan, facts: Facts) -> Plan:
    """The plan with its batch size, noise, clip and step size filled in."""
    privacy, steps = _privacy(plan), planned_releases(plan)
    assert privacy.epsilon is not None
    budget = privacy.epsilon, privacy.delta
    spent = {}
    if privacy.unit == "record":
        # Room is kept for the counts even when `rows` is given: it may be a resumed run's.
        spent = {count_mechanism(privacy): 1}
        rows = privacy.rows or _typical_rows(plan, facts)
        plan = _with(plan, rows=rows)
        if "batch_size" not in plan.method.model_fields_set:
            sampled = 1 / accounting.single_noise(*budget)
            sampled /= math.sqrt(steps * math.expm1(_AMPLE_NOISE**-2))
            size = min(max(round(sampled * rows), plan.method.batch_size), _LARGEST_DEFAULT_BATCH)
            plan = plan.replace(method=plan.method.replace(batch_size=min(size, rows)))
    noise = privacy.noise_multiplier or accounting.calibrate(rate(plan), steps, spent, *budget)
    return _with_step_sizes(_with(plan, noise_multiplier=noise))


def _typical_rows(plan: Plan, facts: Facts) -> int:
    """The mean noisy count, or the median if some may be lies; never below the counts' noise."""
    rows = facts.typical("rows") if facts.byzantine else float(np.mean(facts.measured["rows"]))
    return round(max(rows, count_mechanism(_privacy(plan)).noise))


def _with_step_sizes(plan: Plan) -> Plan:
    """Smoothness is private, but clipping bounds every step, so the noise is what limits it."""
    privacy, linear = _privacy(plan), plan.model.is_linear
    # The deviation of all the run's noise in the aggregates, for each unit of the clip.
    unit = _with(plan, clip=1.0)
    total = deviation(unit) / divisor(unit) * math.sqrt(max(plan.rounds, 1) * cost(plan))
    if privacy.noise_at == "party":
        total /= math.sqrt(plan.method.inputs(plan))
    smoothed = getattr(plan.method, "momentum", 0) >= 0.5
    stride = min(
        _DRIFT[linear] / total, _LONGEST_WITH_MOMENTUM[linear] if smoothed else _LONGEST_STEP
    )
    if privacy.unit == "party" and hasattr(plan.method, "local_steps"):
        clip, lr = privacy.clip or max(_rounded(stride), LEAST_CLIP), _LOCAL_LR
    else:
        clip = privacy.clip or 1.0
        lr = _rounded(stride / clip)
    method = plan.method.replace(lr=lr) if plan.method.lr == "auto" else plan.method
    return _with(plan, clip=clip).replace(method=method)


def _with(plan: Plan, **changes: Any) -> Plan:
    return plan.replace(privacy=_privacy(plan).replace(**changes))


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
