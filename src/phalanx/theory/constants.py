"""The constants of the parties' objectives. Each party measures its own and sends a few numbers."""

import zlib
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from phalanx.core.facts import Facts
from phalanx.data.shares import Shares
from phalanx.kernels import linear
from phalanx.kernels.jit import Array, Indices
from phalanx.objectives.linear import LinearOracle
from phalanx.objectives.network import NetworkOracle
from phalanx.objectives.oracle import Oracle

_DENSE_WIDTH = 500
_PROBED_PARTIES = 8
_PROBE_ROWS, _PROBE_STEPS, _NOISE_ROWS = 256, 10, 8
# A claim above this multiple of what the tolerated liars cannot reach is cut down to it.
_LARGEST_CLAIM = 100
_LARGEST_SLOPES: dict[int | None, float] = {linear.LOGISTIC: 1.0, linear.SOFTMAX: 2.0}
"""Bounds on the squared norm of a loss's slopes."""


@dataclass(frozen=True)
class Constants:
    """Upper bounds if `exact`; otherwise estimates near the starting point."""

    exact: bool
    same_data: bool
    rows: int
    """Of the largest party."""
    smoothness: float
    """L, of the mean objective."""
    party_smoothness: float
    """The root mean square of the parties' own."""
    row_smoothness: float
    """The root mean square of the rows' own."""
    largest_smoothness: float
    """Of any row."""
    global_variance: float
    """The squared Hessian variance between parties."""
    local_variance: float
    """The squared Hessian variance between one party's rows, for a batch of one."""
    convexity: float
    """mu, of the Polyak-Lojasiewicz condition; 0 if none is known."""
    heterogeneity: float | None
    """zeta squared, over all points; `None` if no bound is known."""

    @classmethod
    def of(cls, facts: Facts, importance: bool = False) -> Self:
        """Combine what `measure_constants` returned for each party."""

        def claims(name: str) -> Array:
            values = np.nan_to_num(facts.measured[name])
            return np.asarray(values.clip(0, _LARGEST_CLAIM * facts.high(name)))

        same = len(np.unique(facts.measured["signature"])) == 1
        own, curvature = claims("party_smoothness"), claims("curvature")
        bounded = facts.typical("squared_gradient") > 0
        return cls(
            exact=facts.typical("exact") == 1,
            same_data=same,
            rows=int(claims("rows").max()),
            smoothness=float(own.mean()),
            party_smoothness=float(np.mean(own**2) ** 0.5),
            row_smoothness=float(claims("row_squares").mean() ** 0.5),
            largest_smoothness=float(claims("row_largest").max()),
            global_variance=0.0 if same else float(np.mean(curvature**2)),
            local_variance=float(claims("weighted_noise" if importance else "noise").mean()),
            convexity=float(claims("convexity").mean()),
            heterogeneity=0.0
            if same
            else float(claims("squared_gradient").mean())
            if bounded
            else None,
        )


def signatures(shares: Shares, parties: Indices) -> Array:
    """`[k]`: a checksum of each party's rows, by which parties learn that theirs are the same."""
    result = np.empty(len(parties))
    for party, positions in shares.distinct(parties):
        rows = shares.rows_of(party)
        features = shares.features[rows % shares.stored]
        parts = [features.data, features.indices] if sparse.issparse(features) else [features]
        checksum = 0
        for part in [*parts, shares.labels[rows]]:
            checksum = zlib.crc32(part.tobytes(), checksum)
        result[positions] = checksum
    return result


def measure_constants(oracle: Oracle, start: Tensor, parties: Indices) -> dict[str, Array]:
    """`[k]` numbers by name, from which `Constants.of` works."""
    shares, groups = oracle.shares, list(oracle.shares.distinct(parties))
    plain = type(oracle) in (LinearOracle, NetworkOracle) and oracle.model.is_linear
    if plain and isinstance(oracle, NetworkOracle) and oracle.loss.kernel is not None:
        found = [_of_linear(oracle, party) for party, _ in groups]
    else:
        found = [_probed(oracle, start, party) for party, _ in groups[:_PROBED_PARTIES]]
    measured = {name: np.empty(len(parties)) for name in found[0]}
    for index, (_, positions) in enumerate(groups):
        for name, value in found[index % len(found)].items():
            measured[name][positions] = value
    return measured | {"signature": signatures(shares, parties)}


