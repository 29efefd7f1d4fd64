"""Smooth stand-ins for ranking metrics, with their derivatives.

Each takes `[k, b]` float64 logits, whose sigmoids are the scores, and `[k, b]` labels of 0 or 1.
"""

import numpy as np

from phalanx.kernels.jit import Array, Indices, inline, kernel


@inline
def _score(logit: float) -> tuple[float, float]:
    """The sigmoid and its slope. `h * (1 - h)` would round to zero at large logits."""
    small = np.exp(-abs(logit))
    return (1 if logit > 0 else small) / (1 + small), small / (1 + small) ** 2


@kernel
def square_auroc(
    logits: Array, labels: Indices, own: Array, prior: float
) -> tuple[Array, Array, Array]:
    """The saddle form of the pairwise square loss, given each party's `[k, 3]` (a, b, w).

    Returns `[k]` values and their derivatives in the logits and in (a, b, w).
    """
    count, size = logits.shape
    values, slopes, pulls = np.zeros(count), np.empty((count, size)), np.zeros((count, 3))
    for i in range(count):
        w = own[i, 2]
        for j in range(size):
            score, slope = _score(logits[i, j])
            centre, weight, sign = (0, 1 - prior, -1) if labels[i, j] else (1, prior, 1)
            share, gap = weight / size, score - own[i, centre]
            values[i] += share * (gap * gap + 2 * (1 + w) * sign * score)
            slopes[i, j] = 2 * share * (gap + (1 + w) * sign) * slope
            pulls[i, centre] -= 2 * share * gap
            pulls[i, 2] += 2 * share * sign * score
        values[i] -= prior * (1 - prior) * w * w
        pulls[i, 2] -= 2 * prior * (1 - prior) * w
    return values, slopes, pulls


@kernel
def hinge_precision(
    logits: Array, labels: Indices, order: Indices, anchors: int, first: int, margin: float
) -> tuple[Array, Array]:
    """Minus the mean of `g1 / g2` over the positives among each party's first `anchors` rows.

    With `l = max(0, margin - anchor's score + score)^2`, `g2` sums `l` over the rows from `first`
    on, and `g1` over the positives among them. `order` sorts each party's logits. Running sums
    over the sorted rows take the place of a pass over all pairs.

    Returns `[k]` values and their derivatives in the logits.
    """
    count, size = logits.shape
    values, slopes = np.zeros(count), np.zeros((count, size))
    scores, steepness = np.empty(size), np.empty(size)
    # Column 0 of these is about all rows, and column 1 about the positives.
    pulls, sums = np.empty((size, 2)), np.empty((3, 2))
    for i in range(count):
        rows, positive, found = order[i], labels[i], 0
        for j in range(size):
            scores[j], steepness[j] = _score(logits[i, j])
            found += j < anchors and positive[j] != 0
        pulls[:], sums[:] = 0, 0

        # Downwards: the powers of the scores above each anchor's threshold.
        entering = size - 1
        for rank in range(size - 1, -1, -1):
            anchor = rows[rank]
            if anchor >= anchors or not positive[anchor]:
                continue
            t = scores[anchor] - margin
            while entering >= 0 and not scores[rows[entering]] <= t:
                j = rows[entering]
                for column in range(1 + positive[j] if j >= first else 0):
                    sums[0, column] += 1
                    sums[1, column] += scores[j]
                    sums[2, column] += scores[j] * scores[j]
                entering -= 1
            g2 = sums[2, 0] - 2 * t * sums[1, 0] + t * t * sums[0, 0]
            g1 = sums[2, 1] - 2 * t * sums[1, 1] + t * t * sums[0, 1]
            if g2 <= 1e-13 * sums[0, 0]:
                continue
            values[i] -= g1 / g2 / found
            pulls[anchor, 0], pulls[anchor, 1] = 2 * g1 / (g2 * g2 * found), -2 / (g2 * found)
            for column in range(2):
                slopes[i, anchor] += pulls[anchor, column] * (t * sums[0, column] - sums[1, column])

        # Upwards: the pull on each row of the anchors whose thresholds are below it.
        sums[:], entering = 0, 0
        for j in rows:
            while entering < size and scores[rows[entering]] - margin < scores[j]:
                anchor = rows[entering]
                for column in range(2):
                    sums[0, column] += pulls[anchor, column]
                    sums[1, column] += pulls[anchor, column] * (scores[anchor] - margin)
                entering += 1
            for column in range(1 + positive[j] if j >= first else 0):
                slopes[i, j] += scores[j] * sums[0, column] - sums[1, column]
            slopes[i, j] *= steepness[j]
    return values, slopes
