"""One round on a9a under ALIE, beside ByzFL, through Python and through the command line."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from sklearn.datasets import load_svmlight_file
from sklearn.preprocessing import normalize

import phalanx
from benchmarks.harness import data_path, print_table, seconds, side_by_side
from benchmarks.peer_byzfl import momentum_round

ROUNDS = 10_000
EXPERIMENT = Path(__file__).parents[1] / "examples" / "a9a.toml"


def through_python(rows: object, method: str, honest: int, attackers: int) -> float:
    result = phalanx.train(
        torch.nn.Linear(123, 1, bias=False),
        [rows] * (honest + attackers),
        method={"name": method, "lr": 0.125},
        objective={"l2": 0.01},
        aggregator={"name": "median", "bucket_size": 2},
        attack={"name": "alie", "z": 1.06},
        byzantine=attackers,
        rounds=ROUNDS,
        eval_every=ROUNDS,
    )
    return result.summary["train_seconds"] / ROUNDS


def through_command(method: str, honest: int, attackers: int) -> float:
    settings = {
        "data.train": data_path("libsvm/a9a.bz2"),
        "method.name": method,
        "parties.count": honest + attackers,
        "parties.byzantine": attackers,
        "rounds": ROUNDS,
    }
    with tempfile.TemporaryDirectory() as out:
        overrides = [f"{key}={value}" for key, value in settings.items()]
        command = [sys.executable, "-m", "phalanx", "run", EXPERIMENT, *overrides, "--out", out]
        subprocess.run(command, check=True, capture_output=True)
        return json.loads(Path(out, "summary.json").read_text())["train_seconds"] / ROUNDS


def measurements() -> Iterator[list[object]]:
    torch.set_num_threads(1)  # also ByzFL's fastest setting on this job
    features, labels = load_svmlight_file(str(data_path("libsvm/a9a.bz2")))
    rows = normalize(features), labels
    # ByzFL's bucketing returns float32, so it cannot train in float64.
    dense = torch.tensor(rows[0].toarray()).float(), torch.tensor(labels > 0).float()[:, None]
    for honest, attackers in ((4, 1), (16, 4)):
        peer = momentum_round(
            lambda: torch.nn.Linear(123, 1, bias=False),
            "BCEWithLogitsLoss",
            [dense] * honest,
            attackers=attackers,
            batch_size=32,
            lr=0.125,
            l2=0.01,
            z=1.06,
            rule="Median",
            pre=[{"name": "Bucketing", "parameters": {"s": 2}}],
        )
        seconds(peer, 20)
        for method in ("br-sgdm", "byz-vr-marina"):
            timers = {
                "peer": partial(seconds, peer, 800 // honest),
                "python": partial(through_python, rows, method, honest, attackers),
                "command": partial(through_command, method, honest, attackers),
            }
            times = [time * 1e6 for time in side_by_side(timers, repeats=3).values()]
            yield [f"{honest} + {attackers}", method, *times, times[0] / max(times[1:])]


if __name__ == "__main__":
    header = ["parties", "method", "ByzFL (us)", "Python (us)", "command (us)", "least speed-up"]
    print_table(header, measurements())
