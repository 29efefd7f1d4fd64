"""Combining the parties' claims so that the tolerated liars can neither veto nor go far."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from phalanx.data.names import in_order, label_key, plain_label
from phalanx.data.settings import Label
from phalanx.kernels.jit import Array

_Claim = TypeVar("_Claim", bound=Hashable)

_SLACK = 2.0
"""How far a claim may exceed what some honest party is sure to match."""
_SPARE_WIDTH = 1000
_ROUNDING = 4 * np.finfo(np.float64).eps


def tolerable(liars: int, claims: int) -> int:
    """How many of `claims` can be set aside while a majority remains."""
    return max(min(liars, (claims - 1) // 2), 0)


def commonest(claims: Iterable[_Claim]) -> _Claim:
    """The claim made most often; of equals, the first."""
    return Counter(claims).most_common(1)[0][0]


def widest(train: Sequence[int], test: Sequence[int], liars: int) -> int:
    """The largest width, unless too few claim one so large.

    Honest widths differ, because a sparse file shows only the indices that it uses.

    >>> widest([123, 122, 122, 10**8], [124], liars=1)
    124
    """
    if not (liars := tolerable(liars, len(train))):
        return max([*train, *test])
    ceiling = _SLACK * sorted(train)[-1 - liars] + _SPARE_WIDTH
    return max(width for width in (*train, *test) if width <= ceiling)


def vouched(claims: Sequence[Sequence[Label]], liars: int, own: int = 0) -> tuple[Label, ...]:
    """The names that more than `liars` parties give, and the first `own` others of each party.

    >>> vouched([["no", "Yes"], ["yes", "no"], ["yes", "a", "b"]], liars=1, own=1)
    ('a', 'no', 'yes')
    """
    parties = [{label_key(name): plain_label(name) for name in names} for names in claims]
    spellings: defaultdict[Label, list[Label]] = defaultdict(list)
    for party in parties:
        for key, name in party.items():
            spellings[key].append(name)
    kept = {key for key, names in spellings.items() if len(names) > liars}
    others = [[key for key in party if key not in kept][:own] for party in parties]
    return in_order(commonest(spellings[key]) for key in kept.union(*others))


def pooled_moments(
    counts: Array, means: Array, deviations: Array, liars: int
) -> tuple[Array, Array]:
    """`[d]` means and deviations of all rows, from `[n]` counts and `[n, d]` moments.

    They are the pooled rows' own, unless a claim lies far outside the range that is left when
    `liars` are set aside at each end. Such a claim is pulled in to the edge of what is credible.
    """
    if liars := tolerable(liars, len(counts)):
        counts = np.minimum(counts, _SLACK * np.sort(counts)[-1 - liars])
        low, high = np.sort(means, axis=0)[[liars, -1 - liars]]
        spread = np.hypot(np.sort(deviations, axis=0)[-1 - liars], (high - low) / 2)
        # A feature that is constant at most parties has no scale but what the others claim.
        reach = np.where(spread > 0, _SLACK * spread, np.inf)
        means, deviations = means.clip(low - reach, high + reach), np.minimum(deviations, reach)
    weights = counts / counts.sum()
    # Squares of differences, unlike differences of squares, survive a large common offset.
    offsets = means - means[0]
    shift = weights @ offsets
    mean = means[0] + shift
    deviation = np.sqrt(weights @ (deviations**2 + (offsets - shift) ** 2))
    return mean, np.where(deviation > _ROUNDING * np.abs(mean), deviation, 0.0)
