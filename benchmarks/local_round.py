"""A round of local steps on MNIST beside pfl, and an asynchronous update beside a synchronous one.

pfl pins packages that Phalanx has newer versions of, so install it apart and put it on PYTHONPATH.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import phalanx
from benchmarks.harness import data_path, print_table, side_by_side
from benchmarks.peer_pfl import round_seconds
from phalanx.data.images import read_idx

IMAGES = "mnist/t10k-images-idx3-ubyte.gz"
PARTIES = 100
JOB = {"cohort": 50, "local_steps": 5, "batch_size": 20, "lr": 0.05}
ROUNDS = 20


def through_python(
    model: nn.Module, parties: Sequence[tuple[Tensor, Tensor]], rounds: int, **method: object
) -> float:
    result = phalanx.train(
        model, parties, method=JOB | method, rounds=rounds, eval_every=rounds, eval_parties=1
    )
    return result.summary["train_seconds"] / rounds


def through_command(rounds: int) -> float:
    settings = {
        "data.train": data_path(IMAGES),
        "parties.count": PARTIES,
        "model": "mlp",
        "rounds": rounds,
        "eval_every": rounds,
        **{f"method.{key}": value for key, value in (JOB | {"name": "fedavg"}).items()},
    }
    with tempfile.TemporaryDirectory() as out:
        overrides = [f"{key}={value}" for key, value in settings.items()]
        command = [sys.executable, "-m", "phalanx", "run", *overrides, "--out", out]
        subprocess.run(command, check=True, capture_output=True)
        return json.loads(Path(out, "summary.json").read_text())["train_seconds"] / rounds


def beside_pfl(mlp: nn.Module, parties: Sequence[tuple[Tensor, Tensor]]) -> Iterator[list[object]]:
    most = torch.get_num_threads()
    for threads in sorted({1, most}):
        torch.set_num_threads(threads)
        timers = {
            "pfl": partial(round_seconds, mlp, parties, rounds=6, **JOB),
            "python": partial(through_python, mlp, parties, ROUNDS, name="fedavg"),
        }
        if threads == most:
            timers["command"] = partial(through_command, ROUNDS)
        pfl, *ours = (1e3 * time for time in side_by_side(timers, repeats=3).values())
        yield [threads, pfl, *[*ours, ""][:2], pfl / max(ours)]


def beside_synchronous(
    mlp: nn.Module, parties: Sequence[tuple[Tensor, Tensor]]
) -> Iterator[list[object]]:
    narrow = [(features[:, 300:350].contiguous(), labels) for features, labels in parties]
    jobs = [("784-100-10", mlp, parties, 50, 10), ("784-100-10", mlp, parties, 10, 40)]
    for label, model, rows, cohort, rounds in [
        *jobs,
        ("50-10", nn.Linear(50, 10), narrow, 10, 400),
    ]:
        timers = {
            name: partial(through_python, model, rows, rounds, name=name, cohort=cohort)
            for name in ("fedadam", "cc-fedadam")
        }
        waiting, free = (1e6 * time / cohort for time in side_by_side(timers, repeats=3).values())
        yield [label, cohort, waiting, free, free / waiting]


if __name__ == "__main__":
    digits = read_idx(data_path(IMAGES))
    pixels, classes = torch.tensor(digits.features).flatten(1), torch.tensor(digits.labels).long()
    shares = list(zip(pixels.chunk(PARTIES), classes.chunk(PARTIES), strict=True))
    network = nn.Sequential(nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 10))
    header = ["threads", "pfl (ms)", "Python (ms)", "command (ms)", "least speed-up"]
    print_table(header, beside_pfl(network, shares))
    print()
    header = ["model", "cohort", "FedAdam (us an update)", "CC-FedAdam (us an update)", "ratio"]
    print_table(header, beside_synchronous(network, shares))
