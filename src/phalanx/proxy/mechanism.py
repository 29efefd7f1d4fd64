"""The mechanism: the only step from a private profile to something that may be shared."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from phalanx.core.extras import require
from phalanx.proxy.catalogue import CLASSES, OPERATORS
from phalanx.proxy.costs import Costs
from phalanx.proxy.operators import Cell, Floats
from phalanx.proxy.pricing import entries_for, fallback
from phalanx.proxy.privacy import UNITS, WIDTH_NOISE, Privacy
from phalanx.proxy.profiles import Profile, totals
from phalanx.proxy.releases import DTYPES, LARGEST_BYTES, Release

Counts = NDArray[np.int64]
Sampler = Callable[[Counts, float], Counts]
"""Adds discrete Laplace noise of the given scale to each count."""

_FALSE_CELLS = 10
"""A class admits a false cell in about one release of twice this many."""
_FAINTEST_CLASS = 3.0
"""A class whose noisy share is below this many noise scales is taken to be empty."""
_COMMON_CLASSES = ("dispatch", "product", "small", "streaming")
"""Nearly every step has these, so any positive share is believed."""
_DEAREST_CELL = 64
"""A cell cannot be right if one call costs this many times the class's whole noisy cost."""


class Query(NamedTuple):
    """Private integers, and the scale of the noise that they get, as a real number."""

    counts: Counts
    noise: float

    def answer(self, sampler: Sampler) -> Floats:
        return sampler(self.counts, self.noise * UNITS) / UNITS


def exact_sampler(counts: Counts, scale: float) -> Counts:
    """OpenDP's sampler: exact rational arithmetic on the operating system's randomness."""
    require("proxy", "opendp")
    from opendp import domains, measurements, metrics, mod

    mod.enable_features("contrib")
    space = domains.vector_domain(domains.atom_domain(T="i64")), metrics.l1_distance(T="i64")
    return np.array(measurements.make_laplace(*space, scale=scale)(counts.tolist()), np.int64)


def seeded_sampler(seed: int) -> Sampler:
    """The same distribution, repeatable and fast, and therefore not private."""
    rng = np.random.default_rng(seed)

    def sample(counts: Counts, scale: float) -> Counts:
        up, down = rng.geometric(-math.expm1(-1 / scale), (2, len(counts)))
        result: Counts = counts + up - down
        return result

    return sample


def queries(profile: Profile, privacy: Privacy) -> dict[tuple[str, str], Query]:
    """Everything that the mechanism reads of a profile. Empty cells are included."""
    cells = {name: np.zeros(len(each.cells), np.int64) for name, each in OPERATORS.items()}
    whole = profile.seconds
    for (name, shape), seconds in profile.binned(privacy.soft).items():
        cells[name][(OPERATORS[name].cells == shape).all(axis=1)] = int(seconds / whole * UNITS)
    found = {}
    for kind, operators in CLASSES.items():
        counts = np.concatenate([cells[operator.name] for operator in operators])
        found["class", kind] = Query(counts.sum(keepdims=True), privacy.share_noise(kind))
        found["cells", kind] = Query(counts, privacy.share_noise(kind))
    sizes = {"width": (profile.width, WIDTH_NOISE)}
    if privacy.duration is None:
        sizes["seconds"] = whole, privacy.size_noise
        sizes |= {name: (1 + size, privacy.side_noise) for name, size in profile.sizes.items()}
    for name, (size, noise) in sizes.items():
        found["size", name] = Query(np.array([math.floor(math.log(size) * UNITS)]), noise)
    return found


def privacy_loss(profile: Profile, other: Profile, privacy: Privacy) -> dict[str, float]:
    """The terms of L for one release: no output is more than exp(L) times likelier under one."""
    if privacy.mode != "private":
        return {"no guarantee": math.inf}
    theirs = queries(other, privacy)
    return totals(
        (
            name if stage == "size" else "mix",
            float(np.abs(counts - theirs[stage, name].counts).sum()) / UNITS / noise,
        )
        for (stage, name), (counts, noise) in queries(profile, privacy).items()
    )


@dataclass(frozen=True)
class Noisy:
    """The mechanism's output, before its seconds are turned into calls."""

    work: dict[Cell, float]
    sizes: dict[str, float]
    width: float


