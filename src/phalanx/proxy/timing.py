"""Timing steps against each other on a machine that is doing other things too."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from phalanx.proxy.operators import Floats
from phalanx.proxy.program import synthesize
from phalanx.proxy.releases import Release
from phalanx.proxy.targets import torch_runtime
from phalanx.proxy.targets.torch import program_table
from phalanx.proxy.tracing import Step, attempt

Clock = Callable[[], float]


def proxy_step(release: Release, device: str = "cpu") -> Step:
    """The step that the emitted PyTorch script runs, in this process."""
    return torch_runtime.build(program_table(synthesize(release)), device)


def clock_for(device: str) -> Clock:
    """Wall time; or, on one CPU thread, processor time, which other processes disturb less."""
    if device == "cpu":
        return time.process_time if torch.get_num_threads() == 1 else time.perf_counter

    def read() -> float:
        torch.accelerator.synchronize(device)
        return time.perf_counter()

    return read


def alternate(steps: Sequence[Step], rounds: int, clock: Clock, burst: int = 1) -> Floats:
    """`[rounds, steps]`: mean seconds over bursts, taken in turns so that noise hits all alike.

    An untimed call before each burst takes the caches back from the other steps.
    """
    torch_runtime.settle_allocator()
    seconds = np.empty((rounds, len(steps)))
    for turn in np.ndindex(rounds, len(steps)):
        step = steps[turn[1]]
        attempt(step, "the step")
        start = clock()
        for _ in range(burst):
            attempt(step, "the step")
        seconds[turn] = (clock() - start) / burst
    return seconds


def alternate_for(steps: Sequence[Step], seconds: float, clock: Clock, burst: int = 1) -> Floats:
    """As many rounds as fit in about `seconds`, and from 3 to 25 unless the steps are slow."""
    first = alternate(steps, 1, clock, burst)
    each = first.sum() * (burst + 1)
    rounds = min(max(int(seconds / each), 3 if each < 10 else 1), 25)
    return np.concatenate([first, alternate(steps, rounds - 1, clock, burst)])


def ratios(seconds: Floats) -> Floats:
    """Each step's time over the first's: the median of the ratios within a round."""
    result: Floats = np.median(seconds / seconds[:, :1], axis=0)
    return result


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
