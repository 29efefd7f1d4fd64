"""A round of Flower's deployment runtime under TLS: an array out to every node and back.

    python -m benchmarks.peer_flower IDENTITIES BYTES ROUNDS NAME...

It prints the seconds of one round. Flower's commands must be on the path. Its polling is as quick
as its settings allow, and the server app polls for itself in place of Flower's 3-second sleep.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

PROJECT = """
[project]
name = "echo"
version = "1.0.0"
dependencies = []

[tool.flwr.app]
publisher = "benchmark"

[tool.flwr.app.components]
serverapp = "echo:server"
clientapp = "echo:client"
"""
APP = """
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

client = ClientApp()
server = ServerApp()


@client.train()
def echo(message, context):
    return Message(message.content, reply_to=message)


@server.main()
def main(grid, context):
    while len(nodes := list(grid.get_node_ids())) < {count}:
        time.sleep(0.5)
    times = []
    for _ in range(1 + {rounds}):
        content = RecordDict({{"arrays": ArrayRecord([np.zeros({size}, np.uint8)])}})
        waiting = set(grid.push_messages([Message(content, node, "train") for node in nodes]))
        while waiting:
            time.sleep(0.05)
            for reply in grid.pull_messages(waiting):
                assert not reply.has_error()
                waiting.discard(reply.metadata.reply_to_message_id)
        times.append(time.perf_counter())
    Path({result!r}).write_text(str((times[-1] - times[0]) / {rounds}))
"""
SETTINGS = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.1",
    "NO_PROXY": "127.0.0.1",
}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def end(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
    process.wait()


def main(identity: Path, size: int, rounds: int, count: int) -> None:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as started:
        home, port, root = Path(folder), free_port(), identity / "authority.pem"
        result, address = home / "seconds", f"127.0.0.1:{port}"
        for name, text in {
            "echo/pyproject.toml": PROJECT,
            "echo/echo.py": APP.format(count=count, rounds=rounds, size=size, result=str(result)),
            ".flwr/config.toml": f'[superlink]\ndefault = "here"\n[superlink.here]\n'
            f'address = "{address}"\nroot-certificates = "{root}"\n',
        }.items():
            (home / name).parent.mkdir(exist_ok=True)
            (home / name).write_text(text)

        def start(*command: object) -> subprocess.Popen[bytes]:
            process = subprocess.Popen(
                list(map(str, command)),
                env=os.environ | SETTINGS | {"HOME": folder},
                cwd=home,
                stdout=sys.stderr,
                start_new_session=True,
            )
            started.callback(end, process)
            return process

        link = start(
            *("flower-superlink", "--host", "127.0.0.1", "--port", port),
            *("--ssl-ca-certfile", root, "--ssl-keyfile", identity / "key.pem"),
            *("--ssl-certfile", identity / "certificate.pem"),
        )
        while link.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.5)
        for _ in range(count):
            start(
                *("flower-supernode", "--superlink", address, "--root-certificates", root),
                *("--host", "127.0.0.1", "--port", free_port()),
            )
        start("flwr", "run", "echo", "here", "--stream").wait()
        print(json.dumps({"deployment": float(result.read_text())}))


if __name__ == "__main__":
    main(Path(sys.argv[1]) / "coordinator", int(sys.argv[2]), int(sys.argv[3]), len(sys.argv[4:]))
