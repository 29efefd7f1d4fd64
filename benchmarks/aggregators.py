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
# Each row: our settings, and ByzFL's classes with the settings that do the same work.
RULES: dict[str, tuple[dict[str, Any], list[str]]] = {
    "median": ({}, ["Median"]),
    "trimmed-mean": ({}, ["TrMean"]),
    "meamed": ({}, ["Meamed"]),
    "geometric-median": ({}, ["GeometricMedian"]),
    "krum": ({"extra_neighbour": True}, ["Krum"]),
    "multi-krum": ({"extra_neighbour": True}, ["MultiKrum"]),
    "centered-clipping": ({"radius": 100, "iterations": 1, "start": "zero"}, ["CenteredClipping"]),
    "monna": ({}, ["MoNNA"]),
    "caf": ({}, ["CAF"]),
    "mda": ({}, ["MDA"]),
    "smea": ({}, ["SMEA"]),
    "nnm+trimmed-mean": ({"pre": ["nnm"]}, ["NNM", "TrMean"]),
}
PEER_BYTES = 2.5e9
"""ByzFL's NNM gathers `n - f` copies of the input; it is left out where they would not fit."""


def tolerated(name: str, count: int, size: int) -> int | None:
    """A fifth, but less or nothing where ByzFL would take minutes."""
    if name in ("mda", "smea") and count > 10:
        return 1 if count <= (100 if name == "mda" else 50) else None
    return None if "nnm" in name and 4 * count * count * size > PEER_BYTES else count // 5


def peer(classes: list[str], byzantine: int, vectors: Any) -> Any:
    for name in classes:
        rule = getattr(byzfl("aggregators"), name)
        takes_count = "f" in rule.__init__.__code__.co_varnames
        vectors = (rule(f=byzantine) if takes_count else rule())(vectors)
    return vectors


def timer(action: Callable[[], object], once: float) -> Callable[[], float]:
    return partial(seconds, action, max(int(0.02 / once), 1))


def measure(name: str, vectors: np.ndarray, byzantine: int) -> list[Any]:
    settings, classes = RULES[name]
    tensor = torch.from_numpy(vectors)
    ours = partial(phalanx.aggregate, tensor, name.split("+")[-1], byzantine=byzantine, **settings)
    ours()
    tracemalloc.start()
    ours()
    memory = tracemalloc.get_traced_memory()[1] / vectors.nbytes
    tracemalloc.stop()
    # The faster interface is found on a slice, because the slower can take many seconds.
    part = vectors[:, : max(1_000_000 // len(vectors), 1000)].copy()
    probes = {"NumPy": part, "PyTorch": torch.from_numpy(part)}
    probed = side_by_side(
        {k: partial(seconds, partial(peer, classes, byzantine, v)) for k, v in probes.items()},
        1 if len(vectors) > 10 else 9,
    )
    close = [k for k in probed if probed[k] < 2 * min(probed.values())]
    whole = {"NumPy": vectors, "PyTorch": tensor}
    scale = vectors.size / part.size
    timers = {
        k: timer(partial(peer, classes, byzantine, whole[k]), probed[k] * scale) for k in close
    }
    repeats = 1 if min(probed.values()) * scale > 0.4 else 3
    times = side_by_side(timers | {"ours": timer(ours, seconds(ours))}, repeats)
    best = min(close, key=times.__getitem__)
    ratio = times[best] / times["ours"]
    return [name, byzantine, times[best] * 1e3, best, times["ours"] * 1e3, ratio, f"{memory:.2f}"]


def measurements(shape: str, names: list[str]) -> Iterator[list[Any]]:
    count, size = map(int, shape.split("x"))
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((count, size), np.float32)
    vectors[1 + rng.permutation(count - 1)[: count // 5]] += 3
    ratios = []
    for name in names:
        if (byzantine := tolerated(name, count, size)) is not None:
            row = measure(name, vectors, byzantine)
            ratios.append(row[5])
            yield row
    yield ["geometric mean", "", "", "", "", statistics.geometric_mean(ratios), ""]
    tensor = torch.from_numpy(vectors)
    timers = {
        "pass": partial(seconds, tensor.sum, 3),
        "median": partial(seconds, partial(phalanx.aggregate, tensor, "median"), 3),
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
