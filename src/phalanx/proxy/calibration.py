"""Measuring a cost table on this machine. Shapes come from a fixed seed, never from a workload."""

import math
import platform
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import nnls

from phalanx.core.random import seeded
from phalanx.proxy.catalogue import OPERATORS, flops
from phalanx.proxy.costs import Costs, Fit, similarity, terms
from phalanx.proxy.mechanism import release
from phalanx.proxy.operators import Cell, Floats, Operator, Shape
from phalanx.proxy.pricing import typical_cells
from phalanx.proxy.privacy import Privacy
from phalanx.proxy.profiles import Profile
from phalanx.proxy.program import Node
from phalanx.proxy.specimens import specimens
from phalanx.proxy.targets.torch import node_table
from phalanx.proxy.targets.torch_runtime import Arena, perform, settle_allocator
from phalanx.proxy.timing import alternate, proxy_step, ratios, threads
from phalanx.proxy.tracing import record

_SHAPES = {1: 40, 2: 90, 3: 200, 4: 240}
"""How many shapes to measure, by the number of dimensions that scale."""
_SLOW = ("sort", "scatter", "embedding-backward", "bag-backward", "bernoulli", "normal")
_ARENA = 2**22
_GROUP = 60
"""This many shapes, of mixed operators, are timed in turns."""
_BURST_SECONDS = 2e-4
_REPEATABLE = 0.7
"""How much of what the smooth correction misses at a shape is put down to it, and not to noise."""


class Sample(NamedTuple):
    """Shapes that were timed in turns, and so at the same speed of the machine."""

    cells: list[Cell]
    seconds: Floats


def calibrate(effort: float = 1.0) -> Costs:
    """Time every operator on one thread and fit the table. An effort of 1 takes half a minute."""
    with threads(1), seeded(0):
        return with_surroundings(fitted(measure(effort)), max(round(5 * effort), 1))


