"""Searches for subsets of the rows, on their distances or inner products alone."""

import numpy as np

from phalanx.kernels.jit import Array, Indices, kernel, leaf


@kernel
def repeated_krum(distances: Array, ranking: Indices, byzantine: int) -> Indices:
    """The `n - 2f` rows that Krum picks in turn, each from those that are left.

    Row `i` of `ranking` lists the rows by their distance from row `i`.
    """
    count = len(distances)
    picked, left = np.empty(count - 2 * byzantine, np.int64), np.ones(count, np.bool_)
    for turn in range(len(picked)):
        neighbours, least = max(count - turn - byzantine - 2, 1), np.inf
        for i in range(count):
            if left[i]:
                score, found = 0.0, 0
                for j in ranking[i]:
                    if left[j] and j != i:
                        score, found = score + distances[i, j], found + 1
                        if found == neighbours:
                            break
                if score < least:
                    picked[turn], least = i, score
        left[picked[turn]] = False
    return picked


@leaf
def _keep_if_first(kept: Array, spare: int, best: Array, forced: bool) -> None:
    """Make `best` the rows `kept`, less the last `spare`, if they come first in index order."""
    wanted = -spare
    for i in range(len(kept)):
        wanted += kept[i]
    for i in range(len(kept)):
        member = kept[i] and wanted > 0
        wanted -= member
        if not forced and member != best[i]:
            if not member:
                return
            forced = True
        best[i] = member


@kernel
def least_diameter(distances: Array, pairs: Indices, drop: int) -> Array:
    """`[n]` flags for the `n - drop` rows of least diameter; the first such set in index order.

    `pairs` holds the flat positions in `distances` from farthest to nearest. A set narrower than
    the farthest pair lacks one of the two, so `2^drop` branches cover every candidate.
    """
    count = len(distances)
    kept, best, least = np.ones(count, np.bool_), np.ones(count, np.bool_), np.inf
    first, second = pairs // count, pairs % count
    # For each depth: the farthest pair that is left, and how many of its ends have been tried.
    at, tried, depth = np.zeros(drop + 1, np.int64), np.zeros(drop + 1, np.int64), 0
    while depth >= 0:
        pair = at[depth]
        if tried[depth] == 0:
            while not (kept[first[pair]] and kept[second[pair]]):
                pair += 1
            at[depth], diameter = pair, distances[first[pair], second[pair]]
            if diameter <= least:
                _keep_if_first(kept, drop - depth, best, diameter < least)
                least = diameter
        kept[first[pair]] = kept[second[pair]] = True
        if depth == drop or tried[depth] == 2:
            depth -= 1
        else:
            kept[second[pair] if tried[depth] else first[pair]] = False
            tried[depth] += 1
            depth += 1
            at[depth], tried[depth] = pair, 0
    return best


@leaf
def _advance(subset: Indices, count: int, position: int) -> bool:
    """Step to the next subset that differs at or before `position`; False if there is none."""
    while position >= 0 and subset[position] == count - len(subset) + position:
        position -= 1
    if position < 0:
        return False
    subset[position] += 1
    for i in range(position + 1, len(subset)):
        subset[i] = subset[i - 1] + 1
    return True


@kernel
def next_tighter(gram: Array, subset: Indices, bound: float) -> bool:
    """Step `subset` on to the next, in index order, whose scatter has no eigenvalue above `bound`.

    With the first member as origin, that holds when `bound * (I + 1 1') - gram` is positive
    definite. Its Cholesky factor grows a member at a time, so subsets share the work on a common
    prefix, and a prefix that fails rules out all that begin with it.
    """
    size = len(subset)
    factor, factored = np.zeros((size, size)), np.full(size, -1)
    failed = size - 1
    while _advance(subset, len(gram), failed):
        shared, origin = 0, subset[0]
        while shared < failed and subset[shared] == factored[shared]:
            shared += 1
        failed, factored[0] = size, origin
        for i in range(max(shared, 1), size):
            a = factored[i] = subset[i]
            value = 0.0
            for j in range(1, i + 1):
                b = subset[j]
                product = (gram[a, b] - gram[a, origin]) - (gram[origin, b] - gram[origin, origin])
                value = (2.0 if i == j else 1.0) - product / bound
                for t in range(1, j):
                    value -= factor[i, t] * factor[j, t]
                factor[i, j] = np.sqrt(value) if i == j else value / factor[j, j]
            if not value > 0:
                failed = i
                break
        if failed == size:
            return True
    return False
