"""Capture: what a step asks of PyTorch and of the network. A trace is private."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from phalanx.core.errors import InputError, PhalanxError
from phalanx.proxy.classify import Named, classify, named_arguments, tensors_in
from phalanx.proxy.operators import Calls, Cell
from phalanx.proxy.undo import storages_in, undone

Step = Callable[[], object]

_recording: list["Trace"] = []


@dataclass
class Trace:
    """Private: totals over `steps` steps, at true shapes. It holds no tensor values."""

    steps: int
    calls: defaultdict[Cell, float] = field(default_factory=lambda: defaultdict(float))
    dispatches: int = 0
    """Every call into PyTorch, including views."""
    unknown: Counter[tuple[str, int]] = field(default_factory=Counter)
    """The calls that fell into the generic class, by name and elements."""
    message_bytes: Counter[str] = field(default_factory=Counter)
    """By direction: send, receive or collective."""
    peak_bytes: int = 0
    """The most memory that the step's tensors held at once."""
    widths: Counter[int] = field(default_factory=Counter)
    """Floating-point elements written, by their size in bytes."""
    device: str = "cpu"
    """Where the work ran; "meta" if it did not run at all."""


def send(message: Any) -> None:
    """Mark, inside a step, that a party sends tensors (in any container) or a number of bytes."""
    _note_message("send", message)


def receive(message: Any) -> None:
    """Mark, inside a step, that a party receives tensors or a number of bytes."""
    _note_message("receive", message)


def _note_message(direction: str, message: Any) -> None:
    if _recording:
        size = message if isinstance(message, int) else _bytes(message)
        _recording[-1].message_bytes[direction] += size


def _bytes(message: Any) -> int:
    if not isinstance(message, Tensor | dict):
        message = list(message)
    return sum(_stored(tensor) * tensor.element_size() for tensor in tensors_in(message))


def _stored(tensor: Tensor) -> int:
    if tensor.is_sparse:
        return tensor._values().numel()
    return tensor.values().numel() if tensor.is_sparse_csr else tensor.numel()


class Memory:
    """Follows storages from first sight to release. Older ones count as held from the start."""

    def __init__(self) -> None:
        self.live = self.peak = 0
        self._known: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def see(self, values: Any, fresh: bool) -> None:
        for storage in storages_in(values):
            if storage not in self._known:
                self._known.add(storage)
                size = storage.nbytes()
                self.live += size
                self.peak = max(self.peak, self.live) if fresh else self.peak + size
                weakref.finalize(storage, self._free, size).atexit = False

    def _free(self, size: int) -> None:
        self.live -= size


class _Recorder(TorchDispatchMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace, self.memory = trace, Memory()

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Named | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace in ("prim", "profiler"):
            return result
        trace, named = self.trace, named_arguments(func, args, kwargs or {})
        trace.dispatches += 1
        self.memory.see(named, fresh=False)
        self.memory.see(result, fresh=True)
        if "c10d" in func.namespace:
            if not any(word in func._opname for word in ("wait", "barrier", "wrap")):
                names = {"send": "send", "recv_": "receive", "recv_any_source_": "receive"}
                _note_message(names.get(func._opname, "collective"), args[0])
            return result
        work = classify(func, named, result)
        if work is None:
            elements = max(sum(map(_stored, tensors_in(named, result))) // 2, 1)
            trace.unknown[func.name(), elements] += 1
            work = [Calls("generic", (elements,))]
        for operator, shape, times in work:
            trace.calls[Cell(operator, shape)] += times
        for tensor in tensors_in(result) if work else ():
            if tensor.is_floating_point():
                trace.widths[tensor.element_size()] += _stored(tensor)
            if tensor.device.type != "cpu":
                trace.device = str(tensor.device)
        return result


def attempt(action: Callable[[], Any], what: str) -> Any:
    """Run the user's code, and report its failure as bad input."""
    try:
        return action()
    except PhalanxError:
        raise
    except Exception as error:
        raise InputError(f"{what} failed: {type(error).__name__}: {error}") from error


def record(step: Step, steps: int) -> Trace:
    """Trace `steps` steps, after one that creates the optimiser's state. The steps take effect."""
    attempt(step, "the step")
    trace = Trace(steps)
    _recording.append(trace)
    try:
        for _ in range(steps):
            with _Recorder(trace) as recorder:
                attempt(step, "the step")
            trace.peak_bytes = max(trace.peak_bytes, recorder.memory.peak)
    finally:
        _recording.pop()
    return trace


def capture(step: Step, steps: int = 1) -> Trace:
    """Trace a step, and leave its model, optimiser and random state as they were.

    >>> import torch
    >>> layer = torch.nn.Linear(30, 20)
    >>> dict(capture(lambda: layer(torch.empty(5, 30))).calls)
    {Cell(operator='product-nt', shape=(5, 20, 30)): 1.0}
    """
    with undone() as journal, journal:
        return record(step, steps)
