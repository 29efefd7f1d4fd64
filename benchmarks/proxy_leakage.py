"""What can a vendor learn from a release? Two attacks, each a lower bound on what is possible.

    python -m benchmarks.proxy_leakage

Noise comes from the seeded sampler, which has the distribution of the exact one.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.feature_extraction import DictVectorizer

from benchmarks.harness import print_table
from benchmarks.proxy_models import FAMILIES, training
from phalanx.proxy import Privacy, Workload
from phalanx.proxy.catalogue import OPERATORS
from phalanx.proxy.costs import Costs, closeness
from phalanx.proxy.mechanism import Noisy, perturb, queries, seeded_sampler
from phalanx.proxy.operators import Cell
from phalanx.proxy.profiles import Profile, class_mix, distance

MODELS = 8
"""In each family."""
SEEN, FRESH = 30, 10
EPSILONS = (16, 4, 1, 0.25)


def draws(profile: Profile, privacy: Privacy, count: int, seed: int) -> list[Noisy]:
    asked, sampler = queries(profile, privacy), seeded_sampler(seed)
    return [perturb(asked, privacy, profile.costs, sampler) for _ in range(count)]


def lone_products(profile: Profile) -> Iterator[tuple[Cell, tuple[int, ...]]]:
    """The grid cells that hold a single call of a matrix product, with its true shape."""
    cells = {
        true: Cell(true.operator, OPERATORS[true.operator].nearest(true.shape))
        for true in profile.work
    }
    crowding = Counter(cells.values())
    for true, cell in cells.items():
        once = math.isclose(profile.work[true], profile.costs.scale * profile.costs.price(*true))
        if true.operator.startswith("product") and crowding[cell] == 1 and once:
            yield cell, true.shape


def invert(cell: Cell, released: Sequence[float], costs: Costs) -> list[tuple[int, ...]]:
    """For each released cost, the integer shape in the cell whose modelled cost is closest."""
    fit = costs.fits[cell.operator]
    m, n, k = axes = [np.arange(max(size // 2, 1), 2 * size, dtype=float) for size in cell.shape]
    rows, columns, depths = map(partial(closeness, reach=fit.reach), axes, fit.centres.T)
    wanted = np.array(released) / costs.scale
    best, shapes = np.full(len(wanted), np.inf), np.zeros((len(wanted), 3), int)
    for size, row in zip(m, rows, strict=True):
        trend = fit.trend(OPERATORS[cell.operator], (size, n[:, None], k))
        prices = (trend * np.exp(columns * (row * fit.weights) @ depths.T)).ravel()
        order = np.argsort(prices)
        above = np.searchsorted(prices[order], wanted).clip(max=len(prices) - 1)
        for found in (order[above], order[above - 1]):
            misses = np.abs(prices[found] - wanted)
            guesses = np.column_stack(
                [np.full(len(found), size), n[found // len(k)], k[found % len(k)]]
            )
            shapes[misses < best] = guesses[misses < best]
            best = np.minimum(best, misses)
    return list(map(tuple, shapes.tolist()))


def inversion(
    profiles: Sequence[Profile], releases: dict[str, list[list[dict[Cell, float]]]], most: float
) -> dict[str, Counter[str]]:
    """For each setting: cases, those whose cell was released, and those recovered up to order.

    Cells of more than `most` integer shapes are left out.
    """
    cases = defaultdict(list)
    tally = {setting: Counter[str]() for setting in releases}
    for index, profile in enumerate(profiles):
        for cell, truth in lone_products(profile):
            for setting, drawn in releases.items():
                for work in drawn[index] if 1.5**3 * math.prod(cell.shape) <= most else ():
                    tally[setting].update(cases=1, released=cell in work)
                    cases[cell] += [(setting, work[cell], truth)] if cell in work else []
    for cell, found in cases.items():
        guesses = invert(cell, [seconds for _, seconds, _ in found], profiles[0].costs)
        for (setting, _, truth), guess in zip(found, guesses, strict=True):
            tally[setting]["recovered"] += sorted(guess) == sorted(truth)
    return tally


def features(noisy: Noisy, sizes: bool) -> dict[str, float]:
    seconds = sum(noisy.work.values())
    shares = {str(cell): part / seconds for cell, part in noisy.work.items()}
    known = {"total": seconds, "memory": noisy.sizes["memory"]} if sizes else {}
    return class_mix(noisy.work) | shares | {name: math.log(size) for name, size in known.items()}


def identified(drawn: list[list[Noisy]], sizes: bool) -> tuple[float, float]:
    """How often a classifier that saw earlier releases of every model names it, and its family."""
    rows = DictVectorizer(sparse=False).fit_transform(
        features(noisy, sizes) for each in drawn for noisy in each
    )
    labels = np.repeat(np.arange(len(drawn)), SEEN + FRESH)
    seen = np.tile(np.arange(SEEN + FRESH) < SEEN, len(drawn))
    forest = ExtraTreesClassifier(100, max_features=0.3, min_samples_leaf=2, random_state=0)
    guesses = forest.fit(rows[seen], labels[seen]).predict(rows[~seen])
    return np.mean(guesses == labels[~seen]), np.mean(guesses // MODELS == labels[~seen] // MODELS)


def main() -> None:
    builds = [partial(training, family, seed) for family in FAMILIES for seed in range(MODELS)]
    profiles = [Workload(build=build, steps=1, timed=False).profile() for build in builds]
    works = {"coarse": [[profile.binned()] for profile in profiles]}
    rows = []
    for epsilon in EPSILONS:
        shown, withheld = (
            [draws(profile, privacy, SEEN + FRESH, seed) for seed, profile in enumerate(profiles)]
            for privacy in (Privacy(epsilon=epsilon), Privacy(epsilon=epsilon, duration=0.01))
        )
        works[f"epsilon {epsilon}"] = [[noisy.work for noisy in each] for each in shown]
        mix = [
            distance(class_mix(profile.work), class_mix(noisy.work))
            for profile, each in zip(profiles, shown, strict=True)
            for noisy in each
        ]
        (model, family), (blind, _) = identified(shown, True), identified(withheld, False)
        rows.append(
            [epsilon, f"{model:.0%}", f"{blind:.0%}", f"{family:.0%}", f"{np.mean(mix):.2f}"]
        )
    print(f"{len(profiles)} models in {len(FAMILIES)} families:\n")
    header = ["epsilon", "model identified", "same, sizes withheld", "family", "class-mix error"]
    print_table(header, rows)
    print()
    print_table(
        ["setting", "lone products", "cell released", "shape recovered"],
        (
            [setting, found["cases"], found["released"], found["recovered"]]
            for setting, found in inversion(profiles, works, most=1e8).items()
        ),
    )


if __name__ == "__main__":
    main()
