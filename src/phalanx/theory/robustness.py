"""How far an aggregator can be from the honest mean, as the theorems need it."""

from phalanx.aggregators.base import Aggregator

COVERED = (
    "median, geometric-median, trimmed-mean, or krum with extra_neighbour, after at most "
    "bucketing and then nnm; or mean with parties.byzantine = 0"
)


def c_delta(rule: Aggregator, inputs: int, byzantine: int) -> float | None:
    """The factor in `E|aggregate - honest mean|^2 <= c_delta * sigma^2`, if one is known.

    `sigma^2` bounds the mean squared distance between two honest vectors.

    >>> c_delta(Aggregator.make({"name": "median", "bucket_size": 2}), 5, 1)
    6.375
    """
    size = max(min(rule.bucket_size or 1, rule.largest_bucket(inputs, byzantine)), 1)
    buckets = -(-inputs // size)
    steps = [step.label for step in rule.steps()]
    kappa = _kappa(rule, buckets, byzantine)
    if kappa is None or steps not in ([], ["bucketing"], ["nnm"], ["bucketing", "nnm"]):
        return None
    honest = buckets - byzantine
    if "nnm" in steps:
        kappa = 8 * byzantine / honest * (kappa + 1)
    if size == 1:
        return kappa * (honest - 1) / (2 * honest)
    last = inputs - size * (buckets - 1)
    return (kappa + 1) / 2 * ((honest - 1) / size + 1 / last) / honest


def _kappa(rule: Aggregator, inputs: int, byzantine: int) -> float | None:
    """The rule's robustness coefficient (Allouah et al., 2023)."""
    if inputs <= 2 * byzantine:
        return None
    ratio = byzantine / (inputs - 2 * byzantine)
    match rule.label:
        case "mean" if byzantine == 0:
            return 0.0
        case "median" | "geometric-median":
            return 4 * (1 + ratio) ** 2
        case "trimmed-mean":
            return 6 * ratio * (1 + ratio)
        case "krum" if rule.table()["extra_neighbour"]:
            return 6 * (1 + ratio)
    return None
