"""Aggregation on its own, for callers with a training loop of theirs."""

import secrets
from collections.abc import Collection, Mapping
from functools import lru_cache
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor

from phalanx.aggregators.base import Aggregator, Context, a_fifth
from phalanx.aggregators.cloud import Cloud
from phalanx.aggregators.defence import LIMITS, Defence
from phalanx.aggregators.pre import Bucketing
from phalanx.aggregators.stacking import stack
from phalanx.aggregators.unscreened import try_unscreened
from phalanx.core.code import is_reference
from phalanx.core.errors import InputError
from phalanx.core.random import Key
from phalanx.kernels.jit import Indices

_UNUSED_KEY, _FRESH = Key.from_seed(0), Context()


def aggregate(
    vectors: Any,
    rule: Any = "geometric-median",
    *,
    byzantine: int | None = None,
    seed: int | None = None,
    previous: Any = None,
    buffers: Collection[str] = (),
    **settings: Any,
) -> Any:
    """Combine the parties' vectors or models into one of the same kind, leaving them unchanged.

    An input that is non-finite or overflowing is dropped, and counts as one of the tolerated.

    Args:
        vectors: An `[n, d]` tensor or array, or a list of vectors, of state dicts, or of lists of
            layers. Half precision is combined in float32.
        rule: An aggregator, its name, or a dictionary with a `name` and settings.
        byzantine: How many bad inputs to tolerate. Default: a fifth, or none for the mean.
        seed: Fixes the buckets. By default nobody can foresee them.
        previous: The last result, for centered clipping to start from.
        buffers: Entries of a state dict that are not weights, besides whole numbers and
            `running_mean` and `running_var`. Each value of those gets the median.
        settings: The rule's settings, such as `pre` and `bucket_size`. It buckets only when asked.

    Raises:
        InputError: If the inputs differ in shape, are too few for the rule, or more of them are
            non-finite than are tolerated.

    >>> aggregate([[1, 5], [2, 4], [3, 3], [float("nan"), 0]], "trimmed-mean", byzantine=1)
    [2.0, 4.0]
    """
    cloud, restore = stack(vectors, buffers)
    if "pre" in settings and isinstance(settings["pre"], list):
        settings["pre"] = tuple(settings["pre"])
    # Validating the settings takes longer than a small aggregation does.
    resolve = _resolve_once if _is_constant(rule, settings) else _resolve
    defence = resolve(rule, cloud.count, byzantine, **settings)
    aggregator, tolerated = defence.aggregator, defence.byzantine
    context = _FRESH if previous is None else Context(_start(previous, aggregator, cloud, buffers))
    draw = 0
    if defence.buckets:
        draw = secrets.randbits(63) if seed is None else Key.from_seed(seed).seed("buckets")

    kept = None
    result = try_unscreened(cloud, defence, draw, context)
    if result is None:
        if (kept := _screened(cloud, tolerated)) is not None:
            tolerated -= cloud.count - len(kept)
            cloud = cloud.subset(kept)
        result = defence.apply(cloud, tolerated, draw, Context(context.previous, kept))
    if not defence.shares_cloud:
        result = result.clone()  # It might be a view of the caller's own data.
    return restore(result, kept, not defence.byzantine and not aggregator.robust)


def _is_constant(rule: Any, settings: dict[str, Any]) -> bool:
    try:
        hash((rule, *settings.values()))
    except TypeError:
        return False
    return not (isinstance(rule, str) and ":" in rule and is_reference(rule))


def _resolve(rule: Any, count: int, byzantine: Any, /, **settings: Any) -> Defence:
    if isinstance(rule, str | Mapping):
        aggregator = Aggregator.make(
            {**({"name": rule} if isinstance(rule, str) else rule), **settings}
        )
    else:
        aggregator = Aggregator.make(rule)
        aggregator = aggregator.replace(**settings) if settings else aggregator
    if byzantine is None:
        byzantine = a_fifth(count) if aggregator.robust else 0
    elif isinstance(byzantine, bool) or not isinstance(byzantine, Integral) or byzantine < 0:
        raise InputError(f"byzantine must be a count of parties, not {byzantine!r}")
    if byzantine >= count:
        raise InputError(f"byzantine = {byzantine} leaves no honest input among {count}")
    if aggregator.bucket_size is None and Bucketing() not in aggregator.pre:
        aggregator = aggregator.replace(bucket_size=1)
    return Defence(aggregator.resolve(count, int(byzantine)), int(byzantine), _UNUSED_KEY)


_resolve_once = lru_cache(maxsize=256, typed=True)(_resolve)


def _start(previous: Any, rule: Aggregator, cloud: Cloud, buffers: Collection[str]) -> Tensor:
    if not rule.remembers:
        raise InputError(f"{rule.label} has no use for previous; centered-clipping has")
    origin, start = cloud.origin(), stack([previous], buffers)[0]
    point = start.vectors()[0].to(origin)
    if point.shape != origin.shape or not start.squared_lengths()[0] <= LIMITS[origin.dtype]:
        raise InputError(f"previous must hold {len(origin)} finite weights, as each input does")
    return point


def _screened(cloud: Cloud, byzantine: int) -> Indices | None:
    """The rows that are neither non-finite nor overflowing, unless that is all of them."""
    lengths, limit = cloud.squared_lengths(), LIMITS[cloud.dtype]
    if lengths[lengths.argmax()] <= limit:  # NaN counts as the largest.
        return None
    sound = lengths <= limit
    if len(rejected := np.flatnonzero(~sound)) > byzantine:
        raise InputError(
            f"{len(rejected)} of {cloud.count} inputs are non-finite or overflowing, the first at "
            f"position {rejected[0]}, but byzantine = {byzantine}"
        )
    return np.flatnonzero(sound)
