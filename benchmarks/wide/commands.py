"""Whole commands, start-up, evaluation and report included, beside the same call from Python."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np

import phalanx
from benchmarks.harness import seconds
from benchmarks.wide.jobs import Job, chosen

JOBS = {"small": Job(5, 200, 99, 2), "large": Job(500, 200, 99, 20)}
WORKLOADS = Path(__file__).parents[2] / "examples" / "proxy_workloads.py"


def _calls(job: Job, workload: str) -> dict[str, tuple[str, Callable[[], object] | None]]:
    data = {"train": "rows.npz", "test_fraction": 0.2}
    table = {"rounds": 100, "data": data, "parties": {"count": job.parties}}
    keys = f"rounds=100 data.train=rows.npz data.test_fraction=0.2 parties.count={job.parties}"
    names = [f"p{index}" for index in range(job.parties)]
    return {
        "run": (f"run {keys} --out run", partial(phalanx.run, table, out="again")),
        "report": ("report run", partial(phalanx.write_report, "run")),
        "predict": (
            "predict run rows.npz --out scores.csv",
            lambda: phalanx.load("run").table("rows.npz"),
        ),
        "advise": (f"advise {keys} objective.l2=0.01", partial(phalanx.advise, table)),
        "sweep": (
            f"sweep {keys} sweep.seed=[0,1] --out sweep",
            partial(phalanx.sweep, table | {"sweep": {"seed": [0, 1]}}, out="swept"),
        ),
        "list": ("list", None),
        "provision": (
            f"provision identities --host localhost --parties {','.join(names)}",
            partial(phalanx.provision, "members", "localhost", names),
        ),
        "proxy release": (f"proxy release {WORKLOADS}:{workload} --out release.json", None),
        "proxy emit": ("proxy emit release.json --target torch --out proxy.py", None),
    }


def _python(*arguments: str) -> float:
    command = [sys.executable, *arguments]
    return seconds(partial(subprocess.run, command, check=True, capture_output=True))


def commands(words: list[str]) -> Iterator[list[object]]:
    """Seconds for a command, and for the same call in a warm Python process."""
    yield ["command", "job", "command line", "Python"]
    yield ["`import torch` alone", "", _python("-c", "import torch"), ""]
    for size in chosen(JOBS, words):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            features, labels = JOBS[size].data
            np.savez("rows.npz", x=features, y=labels)
            phalanx.run({"rounds": 2, "data": {"train": "rows.npz"}}, out="warm")
            calls = _calls(JOBS[size], "billion" if size == "large" else "federated_round")
            for name, (line, call) in calls.items():
                shell = _python("-m", "phalanx", *line.split())
                yield [name, size, shell, "" if call is None else seconds(call)]
