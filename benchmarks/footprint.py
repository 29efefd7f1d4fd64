"""Start-up time and peak memory of the command line. Run it twice: the first fills the cache."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import data_path, print_table, seconds
from benchmarks.linear_round import EXPERIMENT

COMMAND = [sys.executable, "-m", "phalanx"]


def run(data: str, *overrides: str) -> tuple[float, float]:
    """Seconds until the first round, which follows the first row of metrics, and the peak MB."""
    with tempfile.TemporaryDirectory() as out:
        arguments = ["run", EXPERIMENT, f"data.train={data_path(data)}", *overrides, "--out", out]
        start = time.perf_counter()
        process = subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.DEVNULL)
        while not Path(out, "metrics.csv").exists() and process.poll() is None:
            time.sleep(0.01)
        waited = time.perf_counter() - start
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("the run failed")
    return waited, usage.ru_maxrss / 1024


def measurements() -> Iterator[tuple[str, float]]:
    def show_help() -> None:
        subprocess.run([*COMMAND, "--help"], check=True, capture_output=True)

    yield "`phalanx --help` (s)", statistics.median(seconds(show_help) for _ in range(5))
    short = [run("libsvm/a9a.bz2", "rounds=2000") for _ in range(3)]
    yield "a9a, until the first round (s)", statistics.median(waited for waited, _ in short)
    yield "a9a, peak over 2,000 rounds (MB)", short[-1][1]
    yield "a9a, peak over 200,000 rounds (MB)", run("libsvm/a9a.bz2", "rounds=200000")[1]
    twenty = ["parties.count=20", "parties.byzantine=4", "rounds=1000"]
    yield "reuters, 20 parties, peak (MB)", run("libsvm/reuters.trn.bz2", *twenty)[1]


if __name__ == "__main__":
    print_table(["measure", "value"], measurements())
