"""How many attackers a uniformly drawn cohort holds."""

import math


def honest_cohorts(count: int, byzantine: int, cohort: int, most: int) -> tuple[float, float]:
    """The chance that a cohort holds at most `most` of the `byzantine` among `count` parties,
    and the share of all the honest parties that such a cohort holds on average.

    >>> round(honest_cohorts(20, 5, cohort=4, most=1)[0], 6)
    0.75129
    """
    honest = count - byzantine
    total = _log_choose(count, cohort)
    chances = {
        bad: math.exp(_log_choose(byzantine, bad) + _log_choose(honest, cohort - bad) - total)
        for bad in range(max(cohort - honest, 0), min(most, byzantine, cohort) + 1)
    }
    chance = 1.0 if most >= byzantine else min(sum(chances.values()), 1.0)
    held = sum((cohort - bad) * weight for bad, weight in chances.items())
    return chance, held / (chance * honest) if chance else 0.0


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
