"""Where a sweep's cells run. This module is light, so that a worker starts before PyTorch does."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, Protocol

Task = dict[str, Any]
"""Plain JSON values."""
Job = Callable[[Task], Task]
"""A top-level function. It returns its failures, and does not raise them."""

_GRACE_SECONDS = 2
_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class Workers(Protocol):
    """Runs jobs. A worker should outlive its task, because it keeps the data that it has read."""

    def map(self, job: Job, tasks: Sequence[Task]) -> Iterator[tuple[int, Task]]:
        """Each task's position and result, as it finishes. `lost` stands in if a worker dies."""

    def close(self) -> None:
        """Stop the workers, busy or not."""


def lost(cause: str) -> Task:
    """The result of a task whose worker died."""
    return {"status": "failed", "message": f"the worker process died: {cause}"}


def local_workers(jobs: int | None, tasks: int) -> Workers:
    """At most one worker for each usable core; spare cores go to the workers as threads."""
    from joblib import cpu_count  # it heeds affinity and container quotas

    cores = cpu_count()
    count = max(min(jobs or cores, tasks), 1)
    return InProcess() if jobs == 1 or tasks <= 1 else Processes(count, max(cores // count, 1))


class InProcess:
    """Runs the tasks here, one after another."""

    def map(self, job: Job, tasks: Sequence[Task]) -> Iterator[tuple[int, Task]]:
        return enumerate(map(job, tasks))

    def close(self) -> None:
        pass


class Processes:
    """Processes on this machine. One that dies costs only its own task, and is replaced."""

    def __init__(self, count: int, threads: int) -> None:
        self._count, self._threads = count, threads
        self._workers: dict[Connection, BaseProcess] = {}

    def map(self, job: Job, tasks: Sequence[Task]) -> Iterator[tuple[int, Task]]:
        waiting = deque(enumerate(tasks))
        busy: dict[Connection, int] = {}
        while waiting or busy:
            while len(self._workers) < self._count:
                self._start()
            for pipe in self._workers:
                if waiting and pipe not in busy:
                    busy[pipe], task = waiting.popleft()
                    with suppress(OSError):  # the next read finds that the worker is dead
                        pipe.send((job, task))
            ready = wait(list(busy))
            for pipe in [pipe for pipe in busy if pipe in ready]:
                yield busy.pop(pipe), self._result(pipe)

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._threads))
        process.start()
        theirs.close()
        self._workers[ours] = process

    def _result(self, pipe: Connection) -> Task:
        try:
            result: Task = pipe.recv()
        except (EOFError, OSError):
            process = self._workers.pop(pipe)
            process.join()
            pipe.close()
            code = process.exitcode or 0
            return lost(f"{signal.strsignal(-code)}" if code < 0 else f"exit status {code}")
        return result

    def close(self) -> None:
        for pipe in self._workers:
            pipe.close()
        for process in self._workers.values():
            # After Ctrl-C a busy worker is writing its checkpoint.
            process.join(_GRACE_SECONDS)
            process.kill()
            process.join()
        self._workers.clear()


def _serve(pipe: Connection, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a run handles it, and the parent does the rest
    threading.Thread(target=_die_with_parent, daemon=True).start()
    os.environ.update(dict.fromkeys(_THREAD_LIMITS, str(threads)))
    if "torch" in sys.modules:  # the user's main script imported it
        sys.modules["torch"].set_num_threads(threads)
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            job, task = pipe.recv()
            pipe.send(job(task))
    sys.stdout.flush()
    os._exit(0)  # unloading PyTorch would take a second


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
