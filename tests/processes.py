"""Real processes that start at once: they are forked from one that has loaded everything.

The test process itself cannot be forked, because it has threads and open sockets.
"""

import multiprocessing
import os
import signal
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.consortium import until


def _warm_up():
    import phalanx
    import phalanx.cli
    import phalanx.experiment.consortium.disclosure
    import phalanx.experiment.consortium.join
    import phalanx.experiment.consortium.serve
    from tests.problems import classification

    for method in ("byz-vr-marina", "fedavg", "d-psgd"):
        phalanx.train("logistic", classification(), method=method, rounds=3)


def _fork(task, log):
    if pid := os.fork():
        return pid
    status = 1
    try:
        os.chdir(log.parent)
        with log.open("a") as file:
            for stream in (1, 2):
                os.dup2(file.fileno(), stream)
        task()
        status = 0
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


def _status(pid):
    ended, status = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if ended else None


def _command(arguments):
    from phalanx.cli import main

    sys.argv = ["phalanx", *arguments]
    main()


def nursery():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_warm_up)


class Process:
    """Runs a function that can be pickled, or a `phalanx` command given as a list.

    It works in the folder of `log`, and writes its output there.
    """

    def __init__(self, nursery, task, log):
        if isinstance(task, list):
            task = partial(_command, [str(argument) for argument in task])
        self._nursery, self._log, self.status = nursery, log, None
        self.pid = nursery.submit(_fork, task, log).result()

    @property
    def output(self):
        return self._log.read_text() if self._log.exists() else ""

    def ended(self):
        if self.status is None:
            self.status = self._nursery.submit(_status, self.pid).result()
        return self.status is not None

    def wait(self, status=0):
        until(self.ended)
        assert self.status == status, self.output
        return self.output

    def kill(self, number=signal.SIGKILL):
        if not self.ended():
            os.kill(self.pid, number)
