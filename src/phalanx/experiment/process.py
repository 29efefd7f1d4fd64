"""Process-wide matters during a run: threads, memory, signals and the stopwatch."""

import ctypes
import platform
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import torch
from numba.core import event

_SMALL_VALUES = 400_000
_MAPPED_BYTES = 2**25
"""From this size on, glibc maps every allocation afresh."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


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
def reusing_memory(size: int) -> Iterator[None]:
    """Keep freed blocks for the next round, if its stacks of `size` bytes are large.

    Faulting a fresh block in costs up to twice as much as the arithmetic on it.
    """
    if size < _MAPPED_BYTES or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        # The default, and the thresholds at which glibc's own adjustment would have settled.
        libc.mallopt(_M_MMAP_MAX, 2**16)
        libc.mallopt(_M_MMAP_THRESHOLD, _MAPPED_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MAPPED_BYTES)
        libc.malloc_trim(0)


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
