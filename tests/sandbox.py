"""Running a script that starts Ray or Flower, without letting either reach beyond this machine.

Ray asks cloud metadata addresses about its machine unless `~/ray_bootstrap_config.yaml` exists, so
the script gets a private home. Where the system allows it, it also gets a network namespace that
holds only loopback.
"""

import fcntl
import json
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

UNSHARE = ["unshare", "--user", "--map-root-user", "--net"]
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
}


def run_sandboxed(*arguments):
    """Runs Python with `arguments`, and gives what it left in `~/results.json`."""
    command = [sys.executable, *map(str, arguments)]
    if shutil.which("unshare") and subprocess.run([*UNSHARE, "true"]).returncode == 0:
        command = [*UNSHARE, sys.executable, __file__, *command]
    with tempfile.TemporaryDirectory() as home:  # Ray's socket paths must be short
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        private = {"HOME": home, "RAY_TMPDIR": home, "PYTHONPATH": paths}
        subprocess.run(command, env=os.environ | QUIET | private, cwd=home, check=True)
        return json.loads(Path(home, "results.json").read_text())


def leave(results):
    Path.home().joinpath("results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    with socket.socket() as handle:  # SIOCSIFFLAGS: a new namespace's loopback is down
        fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 1))
    os.execv(sys.argv[1], sys.argv[1:])
