"""The coordinator half of set-up: agree on an encoding, a model and the data-driven settings."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from phalanx.aggregators.defence import Defence
from phalanx.core import limits
from phalanx.core.errors import InputError
from phalanx.core.facts import Facts
from phalanx.core.messages import Channel, Request
from phalanx.core.random import Key, seeded
from phalanx.core.settings import Settings
from phalanx.data.schema import Schema, Summary, agree
from phalanx.models.base import check_weights
from phalanx.models.flat import FlatModel
from phalanx.protocols.base import Protocol
from phalanx.protocols.coordinator import Coordinator
from phalanx.protocols.plan import Plan
from phalanx.protocols.private.rules import check_model, run_name


@dataclass(frozen=True)
class Agreement:
    """A run that is ready for its first round."""

    plan: Plan
    """With every data-driven setting resolved."""
    schema: Schema
    facts: Facts
    model: FlatModel
    protocol: Protocol
    coordinator: Coordinator


def set_up(
    plan: Plan, channel: Channel, defence: Defence, key: Key, folder: Path | None = None
) -> Agreement:
    """Three surveys: `summarise` the rows, `measure` them once encoded, and `start`.

    A coordinator that adds privacy noise keeps its ledger in `folder`.
    """
    statements = channel.survey(Request("summarise", 0))
    train, test = (
        [Summary.make(summary) for statement in statements for summary in statement.settings[name]]
        for name in ("train", "test")
    )
    schema = agree(train, test, plan.data, plan.objective.task, plan.parties.byzantine)
    seed = key.seed("model")
    model = build_model(plan, schema, seed)
    schema = _fitted(schema, model)
    space = plan.objective.space(model, schema)
    _check_size(plan, space.start)
    model.check_batch_size(plan.method.batch_size)

    settings: dict[str, Any] = {"schema": schema.table(), "seed": seed}
    if plan.privacy is not None:
        check_model(model)
        settings["run"] = run_name(key)
    statements = channel.survey(Request("measure", 0, {}, settings))
    measured = {
        name: np.concatenate([statement.arrays[name].numpy() for statement in statements])
        for name in statements[0].arrays
    }
    parties = plan.parties
    facts = Facts(measured, parties.byzantine, parties.count, len(space.start), plan.rounds)
    given, changes = plan, {}
    if given.privacy is not None and given.privacy.noisy:
        from phalanx.protocols.private.noise import calibrated  # needs the privacy extra

        plan = calibrated(plan, facts)
        changes["privacy"] = _changes(given.privacy, plan.privacy or given.privacy)
    method, objective = plan.method.resolve(plan, facts), plan.objective.resolve(facts)
    changes["method"] = _changes(given.method, method)
    changes["objective"] = _changes(given.objective, objective)
    channel.survey(Request("start", 0, {}, changes))

    plan = plan.replace(method=method, objective=objective)
    space = objective.space(model, schema)
    if plan.privacy is None:
        coordinator = Coordinator(channel, defence, space, model.start_buffers, parties.count, key)
    else:
        from phalanx.protocols.private.coordinator import PrivateCoordinator

        coordinator = PrivateCoordinator(plan, channel, defence, space, key, folder)
    return Agreement(plan, schema, facts, model, method.protocol(plan, space), coordinator)


def build_model(plan: Plan, schema: Schema, seed: int) -> FlatModel:
    """The same starting model for every member that is given the same seed."""
    with seeded(seed):
        module = plan.model.build(schema.shape, plan.objective.outputs(schema))
        check_weights(sum(p.numel() for p in module.parameters() if not is_lazy(p)))
        return FlatModel(module, schema.shape, plan.torch_dtype, torch.device(plan.device))


def _fitted(schema: Schema, model: FlatModel) -> Schema:
    """The schema for a model that has its own idea of the number of classes."""
    classes, outputs = schema.class_count, math.prod(model.output_shape)
    if schema.task != "classes" or (classes == 2 and outputs == 1):
        return schema
    if len(model.output_shape) == 1:
        if outputs == classes:
            return schema
        if not schema.positive and set(schema.classes) <= set(range(outputs)):
            return schema.replace(classes=tuple(range(outputs)))
    raise InputError(
        f"the model's output has shape {model.output_shape}, but the labels have {classes} "
        "classes; it needs one output for each, or a single output for two"
    )


def _check_size(plan: Plan, start: torch.Tensor) -> None:
    stacked = plan.method.inputs(plan) * start.nbytes
    if stacked > limits.ROUND_BYTES:
        raise InputError(
            f"one round's vectors would take {stacked / 2**30:,.0f} GiB, above the limit of "
            f"{limits.ROUND_BYTES // 2**30} GiB; use fewer parties per round or a smaller model"
        )


def _changes(before: Settings, after: Settings) -> dict[str, Any]:
    old = before.table()
    return {key: value for key, value in after.table().items() if old.get(key) != value}
