"""What does it take to release and emit a model of 1.3 billion parameters?

    python -m benchmarks.proxy_scale

Each row is one `phalanx proxy` process, from start to exit.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import print_table

WORKLOAD = f"{Path(__file__).parents[1] / 'examples/proxy_workloads.py'}:billion"


def cost(folder: Path, out: str, *arguments: str) -> list[str]:
    """The command's seconds, its peak resident memory and the size of what it wrote."""
    command = [sys.executable, "-m", "phalanx", "proxy", *arguments, "--out", f"{out}/file"]
    start = time.perf_counter()
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    written = sum(path.stat().st_size for path in (folder / out).iterdir())
    return [f"{seconds:.1f} s", f"{usage.ru_maxrss / 1024:.0f} MiB", f"{written / 1000:.0f} kB"]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = [["release", *cost(folder, "release", "release", WORKLOAD, "--ledger", "ledger")]]
        for target in ("torch", "onnx", "c", "chakra"):
            arguments = "emit", "release/file", "--target", target
            rows.append([f"emit {target}", *cost(folder, target, *arguments)])
    print_table(["command", "time", "peak memory", "output"], rows)


if __name__ == "__main__":
    main()
