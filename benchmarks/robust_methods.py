"""Every Byzantine-robust method's round on a9a and on a small network, beside BR-SGDm's.

The last column is the time for each sample gradient, as a multiple of BR-SGDm's.
"""

import statistics
import sys
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.harness import data_path, print_table, round_cost
from phalanx.data.read import load
from phalanx.experiment.schema import Experiment
from phalanx.experiment.simulate import prepare
from phalanx.experiment.training import Options, Training

DENSE = "br-sgdm br-mvr byrd-saga byrd-svrg saga sarah geom-sarah page byz-vr-marina btard-sgd"
COMPRESSED = (
    "br-csgd br-csaga br-diana broadcast vr-marina byz-vr-marina byz-vr-marina-2 byz-dasha-page "
    "byz-vr-marina-pp byz-ef21 byz-ef21-bc"
)
METHODS = [(name, "none") for name in DENSE.split()] + [(n, "rand-k") for n in COMPRESSED.split()]


def jobs() -> dict[str, dict[str, Any]]:
    a9a = {
        "data": {
            "train": str(data_path("libsvm/a9a.bz2")),
            "split": "replicate",
            "scale": "unit-rows",
        },
        "parties": {"count": 5, "byzantine": 1},
        "model": {"name": "logistic", "bias": False},
        "objective": {"l2": 0.01},
        "method": {"batch_size": 32, "lr": 0.01},
        "aggregator": {"name": "median", "bucket_size": 2},
    }
    network = {
        "data": {"train": str(data_path("mnist/t10k-images-idx3-ubyte.gz"))},
        "parties": {"count": 25, "byzantine": 5},
        "model": "mlp",
        "method": {"batch_size": 25, "lr": 0.001},
        "aggregator": {"name": "trimmed-mean", "bucket_size": 1},
    }
    return {"a9a": a9a, "mlp": network}


def set_up(job: dict[str, Any], data: Any, name: str, compressor: str) -> Training:
    table = job | {"method": job["method"] | {"name": name}, "compressor": compressor}
    if name.startswith("byz-ef21"):
        del table["method"]["batch_size"]
    if name == "btard-sgd":
        table |= {"aggregator": None, "data": job["data"] | {"split": "replicate"}}
    else:
        table |= {"attack": "alie"}
    training = prepare(Experiment.make(table), data, Options())
    cost(training, 0.0)
    cost(training, 0.0)
    return training


def cost(training: Training, seconds: float) -> tuple[float, float]:
    """The time for each round and for each sample gradient, over at least one round."""
    elapsed, samples = round_cost(training, seconds)
    return elapsed, elapsed / samples


def measurements(wanted: list[str]) -> Iterator[list[object]]:
    torch.set_num_threads(1)
    for title, job in jobs().items():
        if wanted and title not in wanted:
            continue
        data = load(Experiment.make(job).data)
        baseline = set_up(job, data, "br-sgdm", "none")
        for name, compressor in METHODS:
            training = set_up(job, data, name, compressor)
            pairs = [(cost(training, 0.08), cost(baseline, 0.04)) for _ in range(5)]
            round_time = statistics.median(ours[0] for ours, _ in pairs)
            ratio = statistics.median(ours[1] / base[1] for ours, base in pairs)
            yield [title, name, compressor, round(round_time * 1e6), round(ratio, 2)]


if __name__ == "__main__":
    header = ["job", "method", "compressor", "round (us)", "per gradient, against BR-SGDm"]
    print_table(header, measurements(sys.argv[1:]))
