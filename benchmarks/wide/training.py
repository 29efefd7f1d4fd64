"""A round of every method and objective."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from benchmarks.harness import round_cost, seconds
from benchmarks.wide.jobs import BATCH, JOBS, Job, chosen
from phalanx import InputError
from phalanx.data.arrays import from_pair
from phalanx.data.read import Loaded
from phalanx.experiment.process import reusing_memory, threads_for
from phalanx.experiment.schema import Experiment
from phalanx.experiment.simulate import prepare
from phalanx.experiment.training import Options, Training
from phalanx.methods import Method
from phalanx.objectives import Objective

_SECONDS = 0.15
_RANKING = ("auroc", "auprc")
# They perturb every feature of a row, so no row stays sparse.
_DENSE = ("adversarial", "invariant-logistic")
# How many forward and backward passes the objective makes for a row that it counts once.
_PASSES = {"adversarial": 6, "invariant-logistic": 10, "maml": 2}


def set_up(job: Job, method: str | None, objective: str | None) -> Training:
    data: dict[str, Any] = {"split": "replicate" if method == "btard-sgd" else "iid"}
    named = objective or Method.members()[method or "sgd"].default_objective
    if named in _RANKING and job.classes > 2:
        data["positive"] = [0, 1, 2, 3]
    table = {
        "data": data,
        "parties": {"count": job.parties},
        "model": job.model,
        "method": {"name": method or Objective.members()[named].default_method, "lr": 0.01},
        "objective": named,
    }
    return prepare(Experiment.make(table), Loaded(from_pair(*job.data, "job"), []), Options())


def cell(job: Job, method: str | None = None, objective: str | None = None) -> str:
    try:
        training = set_up(job, method, objective)
    except InputError:
        return "refused"
    plan = training.experiment
    if job.stored and job.features > 1000 and plan.objective.label in _DENSE:
        return "dense by nature"
    gradients = job.batch_gradients()
    vectors = torch.ones(plan.method.inputs(plan), job.weights, dtype=job.dtype)
    # The least that a party's state and a coordinator's rule can cost: a blend, and a mean.
    state = vectors.clone()
    exchange = partial(seconds, lambda: state.lerp_(vectors, 0.1).mean(dim=0), 3)
    with threads_for(vectors.numel()), reusing_memory(vectors.nbytes):
        round_cost(training, 0), round_cost(training, 0), gradients()
        ours, samples = round_cost(training, _SECONDS)
        batches = samples * _PASSES.get(plan.objective.label, 1) / (job.parties * BATCH)
        bare = batches * min(seconds(gradients, 2) for _ in range(2)) + min(exchange(), exchange())
    return f"{ours * 1e3:.4g} ({ours / bare:.1f})"


def methods(words: list[str]) -> Iterator[list[str]]:
    """Milliseconds a round at the method's defaults (and the multiple of its arithmetic)."""
    jobs = chosen(JOBS, words)
    yield ["method", *jobs]
    for name in chosen(Method.members(), words):
        yield [name, *(cell(JOBS[job], method=name) for job in jobs)]


def objectives(words: list[str]) -> Iterator[list[str]]:
    """Milliseconds a round under the objective's method (and the multiple of its arithmetic)."""
    jobs = chosen(JOBS, words)
    yield ["objective", *jobs]
    for name in chosen(Objective.members(), words):
        yield [name, *(cell(JOBS[job], objective=name) for job in jobs)]
