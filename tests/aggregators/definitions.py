"""Each rule as its paper defines it, in the plainest NumPy, for tests to compare against."""

from itertools import combinations

import numpy as np


def squared(v):
    return ((v[:, None] - v[None]) ** 2).sum(axis=2)


def clip(v, radius):
    return np.array([row * min(1, radius / (np.linalg.norm(row) or radius or 1)) for row in v])


def krum_scores(v, neighbours):
    return np.sort(squared(v))[:, 1 : neighbours + 1].sum(axis=1)


def around_median(v, keep):
    v = np.sort(v, axis=0)
    ranks = np.argsort(abs(v - np.median(v, axis=0)), axis=0, kind="stable")
    return np.take_along_axis(v, ranks[:keep], axis=0).mean(axis=0)


def geometric_median(v, f):
    z = v.mean(axis=0)
    for _ in range(2000):
        z = np.average(v, axis=0, weights=1 / np.maximum(np.linalg.norm(v - z, axis=1), 1e-14))
    return z


def bulyan(v, f):
    left, picked = list(range(len(v))), []
    while len(left) > 2 * f:
        picked.append(left.pop(krum_scores(v[left], max(len(left) - f - 2, 1)).argmin()))
    return around_median(v[picked], len(v) - 4 * f)


def centered_clipping(v, f):
    z = np.median(v, axis=0)
    for _ in range(3):
        z = z + clip(v - z, np.sort(np.linalg.norm(v - z, axis=1))[-1 - f]).mean(axis=0)
    return z


def best_subset(v, f, cost):
    return min((v[list(s)] for s in combinations(range(len(v)), len(v) - f)), key=cost).mean(axis=0)


def caf(v, f):
    w, passes = np.ones(len(v)), [(np.inf, v.mean(axis=0))]
    while w.sum() > len(v) - 2 * f:
        z = np.average(v, axis=0, weights=w)
        _, values, directions = np.linalg.svd((v - z) * np.sqrt(w / w.sum())[:, None], False)
        passes.append((values[0], z))
        t = ((v - z) @ directions[0]) ** 2
        w = w * (1 - t / t[w > 0].max())
    return min(passes, key=lambda found: found[0])[1]


RULES = {
    "mean": lambda v, f: v.mean(axis=0),
    "median": lambda v, f: np.median(v, axis=0),
    "trimmed-mean": lambda v, f: np.sort(v, axis=0)[f : len(v) - f].mean(axis=0),
    "meamed": lambda v, f: around_median(v, len(v) - f),
    "geometric-median": geometric_median,
    "krum": lambda v, f: v[krum_scores(v, len(v) - f - 2).argmin()],
    "multi-krum": lambda v, f: v[krum_scores(v, len(v) - f - 2).argsort()[: len(v) - f]].mean(0),
    "bulyan": bulyan,
    "centered-clipping": centered_clipping,
    "monna": lambda v, f: v[squared(v)[0].argsort()[: len(v) - f]].mean(axis=0),
    "mda": lambda v, f: best_subset(v, f, lambda s: squared(s).max()),
    "smea": lambda v, f: best_subset(v, f, lambda s: np.linalg.norm(s - s.mean(axis=0), 2)),
    "caf": caf,
}

STEPS = {
    "nnm": lambda v, f: v[squared(v).argsort()[:, : len(v) - f]].mean(axis=1),
    "arc": lambda v, f: clip(
        v, np.sort(np.linalg.norm(v, axis=1))[-1 - 2 * f * (len(v) - f) // len(v)]
    ),
}
