"""How well do proxies predict the step time of models that the cost table has never seen?

    python -m benchmarks.proxy_fidelity [--costs TABLE.json] [--batch 8] [--each]

Costs are modelled only: no original is timed before its release is drawn. The clock is wall
time, so the machine must be idle.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import print_table
from benchmarks.proxy_models import FAMILIES, Step, training
from phalanx.proxy import Privacy, Workload, release
from phalanx.proxy.costs import Costs
from phalanx.proxy.timing import alternate, proxy_step, ratios, threads

PROXIES = {
    "exact": Privacy(mode="exact"),
    "coarse (no noise)": Privacy(mode="coarse"),
    "epsilon 1": Privacy(epsilon=1),
}
COLUMNS = ["second copy of the original", *PROXIES, "epsilon 1", "epsilon 1"]
"""Noisy proxies get three draws."""


def measure(build: Callable[[], Step], costs: Costs, rounds: int) -> tuple[np.ndarray, np.ndarray]:
    """At one and two threads: the original's seconds, and each column's time relative to it."""
    profile = Workload(build=build, steps=1, timed=False).profile(costs)
    steps = [build(), build(), *(proxy_step(release(profile, PROXIES[c])) for c in COLUMNS[1:])]
    seconds = []
    for count in (1, 2):
        with threads(count):
            seconds.append(alternate(steps, rounds, time.perf_counter))
    return np.median(seconds, axis=1)[:, 0], np.array([ratios(each)[1:] for each in seconds])


def summary(errors: np.ndarray) -> str:
    size = 100 * np.abs(errors)
    return f"{size.mean():.1f}% ({np.percentile(size, 90):.0f}%)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--costs", type=Path, help="default: the reference table")
    parser.add_argument("--models", type=int, default=8, help="in each family")
    parser.add_argument("--first", type=int, default=0, help="the first model's seed")
    parser.add_argument("--batch", type=int, default=1, help="multiplies every batch size")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--each", action="store_true", help="also print every model's errors")
    options = parser.parse_args()
    costs, seeds = Costs.read(options.costs), range(options.first, options.first + options.models)
    models = [(family, seed) for family in FAMILIES for seed in seeds]
    builds = [partial(training, *model, options.batch) for model in models]
    results = [measure(build, costs, options.rounds) for build in builds]
    seconds, shares = map(np.array, zip(*results, strict=True))
    if options.each:
        print_table(
            ["model", "ms at 1, 2 threads", *COLUMNS],
            (
                [
                    f"{family} {seed}",
                    f"{1e3 * own[0]:.1f}, {1e3 * own[1]:.1f}",
                    *(f"{one - 1:+.0%}, {two - 1:+.0%}" for one, two in share.T),
                ]
                for (family, seed), own, share in zip(models, seconds, shares, strict=True)
            ),
        )
    speedups = seconds[:, 0] / seconds[:, 1]
    print(
        f"\n{len(models)} models of {1e3 * seconds[:, 0].min():.1f} to "
        f"{1e3 * seconds[:, 0].max():.1f} ms a step; two threads make them {speedups.min():.2f} to "
        f"{speedups.max():.2f} times as fast. Mean absolute error (90th percentile):\n"
    )
    errors = [shares[:, 0] - 1, shares[:, 1] - 1, shares[:, 0] / shares[:, 1] - 1]
    print_table(
        ["proxy", "time, 1 thread", "time, 2 threads", "speed-up"],
        (
            [name, *(summary(error[:, np.array(COLUMNS) == name]) for error in errors)]
            for name in dict.fromkeys(COLUMNS)
        ),
    )
    print(f"\nGuessing no speed-up at all would be off by {summary(1 / speedups - 1)}.")


if __name__ == "__main__":
    main()
