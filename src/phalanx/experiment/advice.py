"""What a set-up tolerates and costs, and what the theorems promise for it."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import numpy as np
from torch import Tensor

from phalanx.core.errors import InputError
from phalanx.core.parts import Trait
from phalanx.experiment.file import table_of
from phalanx.experiment.minimum import minimise
from phalanx.experiment.simulate import prepare, with_data
from phalanx.experiment.training import Options, Training
from phalanx.methods.marina import ByzVrMarina, PageMethod
from phalanx.protocols.evaluation.surveys import evaluate
from phalanx.runners.simulation import Simulation
from phalanx.theory.constants import Constants, measure_constants
from phalanx.theory.theorems import MarinaBounds

_TRIAL_ROUNDS = 4


@dataclass(frozen=True)
class Promise:
    """One theorem: at this step size, the error is within the target of the floor in time."""

    lr: float
    floor: float
    rounds: int
    bytes_up: float
    bytes_down: float
    """Totals over all the parties and rounds, in expectation."""


@dataclass(frozen=True)
class Advice:
    """The answer of `advise`."""

    guarantee: str
    method: str
    lr: float
    rounds: int
    most_tolerated: int
    """By this rule among these parties, without bucketing."""
    largest_bucket: int
    bytes_up: float
    bytes_down: float
    """Of a typical round, over all the parties."""
    target: float
    constants: Constants | None = None
    heterogeneity_seen: float | None = None
    """The larger of zeta squared at the start and, for a convex problem, at the minimum."""
    c_delta: float | None = None
    omega: float | None = None
    p: float | None = None
    nonconvex: Promise | None = None
    linear_rate: Promise | None = None
    """Byz-VR-MARINA's theorems for this set-up, whichever method it names."""
    theory_lr: float | None = None
    """What `lr = "theory"` gives the named method."""
    obstacle: str = ""
    """Why the theorems do not apply, if they do not."""


def advise(
    experiment: str | PathLike[str] | Mapping[str, Any],
    overrides: Sequence[str] = (),
    *,
    target: float = 1e-6,
) -> Advice:
    """Study an experiment file, or the same tables as a dictionary, without training.

    Round counts are for an error within `target` of each theorem's floor.

    >>> advise({"data": {"train": "builtin:iris"}, "parties": {"count": 20}}).largest_bucket
    2
    """
    if not 0 < target < np.inf:
        raise InputError(f"target = {target} is not valid: expected a number above 0")
    training = prepare(*with_data(table_of(experiment, overrides)), Options())
    plan = training.experiment
    rule, inputs = plan.aggregator, plan.method.inputs(plan)
    theory = _theory(training, target)
    return Advice(
        plan.guarantee(),
        plan.method.label,
        plan.method.step_size,
        plan.rounds,
        max(rule.most_tolerated(inputs, inputs), 0) if rule.robust else 0,
        rule.largest_bucket(inputs, plan.parties.byzantine),
        *_traffic(training),
        target,
        **theory,
    )


def _traffic(training: Training) -> tuple[float, float]:
    """The median of a few real rounds, which leaves out the rare uncompressed ones."""
    coordinator, runner, totals = training.coordinator, training.runner, []
    for coordinator.round in range(_TRIAL_ROUNDS):
        training.agreement.protocol.round(coordinator)
        sent = runner.metrics()
        totals.append((sent["bytes_up"] + sent.get("bytes_between", 0), sent["bytes_down"]))
    up, down = np.median(np.diff(totals, axis=0), axis=0)
    return float(up), float(down)


def _theory(training: Training, target: float) -> dict[str, Any]:
    plan, runner, coordinator = training.experiment, training.runner, training.coordinator
    assert isinstance(runner, Simulation)
    offered = plan.objective.offers()
    if Trait.FULL_GRADIENTS not in offered or Trait.SADDLE in offered:
        return {"obstacle": f"{plan.objective.label} is not a mean loss over rows"}
    if plan.privacy is not None:
        return {"obstacle": "they do not cover the clipping, noise or masks of [privacy]"}
    oracle, start = runner.site.oracle, coordinator.state["point"]
    if (buffers := coordinator.state.get("buffers")) is not None:
        oracle.load_buffers(buffers, runner.honest)
    facts = training.agreement.facts
    rows = {"rows": oracle.shares.counts[runner.honest].astype(float)}
    facts = replace(facts, measured=measure_constants(oracle, start, runner.honest) | rows)

    def spread(point: Tensor) -> float:
        gradients = oracle.full_gradients(point, runner.honest, 0)
        return float((gradients - gradients.mean(dim=0)).square().sum(dim=1).mean())

    marina = ByzVrMarina(batch_size=plan.method.batch_size or int(facts.typical("rows")))
    if isinstance(plan.method, PageMethod):
        marina = marina.replace(p=plan.method.p, sampling=plan.method.sampling)
    constants = Constants.of(facts, marina.sampling == "importance")
    minimum = minimise(training.agreement)
    points = [start] if minimum is None else [start, minimum[1]]
    spreads = [0.0] if constants.same_data else [spread(point) for point in points]
    found: dict[str, Any] = {"constants": constants, "heterogeneity_seen": max(spreads)}
    if plan.method.analysed:
        with suppress(InputError):
            found["theory_lr"] = plan.method.theory_lr(plan, facts)
    try:
        if Trait.UNBIASED_COMPRESSOR not in plan.compressor.offers():
            raise InputError(f"they need {Trait.UNBIASED_COMPRESSOR.value}")
        p = marina.p or marina.default_p(plan, facts)
        bounds = MarinaBounds(marina.setting(plan, facts), p, marina.batch_size)
    except InputError as error:
        return found | {"obstacle": str(error)}

    # Where the minimum is unknown, a loss is taken to be at least 0.
    gap = max(evaluate(coordinator)[0].get("loss", 0.0) - (minimum[0] if minimum else 0.0), 0.0)
    zeta2 = max(spreads) if constants.heterogeneity is None else constants.heterogeneity
    layout = plan.compressor.layout(len(start), start.dtype).values()
    compressed = sum(math.prod(field.shape) * field.dtype.itemsize for field in layout)
    each = np.array([p * start.nbytes + (1 - p) * compressed, start.nbytes]) * plan.parties.count

    def promise(lr: float, floor: float, rounds: int) -> Promise:
        return Promise(lr, floor, rounds, *(each * float(rounds)).tolist())

    rounds = bounds.nonconvex_rounds(target, gap, spreads[0])
    found["nonconvex"] = promise(bounds.nonconvex_lr, bounds.nonconvex_floor(zeta2), rounds)
    if bounds.pl_lr is not None:
        rounds = bounds.pl_rounds(target, gap, spreads[0])
        found["linear_rate"] = promise(bounds.pl_lr, bounds.pl_floor(zeta2), rounds)
    return found | {"c_delta": bounds.setting.c_delta, "omega": bounds.setting.omega, "p": p}
