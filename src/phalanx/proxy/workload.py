"""A workload: the user's function that builds a step, and the way from there to a profile."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from phalanx.core.errors import InputError
from phalanx.core.settings import Settings
from phalanx.proxy.classify import Named, tensors_in
from phalanx.proxy.costs import Costs
from phalanx.proxy.fakes import Fakes
from phalanx.proxy.mechanism import release
from phalanx.proxy.privacy import Privacy
from phalanx.proxy.profiles import UNSEEN, Profile
from phalanx.proxy.timing import alternate_for, proxy_step, ratios, threads
from phalanx.proxy.tracing import Memory, Step, Trace, attempt, record
from phalanx.proxy.undo import Journal, undone

LARGEST_REAL_BYTES = 2**29
"""A function that allocates more than this is captured with fake tensors, unless told not to."""
_MOSTLY_UNSEEN = 1.5
"""A step that takes this many times as long as its proxy does work that PyTorch does not see."""
_TIMING_SECONDS = 0.5


class _TooLarge(BaseException):
    """Not an `Exception`, so that the user's own handlers let it pass."""


class _Allowance(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.memory = Memory()

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Named | None = None
    ) -> Any:
        if func._opname == "empty" and math.prod(args[0]) > LARGEST_REAL_BYTES:
            raise _TooLarge
        result = func(*args, **(kwargs or {}))
        self.memory.see([t for t in tensors_in(result) if not t.is_meta and not func.is_view], True)
        if self.memory.live > LARGEST_REAL_BYTES:
            raise _TooLarge
        return result


class Workload(Settings):
    """Private: what is to be imitated. Using it changes no model, optimiser or random state.

    >>> import torch
    >>> def build():
    ...     layer, batch = torch.nn.Linear(300, 200), torch.randn(100, 300)
    ...     return lambda: layer(batch).sum().backward()
    >>> profile = Workload(build=build, timed=False).profile()
    >>> [cell.shape for cell in profile.work if cell.operator.startswith("product")]
    [(100, 200, 300), (200, 300, 100)]
    """

    build: Callable[[], Any]
    """Takes no arguments, and returns a function that performs one step."""
    steps: Annotated[int, Field(ge=1, le=100_000)] | None = None
    """How many steps to average, where they differ. Default: 3, or 1 with fake tensors."""
    fake: bool | None = None
    """Use tensors that have shapes and no values. Default: if `build` takes over 512 MiB."""
    timed: bool | None = None
    """Time the step against its proxy, and count the difference as unseen work. Default: if
    the step takes over 1.5 times as long, which means that much of it runs outside PyTorch."""

    def profile(self, costs: Costs | None = None) -> Profile:
        """Capture the step and price it, by default with the reference table."""
        with self.opened(costs) as (_, _, profile):
            return profile

    @contextmanager
    def opened(self, costs: Costs | None = None) -> Iterator[tuple[Step, Trace, Profile]]:
        """A built step with its trace and profile. What running it changes is undone after."""
        with undone() as journal:
            step, trace = self._traced(journal)
            profile = Profile.of(trace, costs or Costs.read())
            if self.timed and trace.device != "cpu":
                raise InputError("only a step that really runs on the CPU can be timed")
            if self.timed is not False and trace.device == "cpu":
                profile = self._with_unseen(step, profile)
            if not (trace.calls or UNSEEN in profile.work or any(trace.message_bytes.values())):
                raise InputError("the step does no work that PyTorch sees")
            yield step, trace, profile

    def built(self) -> Step:
        step: Step = attempt(self.build, "the workload's function")
        if not callable(step):
            raise InputError(
                "the workload's function must return a function that performs one step, "
                f"not {type(step).__name__}"
            )
        return step

    def _traced(self, journal: Journal) -> tuple[Step, Trace]:
        if not self.fake:
            with suppress(_TooLarge), journal:
                with _Allowance() if self.fake is None else nullcontext():
                    step = self.built()
                return step, record(step, self.steps or 3)
        try:
            with Fakes():
                step = self.built()
                return step, replace(record(step, self.steps or 1), device="meta")
        except InputError as error:
            advice = "The tensors were fake and had no values; --no-fake runs the step for real"
            raise InputError(f"{error}. {advice}") from error

    def _with_unseen(self, step: Step, profile: Profile) -> Profile:
        """Put measured time into the profile, before any noise is added.

        The step runs against its own noise-free proxy and against a known amount of the stand-in
        for unseen work, so this machine's speed cancels.
        """
        yardstick = replace(profile, work={UNSEEN: 1e-3}, sizes={})
        proxies = [proxy_step(release(p, Privacy(mode="exact"))) for p in (profile, yardstick)]
        # Processor time leaves out waiting, for a disk or for other processes.
        with threads(1):
            seconds = alternate_for(
                [step, *proxies], _TIMING_SECONDS, time.process_time, self.steps or 1
            )
        _, seen, unit = ratios(seconds)
        if not self.timed and seen * _MOSTLY_UNSEEN > 1:
            return profile
        if seen >= 1:
            return replace(profile, work={cell: s / seen for cell, s in profile.work.items()})
        return replace(profile, work=profile.work | {UNSEEN: 1e-3 * (1 - seen) / unit})
