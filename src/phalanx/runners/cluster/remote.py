"""One group of parties as the coordinator sees it: on some worker, and never lost with it."""

import time
from collections.abc import Callable
from typing import Any

from phalanx.core.errors import RunError
from phalanx.kernels.jit import Indices
from phalanx.runners.cluster.connection import LIVES, Cluster
from phalanx.runners.cluster.parcels import pack, unpack
from phalanx.runners.cluster.worker import Assignment, Call, Done, Question

_JOURNAL_SECONDS, _JOURNAL_BYTES = 10, 2**25
_BYTES_A_SECOND = 10**7
"""A large memory is fetched seldom enough to stay under this rate."""


class Remote:
    """Keeps a recent copy of the group's memory, and a journal of all that it was told since.

    Draws are addressed, so a new worker that is told the same reaches the same state. Only
    privacy noise is not, and then the copy is renewed with every reply.
    """

    def __init__(
        self, cluster: Cluster, place: int, name: tuple[str, int], assign: Callable[[], Assignment]
    ) -> None:
        self._cluster, self._place, self._name, self._assign = cluster, place, name, assign
        self.acknowledged: Indices | None = None
        """Goes with the next call, which saves a round trip."""
        self._memory: bytes | None = None
        self._journal: list[bytes] = []
        self._bytes, self._since = 0, time.monotonic()
        self._settle()

    def _settle(self) -> None:
        """Bring the group to life on the worker that now holds its place."""
        self._worker, assignment = self._cluster.workers[self._place], self._assign()
        self._noisy = assignment.noisy
        self._pending = [self._worker.adopt.remote(self._name, pack(assignment), self._memory)]
        self._pending += [self._worker.hear.remote(self._name, told) for told in self._journal]

    def call(self, method: str, *arguments: Any) -> None:
        """Start a method of the group."""
        size = len(self._memory or b"")
        old = time.monotonic() - self._since > _JOURNAL_SECONDS + size / _BYTES_A_SECOND
        keep = self._noisy or old or self._bytes > _JOURNAL_BYTES + size
        acknowledged, self.acknowledged = self.acknowledged, None
        self.tell(Call(method, arguments, acknowledged, keep))

    def tell(self, message: Any) -> None:
        """Send a call, or the answer to the group's question."""
        self._journal.append(parcel := pack(message))
        self._bytes += len(parcel)
        self._pending.append(self._worker.hear.remote(self._name, parcel))

    def listen(self) -> Question | Done | Exception:
        """Wait for what the group says next."""
        said: Question | Done | Exception = unpack(*self._wait())
        self._pending = []
        if isinstance(said, Done) and said.memory is not None:
            self._memory, self._journal = said.memory, []
            self._bytes, self._since = 0, time.monotonic()
        return said

    def _wait(self) -> Any:
        ray = self._cluster.ray
        for _ in range(LIVES):
            try:
                # One at a time, so that a long replay's answers are not all in memory at once.
                while len(self._pending) > 1:
                    ray.get(self._pending.pop(0))
                return ray.get(self._pending[0])
            except ray.exceptions.RayTaskError as error:
                raise RunError(f"a Ray worker could not take its parties: {error.cause}") from error
            except ray.exceptions.RayError as error:
                cause = str(error).strip()
            if self._noisy and len(self._journal) > 1:
                raise RunError(
                    "a Ray worker was lost after its parties had released noisy vectors, which "
                    "cannot be drawn again for free; continue with --resume"
                )
            self._cluster.replace(self._place, self._worker)
            self._settle()
        raise RunError(f"{LIVES} Ray workers in a row were lost: {cause}")
