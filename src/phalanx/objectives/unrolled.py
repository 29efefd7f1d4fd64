"""Several SGD steps through a stack of linear layers, without touching the first layer's weights.

After steps on batches `X_s` with slopes `S_s`, those weights are `W - lr sum_s S_s' X_s`. So their
outputs on the next batch `X` are `X W' - lr sum_s (X X_s') S_s`. A few large products then replace
two thin ones per step, each of which would stream every party's copy of `W` through the cache.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from phalanx.kernels.bridge import empty
from phalanx.kernels.jit import Indices
from phalanx.models.layered import Layer, Layered
from phalanx.objectives.network import NetworkOracle
from phalanx.objectives.oracle import Batch, Oracle

_SLICE_VALUES = 4_000_000
_FEWEST_WEIGHTS = 20_000
_ROWS_PER_OUTPUT = 1.5
"""Beyond this many rows in a walk, the products between batches cost more than they save."""


def pays(oracle: Oracle, counts: Indices, batch_size: int) -> bool:
    """Whether `unrolled` is exact here, and faster than one step at a time. It goes by shapes."""
    if type(oracle) is not NetworkOracle or oracle.penalty.smoothness:
        return False
    if not isinstance(oracle.engine, Layered):
        return False
    first = oracle.engine.layers[0]
    allowed = _ROWS_PER_OUTPUT * min(first.outputs, first.inputs)
    large = first.inputs * first.outputs >= _FEWEST_WEIGHTS
    return bool(large and counts.max() * batch_size <= allowed)


def unrolled(
    oracle: Oracle, start: Tensor, batches: Sequence[Batch], counts: Indices, lr: float, pull: float
) -> Tensor:
    """`[k, d]`: how far each party descends from a `[d]` or `[k, d]` start, on as many of the
    batches as `counts` gives it. Each gradient gains `pull` times the way from the start."""
    assert isinstance(oracle, NetworkOracle)
    assert isinstance(oracle.engine, Layered)
    first, *rest = oracle.engine.layers
    rows = np.concatenate([batch.rows for batch in batches], axis=1)
    size, split = batches[0].rows.shape[1], first.outputs * first.inputs
    # The small remainder of each point is stepped as usual: the first biases, and later layers.
    later = [layer._replace(start=layer.start - split) for layer in rest]
    # A party that has finished is carried along at a step size of zero.
    rates = torch.from_numpy(lr * (np.arange(len(batches))[:, None] < counts)).to(start)
    update = empty(start, len(rows), start.shape[-1])
    parties = max(_SLICE_VALUES // (rows.shape[1] * first.inputs), 1)
    for begin in range(0, len(rows), parties):
        part = slice(begin, begin + parties)
        origin = start if start.ndim == 1 else start[part]
        runs = [
            (run, oracle.inputs(rows[part][run, : count * size]).flatten(2))
            for run, count in _equal_runs(counts[part])
        ]
        outputs, overlaps = _products(first.weight(origin), runs, rows.shape[1], size)
        moves = torch.empty_like(outputs)
        tail = origin[..., split:].expand(len(moves), -1).clone()
        for index, batch in enumerate(batches):
            done = index * size
            hidden = outputs[:, done : done + size]
            if done:
                earlier = overlaps[:, done - size : done, :done]
                hidden = torch.baddbmm(hidden, earlier, moves[:, :done], alpha=-1)
            values = _forward(first, later, tail, hidden)
            slopes = oracle.slopes(values[-1], batch, part) * rates[index, part, None, None]
            before = tail
            if pull and done:
                shrink = pull * rates[index, part, None]
                moves[:, :done] *= 1 - shrink[..., None]
                tail = tail.lerp(origin[..., split:], shrink)
            moves[:, done : done + size] = _backward(first, later, before, tail, values, slopes)
        target = first.weight(update[part])
        for run, inputs in runs:
            target[run].baddbmm_(moves[run, : inputs.shape[1]].mT, inputs, beta=0)
        torch.sub(origin[..., split:], tail, out=update[part, split:])
    oracle.samples += int(counts.sum()) * size
    return update


def _equal_runs(counts: Indices) -> list[tuple[slice, int]]:
    """The stretches of neighbouring parties that take equally many steps, and how many."""
    edges = [0, *(np.flatnonzero(np.diff(counts)) + 1).tolist(), len(counts)]
    return [(slice(begin, end), int(counts[begin])) for begin, end in pairwise(edges)]


def _products(
    weights: Tensor, runs: list[tuple[slice, Tensor]], rows: int, size: int
) -> tuple[Tensor, Tensor]:
    """`X W'`, and the rows after the first batch times those before the last.

    Shorter walks are padded with zeros to `rows`.
    """
    products = [
        (
            inputs @ (weights if weights.ndim == 2 else weights[run]).mT,
            inputs[:, size:] @ inputs[:, :-size].mT,
        )
        for run, inputs in runs
    ]
    if len(runs) == 1 and runs[0][1].shape[1] == rows:
        return products[0]
    count = runs[-1][0].stop
    outputs = weights.new_zeros(count, rows, weights.shape[-2])
    overlaps = weights.new_zeros(count, rows - size, rows - size)
    for (run, _), (own, shared) in zip(runs, products, strict=True):
        outputs[run, : own.shape[1]] = own
        overlaps[run, : shared.shape[1], : shared.shape[1]] = shared
    return outputs, overlaps


def _forward(first: Layer, later: list[Layer], tail: Tensor, hidden: Tensor) -> list[Tensor]:
    """Every layer's outputs, given the first one's before its bias."""
    hidden = hidden + tail[:, None, : first.outputs] if first.has_bias else hidden.contiguous()
    values = [hidden if first.activation is None else first.activation.apply(hidden)]
    for layer in later:
        values.append(layer.forward(tail, values[-1]))
    return values


def _backward(
    first: Layer,
    later: list[Layer],
    before: Tensor,
    tail: Tensor,
    values: list[Tensor],
    slopes: Tensor,
) -> Tensor:
    """Step `tail` against the gradient at `before`, which may be the same tensor.

    `slopes` include the step size. The result is those of the first layer.
    """
    for index, layer in reversed(list(enumerate(later))):
        if layer.activation is not None:
            slopes = layer.activation.pull_back(slopes, values[index + 1])
        below = slopes @ layer.weight(before)
        layer.descend(tail, values[index], slopes)
        slopes = below
    if first.activation is not None:
        slopes = first.activation.pull_back(slopes, values[0])
    if first.has_bias:
        tail[:, : first.outputs] -= slopes.sum(dim=1)
    return slopes
