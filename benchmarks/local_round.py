"""A round of local steps on MNIST beside pfl, and an asynchronous update beside a synchronous one.

pfl pins packages that Phalanx has newer versions of, so install it apart:

    pip install --no-deps --target pfl pfl==0.6.0 'dp-accounting<0.6' 'prv-accountant<0.3' \\
        multiprocess dill
    PYTHONPATH=pfl python -m benchmarks.local_round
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
from phalanx.models.builtin import Mlp

IMAGES = "mnist/t10k-images-idx3-ubyte.gz"
PARTIES = 100
JOB = {"cohort": 50, "local_steps": 5, "batch_size": 20, "lr": 0.05}
ROUNDS = 30
Parties = Sequence[tuple[Tensor, Tensor]]


def through_python(model: nn.Module, parties: Parties, rounds: int, **method: object) -> float:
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


def beside_pfl(parties: Parties) -> Iterator[list[object]]:
    most = torch.get_num_threads()
    for hidden, threads in [((100,), 1), ((100,), most), ((), most), ((256, 128), most)]:
        torch.set_num_threads(threads)
        model = Mlp(hidden=hidden).build((784,), 10) if hidden else nn.Linear(784, 10)
        timers = {
            "pfl": partial(round_seconds, model, parties, rounds=4, **JOB),
            "python": partial(through_python, model, parties, ROUNDS, name="fedavg"),
        }
        if (hidden, threads) == ((100,), most):
            timers["command"] = partial(through_command, ROUNDS)
        pfl, *ours = (1e3 * time for time in side_by_side(timers, repeats=3).values())
        label = "-".join(map(str, [784, *hidden, 10]))
        yield [label, threads, pfl, *[*ours, ""][:2], pfl / max(ours)]


def beside_synchronous(parties: Parties) -> Iterator[list[object]]:
    mlp = Mlp().build((784,), 10)
    narrow = [(features[:, 300:350].contiguous(), labels) for features, labels in parties]
    for label, model, rows, cohort, rounds in [
        ("784-100-10", mlp, parties, 50, 15),
        ("784-100-10", mlp, parties, 10, 50),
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
    header = ["model", "threads", "pfl (ms)", "Python (ms)", "command (ms)", "least speed-up"]
    print_table(header, beside_pfl(shares))
    print()
    header = ["model", "cohort", "FedAdam (us an update)", "CC-FedAdam (us an update)", "ratio"]
    print_table(header, beside_synchronous(shares))
