"""Which plans may be private. Whatever is not listed here is refused."""

from typing import TYPE_CHECKING, Any, TypeVar

import torch

from phalanx.compressors.base import DENSE
from phalanx.core.errors import InputError
from phalanx.core.extras import require
from phalanx.core.random import Key, seeded
from phalanx.data.schema import undeclared
from phalanx.models.base import copy_of
from phalanx.models.flat import FlatModel
from phalanx.objectives.losses import CrossEntropy, CustomLoss, SquaredError
from phalanx.privacy.buckets import Buckets
from phalanx.privacy.settings import SMALLEST_SUM, Privacy

if TYPE_CHECKING:
    from phalanx.protocols.plan import Plan

_Plan = TypeVar("_Plan", bound="Plan")

_PLAIN = "sgd br-sgdm br-csgd fedavg fedprox fedavgm fedgm fedadagrad fedadam fedams fedyogi"
"""Their parties take one batch gradient a step, and their coordinators need only an aggregate."""
_REDUCED = "br-mvr saga byrd-saga br-csaga byrd-svrg sarah geom-sarah page vr-marina byz-vr-marina"
_MINIMAX = "local-sgda local-sgda-plus momentum-local-sgda fedsgda-m fedsgda-plus coda-plus"
_CONDITIONAL = "fcsg fcsg-m acc-fcsg-m"
METHODS = {
    "record-level privacy": f"{_PLAIN} fednova scaffold br-diana".split(),
    "party-level privacy": _PLAIN.split(),
    "secure aggregation": f"{_PLAIN} {_REDUCED} {_MINIMAX} {_CONDITIONAL}".split(),
}
_OBJECTIVES = (CrossEntropy, SquaredError, CustomLoss)
_USUAL_BUCKET = 32
_MOST_MASKED = 1024


def steps_per_round(plan: "Plan") -> int:
    """The most gradient steps that a party takes for one reply."""
    return int(getattr(plan.method, "local_steps", 1))


def is_plain_mean(plan: "Plan") -> bool:
    return plan.aggregator.label == "mean" and not plan.aggregator.pre


def has_secret_cohorts(plan: "Plan") -> bool:
    """Whether the guarantee rests on nobody knowing who took part in a round."""
    central = plan.privacy is not None and plan.privacy.noise_at == "coordinator"
    return central and plan.method.inputs(plan) < plan.parties.count


def run_name(key: Key) -> str:
    """What ledgers call the run. A resumed run has the same key, and so the same name."""
    return f"{key.seed('run name'):016x}"


def buckets_of(plan: "Plan") -> Buckets:
    assert plan.privacy is not None
    assert plan.privacy.bucket_size is not None
    return Buckets(plan.parties.count, plan.privacy.bucket_size)