def measure(effort: float) -> list[Sample]:
    """Time public shapes of every operator, in mixed groups."""
    rng = np.random.default_rng(0)
    cells = [
        Cell(name, shape)
        for name, operator in OPERATORS.items()
        for shape in sorted(set(_public_shapes(operator, effort, rng)))
    ]
    settle_allocator()
    groups = np.array_split(rng.permutation(len(cells)), len(cells) // _GROUP)
    return [_measure([cells[index] for index in group]) for group in groups]


def fitted(samples: list[Sample]) -> Costs:
    """The table that prices the calls alone."""
    cells = [cell for sample in samples for cell in sample.cells]
    seconds = np.concatenate([sample.seconds for sample in samples])
    # The machine's speed drifts. What a whole sample has in common is drift, not cost.
    _, misses = _fit_all(cells, seconds)
    ends = np.cumsum([len(sample.cells) for sample in samples])
    drift = [np.full(len(part), np.median(part)) for part in np.split(misses, ends[:-1])]
    fits, _ = _fit_all(cells, seconds / np.exp(np.concatenate(drift)))
    machine = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return Costs(machine=f"{machine}, PyTorch {torch.__version__}, one thread", fits=fits)


def _public_shapes(operator: Operator, effort: float, rng: np.random.Generator) -> Iterator[Shape]:
    """The fallback shapes; then grid shapes, multiples of 8 and arbitrary sizes, a third each."""
    grids, fixed = list(operator.grid.values()), operator.settings
    low, high = np.log2([grid[0] / 2 for grid in grids]), np.log2([grid[-1] * 2 for grid in grids])
    if len(operator.cells) == 1:
        yield from (operator.scaled(grids[0], eighths / 8) for eighths in range(1, 9))
        return
    room = min(effort, 1)
    yield from (s for s in typical_cells(operator.name) if _is_quick(operator, s, 8 * room))
    for index in range(max(round(_SHAPES[len(grids) - fixed] * effort), 8)):
        while True:
            near = rng.normal(np.log2(operator.typical), 1.3).clip(low, high)
            sizes = 2 ** (near if rng.random() < 0.6 else rng.uniform(low, high))
            settings = [rng.choice([g[0], g[0], g[-1], (g[0] + g[-1]) // 2]) for g in grids[:fixed]]
            steps = np.where((index % 3 == 1) & (sizes > 8), 8, 1)
            rounded = np.maximum(np.round(sizes / steps) * steps, 1)
            shape = tuple(map(int, (*settings, *rounded[fixed:])))
            if index % 3 == 0:
                shape = operator.nearest(shape)
            if _is_quick(operator, shape, room * (8 if index % 16 == 0 else 1)):
                yield shape
                break


def _is_quick(operator: Operator, shape: Shape, room: float) -> bool:
    """Whether a call takes up to about `3 * room` milliseconds, and its operands fit the arena."""
    elements = operator.elements(shape) * (8 if operator.name in _SLOW else 1)
    fits_arena = sum(map(math.prod, operator.operands(*shape))) < _ARENA - 256
    light = flops(operator.name, shape) < 2e8 * room and elements < 2e6 * max(room, 0.2)
    return bool(light and fits_arena)


def _measure(cells: list[Cell]) -> Sample:
    arena = Arena(_ARENA, torch.float32)
    # Simple operators are bound by memory, so their operands must not stay in the nearest cache.
    supplies = [arena.calls(node_table(Node(*c, 1)), 16 if len(c.shape) < 3 else 2) for c in cells]
    repeats = np.ones(len(cells), int)
    seconds = np.empty((5, len(cells)))
    for turn, row in enumerate(seconds):
        for index, supply in enumerate(supplies):
            schedule = [(supply, int(repeats[index]))]
            if repeats[index] > 1:
                perform([(supply, 1)])
            start = time.thread_time()
            perform(schedule)
            row[index] = (time.thread_time() - start) / repeats[index]
        # The first turn warms up. Quick calls are then timed in bursts, as a proxy runs them.
        if turn < 2:
            repeats = (_BURST_SECONDS / row).clip(1, 256).astype(int)
    return Sample(cells, np.median(seconds[2:], axis=0))


def _fit_all(cells: list[Cell], seconds: Floats) -> tuple[dict[str, Fit], Floats]:
    fits, misses = {}, np.empty(len(cells))
    for name, operator in OPERATORS.items():
        own = [index for index, cell in enumerate(cells) if cell.operator == name]
        shapes = np.array([cells[index].shape for index in own], float)
        fits[name], misses[own] = fit(operator, shapes, seconds[own])
    return fits, misses


def fit(operator: Operator, shapes: Floats, seconds: Floats) -> tuple[Fit, Floats]:
    """Fit the trend on relative error, then the correction that best predicts left-out shapes.

    Also returns the logarithm of each measurement over its left-out prediction.
    """
    design = np.stack(np.broadcast_arrays(*terms(operator, list(shapes.T)), seconds)[:-1], axis=1)
    rates = _rounded(_relative_fit(design, seconds), 4)
    residuals = np.log(seconds / (design @ rates))
    candidates = []
    for reach in (1.0, 1.5, 2.2, 3.3, 5.0):
        values, vectors = np.linalg.eigh(similarity(shapes, shapes, reach))
        for ridge in (0.01, 0.03, 0.1, 0.3, 1.0, 10.0):
            inverse = vectors / (values + ridge) @ vectors.T
            weights = inverse @ residuals
            candidates.append((reach, ridge, weights, weights / np.diag(inverse)))
    reach, ridge, weights, misses = min(candidates, key=lambda each: np.abs(each[3]).mean())
    best = Fit(
        rates=rates,
        reach=reach,
        shapes=shapes.T.astype(int).tolist(),
        weights=weights.round(3).tolist(),
        nugget=round(_REPEATABLE * ridge, 4),
        error=round(np.median(np.abs(misses)), 3),
    )
    return best, misses


def _relative_fit(design: Floats, seconds: Floats) -> Floats:
    """Non-negative rates that minimise the relative error."""
    scaled = design / seconds[:, None]
    norms = np.linalg.norm(scaled, axis=0).clip(1e-30)
    rates: Floats = nnls(scaled / norms, np.ones(len(seconds)), maxiter=1000)[0] / norms
    # Least squares on ratios favours predictions that are too low.
    return rates / math.exp(np.log(scaled @ rates).mean())


def _rounded(values: Floats, digits: int) -> list[float]:
    return [float(f"{value:.{digits}g}") for value in values]


def with_surroundings(costs: Costs, rounds: int) -> Costs:
    """Fit how much longer the specimens take than proxies of their calls alone."""
    design, seconds = [], []
    for step in specimens():
        trace = record(step, 1)
        profile = Profile.of(trace, costs.bare())
        proxy = proxy_step(release(profile, Privacy(mode="coarse")))
        design.append([profile.seconds, trace.dispatches, 1])
        timings = alternate([proxy, step], rounds, time.thread_time)
        seconds.append(profile.seconds * ratios(timings)[1])
    scale, per_call, per_step = _rounded(_relative_fit(np.array(design), np.array(seconds)), 3)
    return costs.replace(scale=scale or 1.0, call_overhead=per_call, step_overhead=per_step)
