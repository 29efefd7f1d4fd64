"""Masking one round's vectors and unmasking their sum, beside Flower's SecAgg+ arithmetic.

Ours includes key agreement, secret sharing and its ciphers. Flower's is only its own functions for
quantising, drawing masks and adding, called as its client mod and its server workflow call them.
Flower pins many packages, so put it on the path apart: `pip install --no-deps --target DIR flwr`.
"""

import importlib.util
import secrets
import sys
import types
from pathlib import Path

import numpy as np

from benchmarks.harness import print_table, seconds, side_by_side
from phalanx.privacy.bonawitz import Member, unmask
from phalanx.privacy.masks import FixedPoint

LIMIT, LEVELS, MODULUS = 8.0, 2**22, 2**32
"""Flower's defaults."""


def flower():
    """Its three modules of arithmetic, without the package's own imports."""
    spec = importlib.util.find_spec("flwr")
    if spec is None:
        sys.exit("Flower is missing: pip install --no-deps --target DIR flwr; set PYTHONPATH=DIR")
    sys.modules["flwr.common"] = types.SimpleNamespace(
        NDArrayFloat=np.ndarray, NDArrayInt=np.ndarray
    )
    sys.path.append(str(Path(spec.origin).parent / "common" / "secure_aggregation"))
    return map(importlib.import_module, ("quantization", "secaggplus_utils", "ndarrays_arithmetic"))


def flower_sum(vectors, lost, quantisation, masks, arithmetic):
    count, size = vectors.shape
    own = [secrets.token_bytes(32) for _ in range(count)]
    pairs = {(i, j): secrets.token_bytes(32) for i in range(count) for j in range(i)}

    def masked(words, seed, sign):
        operation = (
            arithmetic.parameters_addition if sign > 0 else arithmetic.parameters_subtraction
        )
        return operation(words, masks.pseudo_rand_gen(seed, MODULUS, [(size,)]))

    def against(words, party, peers):
        for peer in peers:
            if peer != party:
                words = masked(words, pairs[max(party, peer), min(party, peer)], party - peer)
        return words

    total, survivors = None, range(lost, count)
    for party in survivors:
        words = masked(quantisation.quantize([vectors[party]], LIMIT, LEVELS), own[party], 1)
        words = arithmetic.parameters_mod(against(words, party, range(count)), MODULUS)
        total = words if total is None else arithmetic.parameters_addition(total, words)
    for party in range(count):
        total = masked(total, own[party], -1) if party >= lost else against(total, party, survivors)
    total = quantisation.dequantize(arithmetic.parameters_mod(total, MODULUS), LIMIT, LEVELS)
    return total[0] - (len(survivors) - 1) * LIMIT


def our_sum(vectors, lost):
    count, size = vectors.shape
    code, bucket = FixedPoint(vectors.itemsize, LIMIT, count), range(count)
    members = [Member(party, bucket, b"", None) for party in bucket]
    adverts = {member.party: member.advertise() for member in members}
    parcels = [member.share(adverts) for member in members]
    total, survivors = code.blank(1, size)[0], bucket[lost:]
    for party in survivors:
        words = code.encode(vectors[party], code.blank(1, size)[0])
        members[party].mask(words, {peer: parcels[peer].get(party) for peer in bucket})
        total += words
    revealed = {party: members[party].reveal(survivors) for party in survivors}
    unmask(total, bucket, adverts, survivors, revealed)
    return code.decode(total)


def compare(count, size, lost, modules):
    vectors = np.random.default_rng(0).standard_normal((count, size), np.float32)
    sums = {
        "ours": lambda: our_sum(vectors, lost),
        "flower": lambda: flower_sum(vectors, lost, *modules),
    }
    exact = vectors[lost:].sum(axis=0, dtype=np.float64)
    errors = [float(np.abs(add() - exact).max()) for add in sums.values()]
    times = side_by_side({name: lambda add=add: seconds(add) for name, add in sums.items()}, 3)
    ours, theirs = times.values()
    return f"{size:,}", count, lost, ours * 1e3, theirs * 1e3, theirs / ours, *errors


def main():
    modules = list(flower())
    header = ["weights", "parties", "dropouts", "Phalanx (ms)", "Flower (ms)", "ratio"]
    jobs = [(10, 1_000_000, 0), (10, 1_000_000, 2), (3, 5_000_000, 0), (10, 100_000, 0)]
    print_table([*header, "our error", "its error"], (compare(*job, modules) for job in jobs))


if __name__ == "__main__":
    main()
