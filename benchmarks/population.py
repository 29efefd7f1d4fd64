"""Time and memory as the population grows around a cohort of 100, each run in a fresh process."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import print_table

ROWS, FEATURES, ROUNDS = 500_000, 50, 40
SETTINGS = ["model.name=mlp", "model.hidden=[1000]", "method.cohort=100", "method.lr=0.05"]
SETTINGS += ["method.local_steps=2", "method.batch_size=5", f"rounds={ROUNDS}", "eval_every=20"]


def write_rows(path: Path) -> None:
    rng = np.random.default_rng(0)
    features = rng.standard_normal((ROWS, FEATURES), np.float32)
    np.savez(path, x=features, y=(features @ rng.normal(size=(FEATURES, 10))).argmax(axis=1))


def measure(rows: Path, method: str, parties: int) -> list[float]:
    """Milliseconds a round, seconds for the whole command, and its peak resident megabytes."""
    out = rows.with_name(f"{method}-{parties}")
    own = [f"data.train={rows}", f"method.name={method}", f"parties.count={parties}"]
    command = [sys.executable, "-m", "phalanx", "run", *SETTINGS, *own, "eval_parties=20"]
    start = time.perf_counter()
    with subprocess.Popen([*command, "--out", out], stdout=subprocess.DEVNULL) as process:
        *_, usage = os.wait4(process.pid, 0)
    whole = time.perf_counter() - start
    summary = json.loads((out / "summary.json").read_text())
    return [1e3 * summary["train_seconds"] / ROUNDS, whole, usage.ru_maxrss * 1024 / 1e6]


def measurements(folder: Path) -> Iterator[list[object]]:
    write_rows(rows := folder / "rows.npz")
    for method in ("fedavg", "cc-fedadam"):
        for parties in (1000, 100_000):
            yield [method, f"{parties:,}", *measure(rows, method, parties)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        header = ["method", "parties", "round (ms)", "whole command (s)", "peak memory (MB)"]
        print_table(header, measurements(Path(scratch)))