def perturb(
    asked: dict[tuple[str, str], Query], public: Privacy, costs: Costs, sampler: Sampler
) -> Noisy:
    """Answer each query at most once. All that follows an answer is post-processing."""
    sizes = {
        name: math.exp(query.answer(sampler)[0])
        for (stage, name), query in asked.items()
        if stage == "size"
    }
    width, seconds = sizes.pop("width"), public.duration or sizes.pop("seconds")
    noise = np.array([public.share_noise(kind) for kind in CLASSES])
    noisy = np.concatenate([asked["class", kind].answer(sampler) for kind in CLASSES])
    work: dict[Cell, float] = {}
    for kind, share in zip(CLASSES, _onto_simplex(noisy, noise).tolist(), strict=True):
        if share > 0:
            query = asked["cells", kind]
            cells = dict(_surviving_cells(kind, query, share, seconds, costs, sampler))
            cells = cells or totals((c, 1) for c in fallback(kind, share * seconds, seconds, costs))
            for cell, weight in cells.items():
                work[cell] = seconds * share * weight / sum(cells.values())
    # A size that was zero comes back as a fraction of a byte, or very rarely as a few.
    return Noisy(work, {name: (size - 1) * (size > 8) for name, size in sizes.items()}, width)


def _present(scores: Floats) -> NDArray[np.bool_]:
    """Which classes to believe in, given their noisy shares in units of their noise."""
    score = dict(zip(CLASSES, scores.tolist(), strict=True))
    present = []
    for kind, own in score.items():
        # A forward class and its backward class are evidence for each other.
        partner = kind.removesuffix("-backward") if "backward" in kind else f"{kind}-backward"
        together = own + score.get(partner, -math.inf) > _FAINTEST_CLASS + 1
        expected = own > 0 and (together or kind in _COMMON_CLASSES)
        present.append(expected or own > _FAINTEST_CLASS or own == scores.max())
    return np.array(present)


def _onto_simplex(noisy: Floats, noise: Floats) -> Floats:
    """The closest shares that sum to 1, in the norm that trusts each class as its noise allows."""
    kept = _present(noisy / noise)
    while True:
        slack = kept * noise**2
        shares: Floats = kept * noisy + (1 - noisy[kept].sum()) * slack / slack.sum()
        if (shares >= 0).all():
            return shares
        kept &= shares > 0


def _surviving_cells(
    kind: str, query: Query, share: float, total: float, costs: Costs, sampler: Sampler
) -> Iterator[tuple[Cell, float]]:
    """The cells that stand out from the noise. Which are examined depends only on noisy values."""
    operators = CLASSES[kind]
    prices = np.concatenate([costs.grid_prices(operator.name) for operator in operators])
    examined = np.flatnonzero(prices <= _DEAREST_CELL * share * total)
    threshold = query.noise * math.log(_FALSE_CELLS * max(len(examined), 1))
    # A class well under the threshold cannot hold a cell that is over it, except a false one.
    if not len(examined) or share + 2 * query.noise < threshold:
        return
    shares = Query(query.counts[examined], query.noise).answer(sampler)
    survives = shares > threshold
    for index, own in zip(examined[survives], shares[survives], strict=True):
        for operator in operators:
            if index < len(operator.cells):
                yield Cell(operator.name, tuple(operator.cells[index].tolist())), float(own)
                break
            index -= len(operator.cells)


def release(
    profile: Profile, privacy: Privacy | None = None, *, seed: int | None = None
) -> Release:
    """Draw one release. Every draw that is shared, or that guides a choice, spends privacy.

    A `seed` makes the noise repeatable, for experiments; the release then says it is not private.
    """
    privacy = privacy or Privacy()
    if privacy.mode == "private":
        sampler = exact_sampler if seed is None else seeded_sampler(seed)
        noisy = perturb(queries(profile, privacy), privacy, profile.costs, sampler)
    elif privacy.mode == "coarse":
        rounded = {name: float(f"{size:.2g}") for name, size in profile.sizes.items()}
        noisy = Noisy(profile.binned(privacy.soft), rounded, profile.width)
    else:
        noisy = Noisy(profile.work, profile.sizes, profile.width)
    return Release(
        privacy=privacy,
        seeded=seed is not None and privacy.mode == "private",
        dtype=min(DTYPES, key=lambda dtype: abs(math.log(DTYPES[dtype] / noisy.width))),
        entries=entries_for(noisy.work, profile.costs),
        **{f"{name}_bytes": min(round(size), LARGEST_BYTES) for name, size in noisy.sizes.items()},
    )
