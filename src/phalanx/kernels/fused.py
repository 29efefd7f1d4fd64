"""Bucketing and a rule in one call, for inputs so small that the calls cost more than the work."""

from collections.abc import Callable

from phalanx.kernels import gram, mixing, networks, order
from phalanx.kernels.jit import Array, kernel

Fused = Callable[[Array, int, Array], bool]
"""Takes contiguous `[n, d]` vectors, the buckets' seed and a `[d]` output; False if it gave up."""

MOST_ROWS, MOST_VALUES = 256, 50_000


def middle_mean(count: int, size: int, drop: int) -> Fused:
    """`order.central_mean` of `count` vectors in buckets of `size`."""
    shares = mixing.bucket_shares(count, size)
    network = networks.merges(len(shares), drop)
    return lambda vectors, seed, out: _middle_mean(vectors, seed, shares, network, drop, out)


@kernel
def _middle_mean(
    vectors: Array, seed: int, shares: Array, network: Array, drop: int, out: Array
) -> bool:
    # Numba would compile the callee again for literal arguments, so these are computed.
    members, start = mixing.draw_buckets(seed, len(vectors), shares), 0 * seed
    order.central_mean_span(vectors, members, shares, network, drop, drop < 0, out, start, len(out))
    return True


def geometric_median(count: int, size: int, iterations: int, tolerance: float) -> Fused:
    """Weiszfeld's iteration on `count` vectors in buckets of `size`."""
    shares = mixing.bucket_shares(count, size)
    return lambda vectors, seed, out: _geometric_median(
        vectors, seed, shares, iterations, tolerance, out
    )


@kernel
def _geometric_median(
    vectors: Array, seed: int, shares: Array, iterations: int, tolerance: float, out: Array
) -> bool:
    members, start = mixing.draw_buckets(seed, len(vectors), shares), 0 * seed
    products = gram.centred_gram_span(vectors, members, shares, start - 1, start, len(out))
    if gram.is_off_centre(products):
        return False
    weights = gram.weiszfeld(products, iterations, tolerance)
    mixing.blend_span(vectors, members, shares, weights, vectors[:0], out, start, len(out))
    return True
