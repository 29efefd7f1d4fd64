"""How close a proxy is to its original. The answer is private: it is a further query."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from phalanx.core.errors import InputError
from phalanx.proxy.catalogue import OPERATORS, flops
from phalanx.proxy.costs import Costs
from phalanx.proxy.mechanism import release
from phalanx.proxy.operators import Cell
from phalanx.proxy.privacy import Privacy
from phalanx.proxy.profiles import Profile, class_mix, distance
from phalanx.proxy.program import Program, synthesize
from phalanx.proxy.releases import Release
from phalanx.proxy.timing import alternate_for, clock_for, proxy_step, ratios
from phalanx.proxy.tracing import Step, record
from phalanx.proxy.workload import Workload

EPSILONS = (0.0625, 0.25, 1.0, 4.0, 16.0)
_DRAWS = 3
_GIANT = 20
_SECONDS = 2.0
"""Roughly how long the main comparison runs; the curve takes about as long again."""


class Pair(NamedTuple):
    original: float
    proxy: float

    @property
    def error(self) -> float | None:
        return self.proxy / self.original - 1 if self.original else None


class Point(NamedTuple):
    """Mean absolute errors over trial releases at one epsilon."""

    epsilon: float
    mix_error: float
    flop_error: float
    time_error: float | None


@dataclass(frozen=True)
class Fidelity:
    """Private: a proxy against its original."""

    measures: dict[str, Pair]
    """Seconds, FLOPs, bytes moved, peak bytes and message bytes of one step."""
    noise_floor: float | None
    """The time error of a second copy of the original; `None` if nothing could be run."""
    mix: dict[str, Pair]
    """Each operator class's share of the cost."""
    mix_error: float
    """The share of the work that lies in the wrong class."""
    curve: list[Point]


def check(
    workload: Workload,
    shared: Release,
    epsilons: Sequence[float] = (),
    costs: Costs | None = None,
) -> Fidelity:
    """Compare the release's proxy with the workload, and trial releases at `epsilons` too.

    A workload of fake tensors cannot run; its seconds and the proxy's peak are then modelled.
    """
    program = synthesize(shared)
    with workload.opened(costs) as (step, trace, profile):
        seconds, peak, floor = Pair(profile.seconds, shared.seconds), program.peak_bytes, None
        race = None if trace.device == "meta" else _Race(step, trace.device, workload.steps or 1)
        if race is not None:
            _refuse_a_giant(shared, program, profile)
            proxy = proxy_step(shared, trace.device)
            peak = record(proxy, 1).peak_bytes
            own, (ratio, second) = race.against([proxy, workload.built()], _SECONDS)
            seconds, floor = Pair(own, own * ratio), second - 1
            del proxy
        own_flops, own_elements = _amounts((c, n / trace.steps) for c, n in trace.calls.items())
        curve = [_trial(profile, shared.privacy, epsilon, own_flops, race) for epsilon in epsilons]
    its_flops, its_elements = _release_amounts(shared)
    measures = {
        "seconds": seconds,
        "FLOPs": Pair(own_flops, its_flops),
        "bytes moved": Pair(own_elements * profile.width, its_elements * program.width),
        "peak bytes": Pair(trace.peak_bytes, peak),
    }
    for direction, size in profile.sizes.items():
        if direction != "memory" and size:
            measures[f"{direction} bytes"] = Pair(size, program.message_bytes.get(direction, 0))
    ours, its = class_mix(profile.work), class_mix(shared.work)
    mix = {kind: Pair(ours.get(kind, 0), its.get(kind, 0)) for kind in ours | its}
    ranked = dict(sorted(mix.items(), key=lambda item: item[1], reverse=True))
    return Fidelity(measures, floor, ranked, distance(ours, its), curve)


def _refuse_a_giant(shared: Release, program: Program, profile: Profile) -> None:
    """Running the release of a much larger workload would take all of the time or memory."""
    seconds = sum(
        count * profile.costs.price(*cell)
        for entry in shared.entries
        for cell, count in entry.counts()
    )
    memory = max(_GIANT * profile.sizes["memory"], 2**31)
    if seconds > max(_GIANT * profile.seconds, 10) or program.peak_bytes > memory:
        raise InputError(
            f"the proxy needs about {seconds:.3g} s and {program.peak_bytes / 2**30:.3g} GiB a "
            f"step, over {_GIANT} times this workload's time or memory; is it another's release?"
        )


@dataclass(frozen=True)
class _Race:
    original: Step
    device: str
    burst: int

    def against(self, others: list[Step], seconds: float) -> tuple[float, list[float]]:
        """The original's time, and each other's over it."""
        steps = [self.original, *others]
        timings = alternate_for(steps, seconds, clock_for(self.device), self.burst)
        return float(np.median(timings[:, 0])), ratios(timings)[1:].tolist()


def _trial(
    profile: Profile, like: Privacy, epsilon: float, own_flops: float, race: _Race | None
) -> Point:
    """Seeded releases, which are never shared and so spend nothing."""
    privacy = (like if like.mode == "private" else Privacy()).replace(epsilon=epsilon)
    drawn = [release(profile, privacy, seed=seed) for seed in range(_DRAWS)]
    mix = [distance(class_mix(profile.work), class_mix(each.work)) for each in drawn]
    work = [abs(Pair(own_flops, _release_amounts(each)[0]).error or 0) for each in drawn]
    time_error = None
    if race is not None:
        # One at a time, because each proxy holds as much memory as the original.
        share = _SECONDS / len(EPSILONS) / _DRAWS
        found = [race.against([proxy_step(each, race.device)], share)[1][0] for each in drawn]
        time_error = float(np.mean(np.abs(np.array(found) - 1)))
    return Point(epsilon, float(np.mean(mix)), float(np.mean(work)), time_error)


def _release_amounts(shared: Release) -> tuple[float, float]:
    return _amounts(pair for entry in shared.entries for pair in entry.counts())


def _amounts(counts: Iterable[tuple[Cell, float]]) -> tuple[float, float]:
    """The FLOPs and the elements moved. Stand-ins for overhead and unseen work do not count."""
    amounts = [
        (count * flops(*cell), count * OPERATORS[cell.operator].elements(cell.shape))
        for cell, count in counts
        if cell.operator not in ("dispatch", "unseen")
    ]
    return sum(first for first, _ in amounts), sum(second for _, second in amounts)
