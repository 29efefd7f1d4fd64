"""Process-wide matters during a run: threads, signals and the stopwatch."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import torch
from numba.core import event

_SMALL_VALUES = 400_000


@contextmanager
def threads_for(values: int) -> Iterator[None]:
    """Run small problems on one thread: on busy cores, spinning threads cost far more."""
    before = torch.get_num_threads()
    if values < _SMALL_VALUES:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """Turn Ctrl-C and SIGTERM into an event, so that a round can finish. A second one raises."""
    interrupted = threading.Event()

    def handle(number: int, frame: FrameType | None) -> None:
        if interrupted.is_set():
            raise KeyboardInterrupt
        interrupted.set()

    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield interrupted
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


class Stopwatch:
    """Adds up time, less what Numba spends compiling kernels or loading them from its cache."""

    def __init__(self) -> None:
        self.seconds = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            with event.install_listener("numba:compiler_lock", event.TimingListener()) as compiler:
                yield
        finally:
            self.seconds += (
                time.perf_counter() - start - (compiler.duration if compiler.done else 0)
            )
