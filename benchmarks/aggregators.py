"""Every robust rule through `phalanx.aggregate`, beside the faster of ByzFL's two interfaces.

    python -m benchmarks.aggregators [ROWSxCOLUMNS ...] [RULE ...]

Phalanx's time includes screening. A fifth of the float32 rows are outliers, in random places.
"""

import statistics
import sys
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

import phalanx
from benchmarks.harness import print_table, seconds, side_by_side
from benchmarks.peer_byzfl import byzfl

SHAPES = ["25x1000000", "100x100000", "10x1000", "1000x10000"]
_ONE_STEP = {"radius": 100, "iterations": 1, "start": "zero"}
"""ByzFL's default for centered clipping."""
# Each row: our settings, and the ByzFL classes that do the same work.
RULES: dict[str, tuple[dict[str, Any], list[str]]] = {
    "median": ({}, ["Median"]),
    "trimmed-mean": ({}, ["TrMean"]),
    "meamed": ({}, ["Meamed"]),
    "geometric-median": ({}, ["GeometricMedian"]),
    "krum": ({"extra_neighbour": True}, ["Krum"]),
    "multi-krum": ({"extra_neighbour": True}, ["MultiKrum"]),
    "bulyan": ({}, []),
    "centered-clipping": ({}, ["CenteredClipping"]),
    "one-step+centered-clipping": (_ONE_STEP, ["CenteredClipping"]),
    "monna": ({}, ["MoNNA"]),
    "caf": ({}, ["CAF"]),
    "mda": ({}, ["MDA"]),
    "smea": ({}, ["SMEA"]),
    "bucketing+median": ({"bucket_size": 2}, ["Bucketing", "Median"]),
    "arc+trimmed-mean": ({"pre": ["arc"]}, ["ARC", "TrMean"]),
    "nnm+trimmed-mean": ({"pre": ["nnm"]}, ["NNM", "TrMean"]),
}
PEER_BYTES = 2.5e9
"""ByzFL's NNM gathers `n - f` copies of the input; it is left out where they would not fit."""


def tolerated(name: str, count: int) -> int | None:
    """A fifth or the most that the rule allows, but less or nothing where ByzFL takes minutes."""
    if name in ("mda", "smea") and count > 10:
        return 1 if count <= (100 if name == "mda" else 50) else None
    return min(count // 5, (count - 3) // 4) if name == "bulyan" else count // 5


def peer(classes: list[str], byzantine: int, iterations: int) -> Callable[[Any], Any]:
    kinds = [getattr(byzfl("aggregators"), name) for name in classes]
    wanted = {"f": byzantine, "s": 2, "L": iterations}
    steps = [
        partial(
            kind, **{k: v for k, v in wanted.items() if k in kind.__init__.__code__.co_varnames}
        )
        for kind in kinds
    ]

    def run(vectors: Any) -> Any:
        for step in steps:
            vectors = step()(vectors)  # A fresh object, because centered clipping has state.
        return vectors

    return run


def timer(action: Callable[[], object], once: float) -> Callable[[], float]:
    return partial(seconds, action, max(int(0.02 / once), 1))


def peer_timers(
    rule: Callable[[Any], Any], vectors: np.ndarray
) -> tuple[dict[str, Callable[[], float]], float]:
    """The interfaces that may be the faster, and about how long they take.

    They are tried on a slice, because the slower can take many seconds. ARC overwrites its input.
    """
    part, whole = vectors[:, : max(1_000_000 // len(vectors), 1000)].copy(), vectors.copy()
    forms = {"NumPy": np.asarray, "PyTorch": torch.from_numpy}
    probes = {k: partial(seconds, partial(rule, form(part))) for k, form in forms.items()}
    probed = side_by_side(probes, 1 if len(vectors) > 10 else 9)
    least, scale = min(probed.values()), whole.size / part.size
    close = [k for k in forms if probed[k] < 2 * least]
    return {k: timer(partial(rule, forms[k](whole)), least * scale) for k in close}, least * scale


def measure(name: str, vectors: np.ndarray, byzantine: int) -> list[Any]:
    settings, classes = RULES[name]
    tensor = torch.from_numpy(vectors)
    ours = partial(phalanx.aggregate, tensor, name.split("+")[-1], byzantine=byzantine, **settings)
    ours()
    tracemalloc.start()
    ours()
    memory = f"{tracemalloc.get_traced_memory()[1] / vectors.nbytes:.2f}"
    tracemalloc.stop()
    timers, once = {}, 0.0
    if classes and ("NNM" not in classes or len(vectors) * vectors.nbytes <= PEER_BYTES):
        timers, once = peer_timers(peer(classes, byzantine, settings.get("iterations", 3)), vectors)
    # A slow peer is read once, and Phalanx as often as otherwise.
    times = side_by_side(timers, 1) if once > 0.2 else {}
    times |= side_by_side({"ours": timer(ours, seconds(ours))} | ({} if times else timers))
    if not timers:
        return [name, byzantine, "", "", times["ours"] * 1e3, "", memory]
    best = min(timers, key=times.__getitem__)
    ratio = times[best] / times["ours"]
    return [name, byzantine, times[best] * 1e3, best, times["ours"] * 1e3, ratio, memory]


def measurements(shape: str, names: list[str]) -> Iterator[list[Any]]:
    count, size = map(int, shape.split("x"))
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((count, size), np.float32)
    vectors[1 + rng.permutation(count - 1)[: count // 5]] += 3
    ratios = []
    for name in names:
        if (byzantine := tolerated(name, count)) is not None:
            row = measure(name, vectors, byzantine)
            ratios += [row[5]] if row[5] else []
            yield row
    yield ["geometric mean", "", "", "", "", statistics.geometric_mean(ratios or [1]), ""]
    tensor = torch.from_numpy(vectors)
    timers = {
        "pass": partial(seconds, tensor.sum, 20),
        "median": partial(seconds, partial(phalanx.aggregate, tensor, "median"), 20),
    }
    times = side_by_side(timers)
    passes = f"median: {times['median'] / times['pass']:.1f} passes"
    yield ["one pass (`Tensor.sum`)", "", "", "", times["pass"] * 1e3, passes, ""]


if __name__ == "__main__":
    rules = [word for word in sys.argv[1:] if word in RULES]
    for chosen in [word for word in sys.argv[1:] if word not in RULES] or SHAPES:
        print(f"\n{chosen}, {torch.get_num_threads()} threads\n")
        header = ["rule", "f", "ByzFL (ms)", "on", "Phalanx (ms)", "speed-up", "extra copies"]
        print_table(header, measurements(chosen, rules or list(RULES)))
