"""Checking what parties say in surveys, so that a liar cannot crash or falsely stop a run."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from phalanx.core import limits
from phalanx.core.errors import InputError, RunError
from phalanx.core.messages import Request, Statement
from phalanx.data.schema import Summary
from phalanx.kernels.jit import Array
from phalanx.protocols.plan import Plan
from phalanx.runners.network import wire

SCORE_BINS = 1024
"""Test scores leave a party as a histogram with this many fixed bins."""
SUMMARY_BYTES = 8 * 2**20

_SMALL_BYTES = 16 * limits.CLASSES + 2**20
_OUTLIER = 100
"""A loss or gradient is not believed if it is this many times what enough others vouch for."""
_LARGEST_COUNT = 2.0**50
_OWN_METRIC, _MOST_OWN_METRICS = re.compile("total_[a-z0-9_]{1,40}"), 16
_TEST_FORMS = (
    {"rows", "correct"},
    {"rows", "correct", "scores", "positives", "negatives"},
    {"rows", "squared_error"},
    {"rows", "loss"},
)


def allowance(request: Request) -> wire.Allowance:
    """The largest reply to a survey: a summary, or some counts and one gradient."""
    if request.name == "summarise":
        return wire.Allowance(SUMMARY_BYTES)
    point = request.arrays.get("point")
    return wire.Allowance(body=_SMALL_BYTES + (0 if point is None else 8 * len(point)))


def check_size(statements: Sequence[Statement]) -> None:
    """A party's own check, so that it learns why it would be cut off."""
    if any(len(wire.encode({"settings": s.settings})[0]) > SUMMARY_BYTES - 64 for s in statements):
        raise InputError(
            f"the summary of these rows is above the limit of {SUMMARY_BYTES // 2**20} MiB; the "
            'experiment should set data.scale = "none", or declare its encoding'
        )


def vet(
    request: Request, messages: Mapping[int, wire.Message], plan: Plan
) -> tuple[list[Statement], dict[int, str]]:
    """The statements that can be used, and why each of the others was set aside."""
    rejected: dict[int, str] = {}
    usable: dict[int, wire.Message] = {}
    for party, message in messages.items():
        if request.name in ("test", "budget") and not message.arrays:
            continue  # It has no test rows, or no budget.
        if flaw := _flaw(request, message, plan):
            rejected[party] = flaw
        else:
            usable[party] = message

    forms = {party: _form(message) for party, message in usable.items()}
    for usual, _ in Counter(forms.values()).most_common(1):
        rejected |= {p: "other arrays than the rest" for p, form in forms.items() if form != usual}
    usable = {party: message for party, message in usable.items() if party not in rejected}
    if request.name == "evaluate":
        liars = max(plan.parties.byzantine - len(rejected), 0)
        if len(usable) <= liars:
            return [], rejected
        rejected |= dict.fromkeys(_outliers(usable, liars), "a loss or gradient beyond belief")

    statements = [
        Statement(np.array([party]), message.tensors(), message.header.get("settings", {}))
        for party, message in usable.items()
        if party not in rejected
    ]
    if not statements and request.name in ("summarise", "measure"):
        raise RunError(f"no party gave a usable answer to {request.name!r}; see the audit log")
    return statements, rejected


def _form(message: wire.Message) -> frozenset[tuple[object, ...]]:
    return frozenset((name, array.shape, array.dtype) for name, array in message.arrays.items())


def _flaw(request: Request, message: wire.Message, plan: Plan) -> str | None:
    """What is wrong with a statement, whatever the others say."""
    arrays, settings = message.arrays, message.header.get("settings", {})
    noisy = plan.privacy is not None and plan.privacy.noisy
    if message.kind != "reply" or type(settings) is not dict:
        return "not a statement"
    if request.name == "summarise":
        return _summary_flaw(settings, int(not (plan.data.declared or noisy)))
    if any(array.dtype not in (np.float32, np.float64, np.int64) for array in arrays.values()):
        return "arrays of the wrong type"
    if request.name == "evaluate":
        shapes = {"loss": (), "samples": (), "gradient": tuple(request.arrays["point"].shape)}
        if any(shapes.get(name) != array.shape for name, array in arrays.items()):
            return "arrays of the wrong shape"
        return None if "samples" in arrays and _counts(arrays["samples"]) else "no sample count"
    if request.name == "test":
        return None if _is_tally(arrays) else "counts that do not add up"
    if request.name == "budget":
        form = {("epsilon", (), np.dtype(float)), ("left", (1,), np.dtype(float))}
        return None if _form(message) == form else "arrays of the wrong shape"
    if not all(np.isfinite(array).all() for array in arrays.values()):
        return "a value that is not finite"
    if request.name == "measure":
        if any(array.shape[:1] != (1,) for array in arrays.values()):
            return "arrays of the wrong shape"
        if not noisy and not (
            "rows" in arrays and _counts(arrays["rows"]) and arrays["rows"].all()
        ):
            return "an impossible number of rows"
    return None


def _summary_flaw(settings: dict[str, Any], due: int) -> str | None:
    train, test = settings.get("train"), settings.get("test")
    if type(train) is not list or type(test) is not list or len(train) != due or len(test) > due:
        return "not one summary of training rows"
    try:
        for summary in (*train, *test):
            Summary.make(summary)
    except (InputError, TypeError, OverflowError, RecursionError) as error:
        return f"an unreadable summary: {error}"
    return None


def _counts(array: Array) -> bool:
    return bool(((array >= 0) & (array < _LARGEST_COUNT)).all() and not (array % 1).any())


def _is_tally(arrays: Mapping[str, Array]) -> bool:
    own = set(filter(_OWN_METRIC.fullmatch, arrays))
    if len(own) > _MOST_OWN_METRICS or any(arrays[name].ndim for name in own):
        return False
    arrays = {name: array for name, array in arrays.items() if name not in own}
    if set(arrays) not in _TEST_FORMS:
        return False
    rows = arrays["rows"]
    if rows.ndim != 1 or not _counts(rows) or not rows.any():
        return False
    if "correct" not in arrays:
        return len(rows) == 1 and all(array.size == 1 for array in arrays.values())
    correct = arrays["correct"]
    if correct.shape != rows.shape or not _counts(correct) or (correct > rows).any():
        return False
    if "scores" not in arrays:
        return True
    bins = [arrays[name] for name in ("negatives", "positives", "scores")]
    if any(array.shape != (SCORE_BINS,) for array in bins) or not np.isfinite(bins[2]).all():
        return False
    return all(map(_counts, bins[:2])) and [bins[0].sum(), bins[1].sum()] == rows.tolist()


def _outliers(usable: Mapping[int, wire.Message], liars: int) -> set[int]:
    """Those far above the largest claim that an honest party must share.

    If more than `liars` report a huge or non-finite loss, it is believed: the run has diverged.
    """
    parties, found = np.array(list(usable)), set()
    for name in {"loss", "gradient"} & usable[parties[0]].arrays.keys():
        sizes = np.array([np.abs(message.arrays[name]).max() for message in usable.values()])
        sizes[np.isnan(sizes)] = np.inf
        vouched = max(float(np.sort(sizes)[-1 - liars]), 1.0)
        found |= set(parties[sizes / _OUTLIER > vouched].tolist())
    return found if len(found) < len(usable) else set()
