"""The connection to a Ray cluster, and the workers hired on it."""

import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self
from urllib.parse import urlsplit

from phalanx.core.errors import InputError
from phalanx.core.extras import require

LIVES = 3
"""A piece of work that costs this many workers in a row is itself to blame."""
_CONNECT_SECONDS = 10


class Cluster:
    """A connection to a running Ray cluster. Runs that share one, in turn, share warm workers.

    Args:
        address: `HOST:PORT` of the head node, or `auto` on one of its nodes.
            If this process has already called `ray.init`, that connection is used and left open.
        jobs: The most workers to use. Default: one for each free core, or each free GPU.
    """

    def __init__(self, address: str = "auto", jobs: int | None = None) -> None:
        require("ray", "ray")
        if jobs is not None and jobs < 1:
            raise InputError(f"jobs = {jobs} is not valid: expected at least 1")
        import ray

        self.ray: Any = ray
        self.jobs = jobs
        self.workers: list[Any] = []
        """Actor handles."""
        self._gpus = 0
        self._borrowed = self.ray.is_initialized()
        if not self._borrowed:
            try:
                _check_listening(address)
                self.ray.init(address, logging_level=logging.ERROR)
            except (OSError, ValueError, RuntimeError) as error:
                raise InputError(
                    f"cannot join a Ray cluster at {address!r} ({error}); Phalanx starts none, "
                    "so run `ray start --head` first"
                ) from None

    def gpus_for(self, device: str) -> int:
        """How many GPUs one worker needs; refuses a cluster that could never provide them."""
        if device not in ("cpu", "cuda", "cuda:0"):
            raise InputError(f'Ray gives each worker its own GPU: use "cuda", not "{device}"')
        gpus = int(device != "cpu")
        if gpus and not self.ray.cluster_resources().get("GPU"):
            raise InputError(f'device = "{device}", but the Ray cluster has no GPU')
        return gpus

    def hire(self, kind: type, most: int, device: str) -> int:
        """Have up to `most` actors of class `kind` ready, and say how many."""
        if (gpus := self.gpus_for(device)) != self._gpus:
            self.dismiss()
        self._kind, self._gpus = self.ray.remote(kind), gpus
        free = self.ray.available_resources()
        spare = int(min(free.get(name, 0) for name in ("CPU", "GPU")[: 1 + gpus]))
        if not spare and not self.workers:
            logging.getLogger("phalanx").warning("The Ray cluster is full; waiting for a place.")
        count = max(min(most, self.jobs or most, len(self.workers) + spare), 1)
        self.workers += [self._start(cores=1) for _ in range(len(self.workers), count)]
        return count

    def replace(self, place: int, lost: Any) -> None:
        """Put a new worker in the place of `lost`, unless that has been done."""
        if self.workers[place] is lost:
            logging.getLogger("phalanx").warning("A Ray worker was lost; another takes over.")
            self.ray.kill(lost)
            # Its machine may be gone, so waiting for a free core could be waiting for ever.
            self.workers[place] = self._start(cores=0)

    def _start(self, cores: int) -> Any:
        options = {"num_cpus": cores, "num_gpus": self._gpus, "scheduling_strategy": "SPREAD"}
        return self._kind.options(**options).remote()

    def dismiss(self) -> None:
        """Give the workers' cores back to the cluster."""
        while self.workers:
            self.ray.kill(self.workers.pop())

    def close(self) -> None:
        """Dismiss the workers and disconnect. The cluster keeps running."""
        self.dismiss()
        if not self._borrowed:
            self.ray.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


@contextmanager
def joined(ray: str | Cluster | None, jobs: int | None = None) -> Iterator[Cluster | None]:
    """The cluster at an address, for as long as it is needed; or the caller's own."""
    if isinstance(ray, str):
        with Cluster(ray, jobs) as cluster:
            yield cluster
    else:
        yield ray


def _check_listening(address: str) -> None:
    """Ray would start a cluster for `local` or no address, and retry a dead one for minutes."""
    if address != "auto":
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError("expected HOST:PORT or auto")
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
