"""Counter-based draws: each number is a pure function of (seed, party, position)."""

import numpy as np

from phalanx.kernels.jit import Array, Indices, inline, kernel

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@inline
def bits(stream: int, position: int) -> int:
    """63 random bits: output number `position` of the SplitMix64 sequence seeded by `stream`."""
    z = np.uint64(stream) + (np.uint64(position) + np.uint64(1)) * _GOLDEN
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(1))  # type: ignore[return-value]


@inline
def uniform(stream: int, position: int) -> float:
    """A number in [0, 1)."""
    return (bits(stream, position) >> 10) * 2.0**-53


@inline
def below(stream: int, position: int, bound: int) -> int:
    """A whole number in [0, bound)."""
    return int(uniform(stream, position) * bound)


@kernel
def party_streams(seed: int, parties: Indices) -> Indices:
    """One independent stream for each party."""
    streams = np.empty(len(parties), np.int64)
    for i in range(len(parties)):
        streams[i] = bits(seed, parties[i])
    return streams


def uniform_rows(
    seed: int, parties: Indices, starts: Indices, counts: Indices, size: int
) -> Indices:
    """`[k, size]` rows, drawn with replacement from each party's span."""
    rows = np.empty((len(parties), size), np.int64)
    _uniform_rows(seed, parties, starts, counts, rows)
    return rows


@kernel
def _uniform_rows(
    seed: int, parties: Indices, starts: Indices, counts: Indices, out: Indices
) -> None:
    for i, party in enumerate(parties):
        stream = bits(seed, party)
        for j in range(out.shape[1]):
            out[i, j] = starts[party] + below(stream, j, counts[party])


@kernel
def weighted_rows(
    seed: int, parties: Indices, starts: Indices, counts: Indices, size: int, cumulative: Array
) -> tuple[Indices, Array]:
    """Rows drawn in proportion to their weight, and the factors that keep their mean unbiased.

    `cumulative[r]` is the total weight of the rows before row `r`.
    """
    rows = np.empty((len(parties), size), np.int64)
    factors = np.empty((len(parties), size))
    for i, party in enumerate(parties):
        stream = bits(seed, party)
        edges = cumulative[starts[party] : starts[party] + counts[party] + 1]
        total = edges[-1] - edges[0]
        for j in range(size):
            target = edges[0] + uniform(stream, j) * total
            row, width = 0, counts[party]
            while width > 1:
                half = width // 2
                row += half * (edges[row + half] <= target)
                width -= half
            rows[i, j] = starts[party] + row
            factors[i, j] = total / (counts[party] * (edges[row + 1] - edges[row]))
    return rows, factors


@kernel
def permutation(stream: int, count: int) -> Indices:
    """A uniformly random order of `range(count)`."""
    order = np.arange(count)
    for i in range(count - 1):
        j = i + below(stream, i, count - i)
        order[i], order[j] = order[j], order[i]
    return order


@kernel
def subsets(streams: Indices, count: int, size: int) -> Indices:
    """`[k, size]`: for each stream, a uniform subset of `range(count)`, by Floyd's algorithm."""
    chosen = np.empty((len(streams), size), np.int64)
    taken = np.zeros(count, np.bool_)
    for i, stream in enumerate(streams):
        for j in range(size):
            last = count - size + j
            pick = below(stream, j, last + 1)
            chosen[i, j] = last if taken[pick] else pick
            taken[chosen[i, j]] = True
        for j in range(size):
            taken[chosen[i, j]] = False
    return chosen
