"""A sweep's cells as tasks on a Ray cluster."""

import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from phalanx.experiment.sweeps.cell import forget_data
from phalanx.experiment.sweeps.workers import Job, Task, lost
from phalanx.report.cells import MANIFEST
from phalanx.runners.cluster.connection import LIVES, Cluster, joined

_MOST_QUEUED = 1000
_GRACE_SECONDS = 5
_served: set[str] = set()


class RayWorkers:
    """Ray reruns a cell whose worker is lost, and the cell goes on from its checkpoint."""

    def __init__(self, ray: str | Cluster, jobs: int | None) -> None:
        self._connection = ExitStack()
        cluster = self._connection.enter_context(joined(ray))
        assert cluster is not None
        cluster.dismiss()  # the workers of an earlier run would hold every core
        self._cluster, self._most = cluster, jobs or cluster.jobs or _MOST_QUEUED
        self._sweep = uuid.uuid4().hex
        self._busy: dict[Any, int] = {}

    def map(self, job: Job, tasks: Sequence[Task]) -> Iterator[tuple[int, Task]]:
        ray, busy = self._cluster.ray, self._busy
        retries = {"max_retries": LIVES - 1, "retry_exceptions": [InterruptedError]}
        perform = ray.remote(num_cpus=1, **retries)(_perform)
        waiting = deque(enumerate(tasks))
        while waiting or busy:
            while waiting and len(busy) < self._most:
                index, task = waiting.popleft()
                gpus = self._cluster.gpus_for(task["table"].get("device", "cpu"))
                busy[perform.options(num_gpus=gpus).remote(job, task, self._sweep)] = index
            [ready], _ = ray.wait(list(busy))
            try:
                result = ray.get(ready)
            except ray.exceptions.RayError as error:
                result = lost(str(error).strip())
            yield busy.pop(ready), result

    def close(self) -> None:
        ray, busy = self._cluster.ray, list(self._busy)
        with self._connection:
            for task in busy:
                ray.cancel(task)  # like Ctrl-C: the run writes its checkpoint
            for task in ray.wait(busy, num_returns=len(busy), timeout=_GRACE_SECONDS)[1]:
                ray.cancel(task, force=True)


def _perform(job: Job, task: Task, sweep: str) -> Task:
    if sweep not in _served:  # files may have changed since this worker last read them
        _served.add(sweep)
        forget_data()
    if "folder" in task and not (out := Path(task["folder"]).parent).joinpath(MANIFEST).exists():
        message = f"a Ray worker cannot see {out}; write to a folder that all the nodes share"
        return {"status": "failed", "message": message}
    try:
        return job(task)
    except KeyboardInterrupt:
        # Unless the sweep itself is stopping, the node is, and the cell should go on elsewhere.
        raise InterruptedError("the run was interrupted") from None
