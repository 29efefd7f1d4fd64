"""From noise to epsilon and back, on dp-accounting's privacy loss distributions.

The distributions are rounded pessimistically, so every epsilon is an upper bound.
"""

import math
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache, reduce
from typing import Any

import dp_accounting
from dp_accounting.pld import privacy_loss_distribution
from scipy import optimize

from phalanx.core.errors import InputError
from phalanx.privacy.mechanism import UNPROTECTED, Mechanism
from phalanx.privacy.settings import LEAST_NOISE, MOST_NOISE

Spend = Mapping[Mechanism, int]
"""How many times each mechanism ran."""

_FINEST_GRID, _COARSEST_GRID = 2.0**-16, 2.0**-7


def epsilon(spend: Spend, delta: float) -> float:
    """The epsilon of all these releases together.

    >>> round(epsilon({Mechanism(rate=0.01, noise=1.1): 1000}, 1e-5), 1)
    1.5
    """
    spend = {mechanism: steps for mechanism, steps in spend.items() if steps}
    if UNPROTECTED in spend:
        return math.inf
    # Releases without sampling add up to a single Gaussian one.
    precision = sum(steps / m.noise**2 for m, steps in spend.items() if m.rate == 1)
    sampled = {m: steps for m, steps in spend.items() if m.rate < 1}
    if not sampled:
        return float(dp_accounting.get_epsilon_gaussian(precision**-0.5, delta)) if spend else 0.0
    grid = min(map(_grid, sampled))
    losses = [_repeated(mechanism, steps, grid) for mechanism, steps in sampled.items()]
    if precision:
        losses.append(_repeated(Mechanism(1.0, precision**-0.5), 1, grid))
    return float(reduce(lambda a, b: a.compose(b), losses).get_epsilon_for_delta(delta))


def _grid(mechanism: Mechanism) -> float:
    """An eighth of the spread of one release's loss, which overstates epsilon by about 0.2%."""
    spread = mechanism.rate * math.sqrt(math.expm1(mechanism.noise**-2))
    return min(max(2.0 ** math.floor(math.log2(spread / 8)), _FINEST_GRID), _COARSEST_GRID)


@lru_cache(maxsize=128)
def _repeated(mechanism: Mechanism, steps: int, grid: float) -> Any:
    """Built from powers of two, so that the evaluations of a run share most of their work."""
    if steps == 1:
        return privacy_loss_distribution.from_gaussian_mechanism(
            mechanism.noise, sampling_prob=mechanism.rate, value_discretization_interval=grid
        )
    part = min(steps & -steps, steps // 2)
    return _repeated(mechanism, steps - part, grid).compose(_repeated(mechanism, part, grid))


def plus(spend: Spend, mechanism: Mechanism, steps: int) -> Spend:
    return Counter(spend) + Counter({mechanism: steps})


def single_noise(budget: float, delta: float) -> float:
    """The noise with which one release, without sampling, spends the whole budget."""
    return float(dp_accounting.get_sigma_gaussian(budget, delta))


def calibrate(rate: float, steps: int, spent: Spend, budget: float, delta: float) -> float:
    """The least noise, to about 0.1%, with which `steps` releases fit beside those `spent`."""

    @lru_cache
    def excess(noise: float) -> float:
        return epsilon(plus(spent, Mechanism(rate, noise), steps), delta) - budget

    # The central limit of many sampled releases gives a close first guess.
    ratio = 1 / (single_noise(budget, delta) * rate) ** 2 / steps
    low = high = max((ratio if rate == 1 else math.log1p(ratio)) ** -0.5, LEAST_NOISE)
    while excess(high) > 0:
        low, high = high, high * 1.25
        if high > MOST_NOISE:
            raise InputError(
                f"no noise keeps {steps:,} steps within privacy.epsilon = {budget:g} at "
                f"privacy.delta = {delta:g}; raise one of them, or lower rounds"
            )
    while excess(low) <= 0:
        if low == LEAST_NOISE:
            return LEAST_NOISE
        low, high = max(low / 1.25, LEAST_NOISE), low
    noise = optimize.brentq(excess, low, high, rtol=2e-4)
    while excess(noise := float(f"{noise * 1.0006:.4g}")) > 0:
        pass
    return float(noise)


def most_steps(mechanism: Mechanism, spent: Spend, budget: float, delta: float, cap: int) -> int:
    """How many releases, up to `cap`, fit beside those `spent`."""

    def fits(steps: int) -> bool:
        return steps <= cap and epsilon(plus(spent, mechanism, steps), delta) <= budget

    # Searching upwards never builds the huge distribution of a count far over the budget.
    stride = 1
    while fits(stride):
        stride *= 2
    steps = stride = stride // 2
    while stride := stride // 2:
        steps += stride * fits(steps + stride)
    return steps
