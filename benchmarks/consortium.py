"""Real processes under mutual TLS on loopback: a round beside gRPC and Flower, and the limits.

pip install --target PEERS grpcio flwr
python -m benchmarks.consortium --peers PEERS [round] [flower] [limits] [pace]
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.datasets import load_svmlight_file
from sklearn.preprocessing import normalize

import phalanx
from benchmarks.harness import data_path, print_table, side_by_side
from phalanx.experiment.consortium.join import join
from phalanx.experiment.consortium.serve import Server
from phalanx.experiment.folder import RunFolder
from phalanx.experiment.training import Options
from phalanx.protocols.site import Site

NAMES = [f"party{index}" for index in range(50)]
A9A = {
    "parties": {"byzantine": 1},
    "model": {"bias": False},
    "objective": {"l2": 0.01},
    "method": {"name": "byz-vr-marina", "lr": 0.125},
    "aggregator": {"name": "median", "bucket_size": 2},
}
A9A_BYTES = 123 * 8
FORKING = multiprocessing.get_context("fork")


def resident_megabytes(field: str = "VmRSS") -> float:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024 / 1e6


def party(pause: float, address: str, **options: Any) -> None:
    """A pause in each answer stands for a slow machine."""
    if pause:
        answer = Site.answer
        Site.answer = lambda *asked: time.sleep(pause) or answer(*asked)  # type: ignore[method-assign]
    join(address, **options)


def run(
    identities: Path, table: dict[str, Any], shares: Sequence[Any], pauses: Sequence[float] = ()
) -> phalanx.Result:
    """Coordinate in this process. Each row of the history also has its resident memory."""
    names, memory = NAMES[: len(shares)], []
    with tempfile.TemporaryDirectory() as out:
        options = Options(
            RunFolder(Path(out, "hub")),
            report=False,
            callback=lambda row: memory.append(resident_megabytes()),
        )
        table = {"eval_every": table["rounds"], **table, "network": {"parties": names}}
        with Server(table, identities / "coordinator", "127.0.0.1:0", options) as server:
            members = [
                FORKING.Process(
                    target=party,
                    args=(pause, server.address),
                    kwargs={"identity": identities / name, "data": share, "out": Path(out, name)},
                    daemon=True,
                )
                for name, share, pause in zip(names, shares, pauses or [0] * 50, strict=False)
            ]
            for member in members:
                member.start()
            result = server.prepare().run()
        for member in members:
            member.join()
            assert member.exitcode == 0
    for row, megabytes in zip(result.history, memory, strict=True):
        row["megabytes"] = megabytes
    return result


def round_seconds(*job: Any) -> float:
    summary = run(*job).summary
    return float(summary["train_seconds"] / summary["rounds"])


def peer(name: str, peers: Path, identities: Path, size: int, rounds: int, count: int = 5) -> float:
    """The seconds of a round through the peer's fastest interface."""
    command = [sys.executable, "-m", f"benchmarks.peer_{name}", identities, size, rounds]
    paths = {"PYTHONPATH": str(peers), "PATH": f"{peers / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    output = subprocess.check_output([*map(str, command), *NAMES[:count]], env=os.environ | paths)
    return float(min(json.loads(output).values()))


def wide(weights: int, rounds: int) -> tuple[dict[str, Any], list[Any]]:
    """A float32 network of about this size, with so few rows that the exchange is the work."""
    rng = np.random.default_rng(0)
    model = {"name": "mlp", "hidden": [weights // 1000]}
    table = {"rounds": rounds, "model": model, "method": {"name": "sgd", "lr": 0.001}}
    table["method"]["batch_size"] = 2
    return table, [(rng.normal(size=(4, 998)), np.arange(4) % 2) for _ in range(5)]


def rounds_beside_grpc(peers: Path, identities: Path, rows: Any) -> Iterator[list[object]]:
    for job, table, shares, size in [
        ("Byz-VR-MARINA on a9a, 5 parties", A9A | {"rounds": 1500}, [rows] * 5, A9A_BYTES),
        ("The same, 50 parties", A9A | {"rounds": 100}, [rows] * 50, A9A_BYTES),
        ("SGD on a 4 MB network, 5 parties", *wide(10**6, 15), 4 * 10**6),
    ]:
        timers = {
            "ours": partial(round_seconds, identities, table, shares),
            "grpc": partial(peer, "grpc", peers, identities, size, table["rounds"], len(shares)),
        }
        ours, theirs = side_by_side(timers, repeats=3).values()
        yield [job, ours * 1e3, theirs * 1e3, ours / theirs]


def limits(identities: Path, rows: Any) -> Iterator[list[object]]:
    result = run(identities, A9A | {"rounds": 20_000, "eval_every": 2000}, [rows] * 5)
    for row in result.history[1], result.history[5], result.history[10]:
        yield [f"a9a: coordinator's memory after {row['round']:,} rounds (MB)", row["megabytes"]]
    yield ["a9a: final loss", f"{result.history[-1]['loss']:.15f}"]
    yield from overheads("a9a", result)
    table, shares = wide(25 * 10**6, 3)
    before = resident_megabytes()
    result = run(identities, table, shares[:3])
    yield ["100 MB model, 3 parties: a round (s)", result.summary["train_seconds"] / 3]
    yield ["100 MB model: coordinator's peak growth (MB)", resident_megabytes("VmHWM") - before]


def overheads(job: str, result: phalanx.Result) -> Iterator[list[object]]:
    """The sockets' totals also hold set-up and evaluation."""
    last, totals = result.history[-1], result.summary["network"]
    messages = sum(party["replies"] for party in totals["parties"])
    for way, total in (("up", totals["bytes_received"]), ("down", totals["bytes_sent"])):
        counted = last[f"bytes_{way}"]
        sizes = f"{counted / messages:.0f}, {total / messages:.0f}"
        yield [f"{job}: bytes {way} in a message, counted and at the socket", sizes]


def pace(identities: Path, rows: Any) -> Iterator[list[object]]:
    for method in {"name": "fedavg"}, {"name": "fedbuff", "cohort": 3}:
        table = {"rounds": 40, "method": method | {"lr": 0.1}}
        even, uneven = (
            round_seconds(identities, table, [rows] * 5, [0.01] * 4 + [last])
            for last in (0.01, 0.1)
        )
        yield [method["name"], even * 1e3, uneven * 1e3]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["round", "flower", "limits", "pace"])
    parser.add_argument("--peers", type=Path, required=True, help="holds grpcio and Flower")
    arguments = parser.parse_args()
    peers, parts = arguments.peers.resolve(), arguments.parts

    torch.set_num_threads(1)  # The processes share the cores.
    features, labels = load_svmlight_file(str(data_path("libsvm/a9a.bz2")))
    rows = normalize(features), labels
    # The forks then find their kernels loaded.
    for method in ("byz-vr-marina", "fedavg"):
        phalanx.train("logistic", [rows] * 5, method=method, rounds=5)
    with tempfile.TemporaryDirectory() as folder:
        identities = Path(folder)
        phalanx.provision(identities, "127.0.0.1", NAMES)
        if "round" in parts:
            header = ["round", "Phalanx (ms)", "bare gRPC (ms)", "ratio"]
            print_table(header, rounds_beside_grpc(peers, identities, rows))
        if "flower" in parts:
            seconds = peer("flower", peers, identities, A9A_BYTES, 4)
            print_table(["round", "Flower (ms)"], [["a9a's bytes, 5 parties", seconds * 1e3]])
        if "limits" in parts:
            print_table(["measurement", "value"], limits(identities, rows))
        if "pace" in parts:
            header = ["method", "all take 10 ms (ms a round)", "one takes 100 ms (ms a round)"]
            print_table(header, pace(identities, rows))


if __name__ == "__main__":
    main()
