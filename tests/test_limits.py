"""Input past a limit is refused before it costs memory or processor time."""

import math
import resource
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from phalanx.core import limits

IRIS = "data.train=builtin:iris"
GRID = "[" + ",".join(map(str, range(400))) + "]"
CASES = {
    "parties": (f"run {IRIS} parties.count={limits.PARTIES + 1}", "parties.count"),
    "parties for the rows": (f"run {IRIS} parties.count={limits.PARTIES}", "rows"),
    "batch": (f"run {IRIS} method.batch_size={limits.BATCH_SIZE + 1}", "method.batch_size"),
    "features": ("run data.train=wide.libsvm", "features"),
    "mlp": (f"run {IRIS} model=mlp model.hidden=[100000,100000]", "weights, above the limit"),
    "cnn": (f"run {IRIS} model=cnn model.channels=[100000,100000]", "weights, above the limit"),
    "round": (
        f"run {IRIS} data.split=replicate parties.count=100000 model=mlp model.hidden=[500,500]",
        "above the limit of 64 GiB",
    ),
    "local steps": (f"run {IRIS} method=fedavg method.local_steps=1000001", "method.local_steps"),
    "links": (
        f"run {IRIS} data.split=replicate parties.count=100000 method=d-psgd topology=complete",
        "links",
    ),
    "subsets": (f"run {IRIS} parties.count=100 aggregator=smea", "smea"),
    "data file": ("run data.train=huge.csv", "bytes, above the limit"),
    "experiment file": ("run huge.toml", "bytes, above the limit"),
    "sweep": (f"sweep {IRIS} sweep.seed={GRID} sweep.rounds={GRID}", "100,000"),
}


@contextmanager
def capped(extra_bytes, processor_seconds):
    def overrun(number, frame):
        pytest.fail("the refusal came only after much work")

    pages = int(Path("/proc/self/statm").read_text().split()[0])
    caps = {
        resource.RLIMIT_AS: pages * resource.getpagesize() + extra_bytes,
        resource.RLIMIT_CPU: math.ceil(time.process_time()) + processor_seconds,
    }
    before = {kind: resource.getrlimit(kind) for kind in caps}
    handler = signal.signal(signal.SIGXCPU, overrun)
    try:
        for kind, cap in caps.items():
            resource.setrlimit(kind, (cap, before[kind][1]))
        yield
    finally:
        for kind, limit in before.items():
            resource.setrlimit(kind, limit)
        signal.signal(signal.SIGXCPU, handler)


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux")
@pytest.mark.parametrize("case", CASES)
def test_refused_under_a_cap(case, command, tmp_path):
    (tmp_path / "wide.libsvm").write_text("1 1:1 2000000000:1\n0 2:1\n" * 10)
    for name, size in (("huge.csv", limits.FILE_BYTES), ("huge.toml", limits.EXPERIMENT_BYTES)):
        with (tmp_path / name).open("wb") as file:
            file.truncate(size + 1)
    line, message = CASES[case]
    command("run", "data.train=builtin:iris", "parties.count=1000")  # loads the libraries
    with capped(2**30, 20):
        refused = command(*line.split(), "--out", "out")
    assert refused.returncode == 2, refused.stderr
    assert message in refused.stderr
    assert not (tmp_path / "out").exists()