def _of_linear(oracle: NetworkOracle, party: int) -> dict[str, float]:
    shares, penalty, curvature = oracle.shares, oracle.penalty, oracle.loss.curvature
    rows = shares.rows_of(party) % shares.stored
    features = shares.features[rows].reshape((len(rows), -1)).astype(np.float64)
    has_bias = len(oracle.model.parameters) == 2
    if has_bias:
        stack = sparse.hstack if sparse.issparse(features) else np.hstack
        features = stack([features, np.ones((len(rows), 1))])
    squares = np.asarray((features * features).sum(axis=1))
    own = oracle.row_smoothness[rows]
    chances = np.maximum(own / (own.mean() or 1), 1e-300)

    ones = np.ones(len(rows))
    least, most = _spectrum(features, ones)
    # An unpenalised bias leaves a direction in which only the loss can curve.
    convexity = (0.0 if has_bias else penalty.l2) - penalty.nonconvex / 2
    if oracle.loss.kernel == linear.SQUARED:
        convexity += least if least > 1e-12 * most else 0.0
    return {
        "exact": 1.0,
        "curvature": curvature * most,
        "party_smoothness": curvature * most + penalty.smoothness,
        "row_squares": float(np.mean(own**2)),
        "row_largest": float(own.max()),
        "noise": curvature**2 * _spectrum(features, squares)[1],
        "weighted_noise": curvature**2 * _spectrum(features, squares / chances)[1],
        "convexity": max(convexity, 0.0),
        "squared_gradient": _LARGEST_SLOPES.get(oracle.loss.kernel, 0.0) * most,
    }


def _spectrum(features: Any, weights: Array) -> tuple[float, float]:
    """The least and the largest eigenvalue of the weighted mean of the rows' outer products.

    For wide rows, 0 stands in for the least.
    """
    from scipy.sparse.linalg import LinearOperator, eigsh  # slow to import

    width, scaled = features.shape[1], features * np.sqrt(weights / len(weights))[:, None]
    if width <= _DENSE_WIDTH:
        gram = scaled.T @ scaled
        values = np.linalg.eigvalsh(gram.toarray() if sparse.issparse(gram) else gram)
        return max(float(values[0]), 0.0), float(values[-1])
    if not abs(scaled).max():
        return 0.0, 0.0
    product = LinearOperator((width, width), lambda v: scaled.T @ (scaled @ v), dtype=float)
    start = np.random.default_rng(0).normal(size=width)
    return 0.0, float(eigsh(product, 1, v0=start, tol=1e-10, return_eigenvectors=False)[0])


def _probed(oracle: Oracle, start: Tensor, party: int) -> dict[str, float]:
    """Finite differences along the direction of most curvature, found by power iteration."""
    one, length = np.array([party]), 0.01 * max(float(start.norm()), 1.0)
    direction = torch.from_numpy(np.random.default_rng(party).normal(size=len(start))).to(start)
    batch, curvature = oracle.draw(one, _PROBE_ROWS, 0), 0.0
    for _ in range(_PROBE_STEPS):
        moved = start + direction * (length / (float(direction.norm()) or 1.0))
        direction = oracle.differences(moved, start, batch)[0]
        curvature = float(direction.norm()) / length
    small = (oracle.draw(one, _NOISE_ROWS, seed + 1) for seed in range(_PROBE_STEPS))
    changes = torch.cat([oracle.differences(moved, start, batch) for batch in small])
    noise = _NOISE_ROWS * float(changes.var(dim=0).sum()) / length**2
    return {
        "exact": 0.0,
        "curvature": curvature,
        "party_smoothness": curvature,
        "row_squares": curvature**2 + noise,
        "row_largest": (curvature**2 + noise) ** 0.5,
        "noise": noise,
        "weighted_noise": noise,
        "convexity": 0.0,
        "squared_gradient": 0.0,
    }