def maskable_attackers(count: int) -> int:
    """The most attackers that masked buckets can outnumber twice over, but at least one."""
    return max((count // SMALLEST_SUM - 1) // 2, 1)


def checked_private(plan: _Plan, privacy: Privacy) -> _Plan:
    """The plan with its privacy and aggregator resolved, if the guarantee holds for it."""
    require("privacy", "cryptography", "Crypto", "dp_accounting")
    changes: dict[str, Any] = {}
    if privacy.noisy:
        _check_method(plan, f"{privacy.unit}-level privacy")
        _check_noisy(plan, privacy)
        privacy = privacy.replace(noise_at=_noise_at(plan, privacy))
        changes["data"] = plan.data.replace(declared=True)
    aggregator, inputs = plan.aggregator, plan.method.inputs(plan)
    if privacy.secure_aggregation:
        _check_method(plan, "secure aggregation")
        _check_masked(plan)
        privacy = privacy.replace(bucket_size=_bucket_size(plan, privacy))
        aggregator = aggregator.replace(bucket_size=1)
        inputs = buckets_of(plan.replace(privacy=privacy)).count
    aggregator = aggregator.resolve(inputs, plan.parties.byzantine)
    return plan.replace(privacy=privacy, aggregator=aggregator, **changes)


def check_model(model: FlatModel) -> None:
    """Refuse a model that keeps statistics of the rows it sees. Constant buffers are fine."""
    if model.start_buffers is None:
        return
    module = copy_of(model.in_mode(True))
    before = {name: buffer.clone() for name, buffer in module.named_buffers()}
    with torch.no_grad(), seeded(0, model.device):
        module(torch.rand(2, *model.shape, device=model.device).to(model.input_dtype))
    for name, buffer in module.named_buffers():
        if not torch.equal(buffer.nan_to_num(), before[name].nan_to_num()):
            raise InputError(
                f"the model's buffer {name} follows the rows it trains on, and [privacy] cannot "
                "cover it; in place of batch norm, use GroupNorm or LayerNorm"
            )


def _check_method(plan: "Plan", protection: str) -> None:
    method = plan.method
    # A user's subclass inherits a name, but may send or remember anything.
    built_in = method.is_built_in()
    if not built_in or method.label not in METHODS[protection]:
        label = method.label if built_in else "a method of your own"
        raise InputError(
            f"{protection} does not cover {label}; set method.name to one of "
            + ", ".join(METHODS[protection])
        )
    if getattr(method, "weights", "equal") != "equal":
        raise InputError(f'{protection} keeps row counts hidden; set method.weights = "equal"')


def _check_noisy(plan: "Plan", privacy: Privacy) -> None:
    method, data = plan.method, plan.data
    if type(plan.objective) not in _OBJECTIVES:
        raise InputError(
            f"differential privacy does not cover {plan.objective.label}; it needs a loss of "
            "each row alone: cross-entropy, squared-error or your own"
        )
    if getattr(method, "local_epochs", None) is not None:
        raise InputError("method.local_epochs would reveal row counts; give method.local_steps")
    if isinstance(method.lr, str) and method.lr != "auto":
        raise InputError(f'method.lr = "{method.lr}" needs statistics of the rows; give a number')
    if wanted := undeclared(data, plan.objective.task):
        raise InputError(
            "a private run learns nothing about the rows at set-up; declare "
            + "; and ".join(wanted)
        )
    if data.test_fraction is not None and not privacy.public_test:
        raise InputError(
            "data.test_fraction would publish exact metrics of private rows; remove it, or "
            "declare those rows public with privacy.public_test = true"
        )
    if privacy.unit == "record":
        if data.split == "replicate" and plan.parties.count > 1:
            raise InputError(
                'with data.split = "replicate" every party would spend the budget of the same '
                'rows; record-level privacy needs "iid" or "dirichlet"'
            )
        return
    if privacy.rows is not None:
        raise InputError('privacy.rows needs privacy.unit = "record"')
    if plan.compressor is not DENSE:
        raise InputError("party-level privacy clips and noises dense updates; drop [compressor]")
    if privacy.delta * plan.parties.count >= 1:
        raise InputError(
            f"privacy.delta = {privacy.delta:g} would allow publishing a party's rows outright; "
            f"it must be below 1 / {plan.parties.count} parties"
        )


def _noise_at(plan: "Plan", privacy: Privacy) -> str:
    central = privacy.unit == "party" and is_plain_mean(plan)
    if privacy.noise_at == "coordinator" and not central:
        raise InputError(
            'privacy.noise_at = "coordinator" needs privacy.unit = "party" and the plain mean, '
            "on which one party's effect is bounded"
        )
    return privacy.noise_at or ("coordinator" if central else "party")


def _check_masked(plan: "Plan") -> None:
    count, rule = plan.parties.count, plan.aggregator
    if not SMALLEST_SUM <= count <= _MOST_MASKED:
        raise InputError(
            f"secure aggregation takes {SMALLEST_SUM} to {_MOST_MASKED:,} parties, not {count:,}"
        )
    if plan.compressor is not DENSE:
        raise InputError("masked vectors cannot be compressed; drop [compressor]")
    if plan.method.inputs(plan) != count:
        raise InputError("masked buckets are fixed for the run, so drop method.cohort")
    if rule.bucket_size not in (None, 1):
        raise InputError(
            "under secure aggregation the buckets are the masked ones; set privacy.bucket_size "
            "in place of aggregator.bucket_size"
        )
    if getattr(rule, "trusted", None) is not None:
        raise InputError(f"{rule.label} needs one party's own vector, which masking hides")


def _bucket_size(plan: "Plan", privacy: Privacy) -> int:
    count, byzantine = plan.parties.count, plan.parties.byzantine
    needed = plan.aggregator.least_inputs(byzantine)
    if count < needed * SMALLEST_SUM:
        raise InputError(
            f"{count} parties can have masking or robustness, not both: to tolerate {byzantine} "
            f"Byzantine, {plan.aggregator.label} needs {needed} masked buckets of {SMALLEST_SUM}, "
            f"so {needed * SMALLEST_SUM} parties. Lower parties.byzantine (0 keeps masking alone), "
            "or drop privacy.secure_aggregation"
        )
    size = privacy.bucket_size or count // max(needed, -(-count // _USUAL_BUCKET))
    if count // size < needed:
        raise InputError(
            f"{count} parties in masked buckets of {size} give {count // size}, but "
            f"{plan.aggregator.label} needs {needed}; set privacy.bucket_size to {count // needed}"
        )
    return size
