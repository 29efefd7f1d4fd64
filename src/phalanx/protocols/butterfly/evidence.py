"""What peers publish in a round, and the checks that anyone can make on it."""

import hashlib
from dataclasses import dataclass, field, fields
from itertools import pairwise
from typing import Self

import numpy as np
import torch

from phalanx.aggregators.clipping import CenteredClipping
from phalanx.core.messages import Arrays
from phalanx.kernels.jit import Array, Indices

DIGEST = 32
_FAR = 10.0
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Transcript:
    """The public record of a round among `c` contributors. Later fields are empty until known."""

    point: Array
    contributors: Indices
    terms: Indices
    """The round, the seed of its batches, and how many contributors may be bad."""
    hashes: Array
    """`[c, c, 32]`: each contributor's commitment to each part of its gradient."""
    aggregate: Array = field(default_factory=lambda: np.empty(0))
    draw: Indices = field(default_factory=lambda: np.empty(0, np.int64))
    """The seed that the peers drew together, once the aggregate was fixed."""
    reports: Array = field(default_factory=lambda: np.empty(0))
    """`[c, c, 2]`: for each contributor and part, `offsets` from the aggregate."""

    def arrays(self) -> Arrays:
        return {name: torch.from_numpy(array) for name, array in vars(self).items()}

    @classmethod
    def of(cls, arrays: Arrays) -> Self:
        return cls(**{entry.name: arrays[entry.name].numpy(force=True) for entry in fields(cls)})


def parts_of(size: int, count: int) -> list[slice]:
    """`count` contiguous parts of nearly equal length."""
    return [slice(*ends) for ends in pairwise(index * size // count for index in range(count + 1))]


def digest(values: Array) -> Array:
    return np.frombuffer(bytearray(hashlib.sha256(values.tobytes()).digest()), np.uint8)


def commitments(vector: Array, count: int) -> Array:
    """`[count, 32]`: a hash of each part."""
    return np.stack([digest(vector[part]) for part in parts_of(len(vector), count)])


def direction(draw: int, size: int, count: int) -> Array:
    """`[size]`: a random unit vector in each part."""
    vector = np.random.default_rng(draw).normal(size=size)
    for part in parts_of(size, count):
        vector[part] /= np.sqrt(np.square(vector[part]).sum())
    return vector


def offsets(values: Array, centre: Array, unit: Array) -> Array:
    """`[..., 2]`: how far `[..., w]` values are from `centre`, and how far along `unit`."""
    gaps = values - centre
    return np.stack([np.sqrt(np.square(gaps).sum(axis=-1)), (gaps * unit).sum(axis=-1)], axis=-1)


def report_of(gradient: Array, aggregate: Array, units: Array, count: int) -> Array:
    """`[count, 2]`: one contributor's `offsets` in each part."""
    parts = parts_of(len(gradient), count)
    return np.stack([offsets(gradient[part], aggregate[part], units[part]) for part in parts])


def centre_of(rule: CenteredClipping, parts: Array, tolerated: int) -> Array:
    """`[w]`: where the clipped differences to `[c, w]` parts sum to zero, in float64."""
    if not parts.size:
        return np.empty(0)
    return rule.aggregate(torch.from_numpy(parts.astype(np.float64)), tolerated).numpy()


def looks_wrong(transcript: Transcript, rule: CenteredClipping) -> bool:
    """Whether the reports cast doubt on some part of the aggregate.

    Clipped differences sum to zero at the true centre, so their projections do. A shifted part
    fails that unless an accomplice lies to cover it, and then most peers are far from it.
    """
    distances, projections = np.moveaxis(transcript.reports, -1, 0)
    count, tolerated = len(distances), int(transcript.terms[2])
    if not (np.isfinite(distances).all() and (abs(projections) <= distances * (1 + 1e-9)).all()):
        return True
    radii = rule.radius or np.sort(distances, axis=0)[-1 - tolerated]
    lengths = np.minimum(distances, radii)
    sums = (projections * lengths / np.where(distances > 0, distances, 1)).sum(axis=0)
    # The solver stops once its step, the mean clipped difference, is within its tolerance.
    rounding = _ROUNDING * np.median(abs(transcript.aggregate))
    allowed = count * (2 * rule.tolerance * lengths.max(axis=0) + rounding)
    typical = np.median(distances, axis=0)
    usual = max(np.sort(typical)[-1 - tolerated], rounding)
    return bool((abs(sums) > allowed).any() or (typical > _FAR * usual).any())
