"""Running a user's step without leaving a mark on their model, optimiser or random state.

A step is a closure, which cannot be copied, so its effects are logged and then undone.
"""

import gc
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn
from torch._ops import OpOverload
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._python_dispatch import TorchDispatchMode

from phalanx.proxy.classify import Named, named_arguments, tensors_in

_STATEFUL = (nn.Module, Optimizer, LRScheduler, torch.amp.GradScaler)
_NOTED = (*_STATEFUL, Tensor, random.Random, np.random.RandomState, np.random.Generator)


def storages_in(*values: Any) -> Iterator[UntypedStorage]:
    return (t.untyped_storage() for t in tensors_in(*values) if t.layout == torch.strided)


class Journal(TorchDispatchMode):
    """While active, copies each older tensor before it is first overwritten."""

    def __init__(self, defer: Callable[..., object]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._defer = defer
        self._settled: WeakSet[UntypedStorage] = WeakSet()
        """Storages that have been copied, or that did not exist before."""
        self._companions: dict[int, list[Tensor]] = {}
        """By a parameter's id: what an optimiser may write, even in a step that is not watched."""

    def note(self, thing: Any) -> None:
        """Arrange to put back the Python-level state of `thing`, if it is part of training."""
        kind = type(thing)
        if issubclass(kind, _STATEFUL):
            self._note_container(vars(thing), set())
            for parameter, state in thing.state.items() if issubclass(kind, Optimizer) else ():
                self._companions.setdefault(id(parameter), []).extend(tensors_in(state))
        elif kind in (Tensor, nn.Parameter) and thing.is_leaf and thing.requires_grad:
            self._companions.setdefault(id(thing), []).extend(tensors_in(thing, thing.grad))
            self._defer(setattr, thing, "grad", thing.grad)
            self._defer(setattr, thing, "data", thing.data)
        elif kind is random.Random:
            self._defer(thing.setstate, thing.getstate())
        elif kind is np.random.RandomState:
            self._defer(thing.set_state, thing.get_state(legacy=False))
        elif kind is np.random.Generator:
            self._defer(setattr, thing.bit_generator, "state", thing.bit_generator.state)

    def _note_container(self, container: Any, seen: set[int]) -> None:
        if isinstance(container, dict | list) and id(container) not in seen:
            seen.add(id(container))
            self._defer(_refill, container, container.copy())
            for item in container.values() if isinstance(container, dict) else container:
                self._note_container(item, seen)

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Named | None = None
    ) -> Any:
        named = named_arguments(func, args, kwargs or {})
        for tensor in tensors_in(named):
            self._copy(self._companions.pop(id(tensor), []))
        self._copy([named.get(name) for name in _written(func)])
        if (generator := named.get("generator")) is not None:
            self._defer(generator.set_state, generator.get_state())
        result = func(*args, **(kwargs or {}))
        self._settled.update(set(storages_in(result)) - set(storages_in(named)))
        return result

    def _copy(self, values: list[Any]) -> None:
        for storage in storages_in(values):
            if storage not in self._settled and storage.device.type != "meta":
                self._settled.add(storage)
                self._defer(_restore, storage, storage.clone())


@cache
def _written(function: OpOverload) -> list[str]:
    # Batch norm and the collectives write to arguments without declaring it.
    return [
        argument.name
        for argument in function._schema.arguments
        if argument.is_write or argument.name.startswith("running_") or function.namespace == "c10d"
    ]


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(content)


def _restore(storage: UntypedStorage, content: UntypedStorage) -> None:
    if storage.nbytes() != content.nbytes():
        storage.resize_(content.nbytes())
    storage.copy_(content)


@contextmanager
def undone() -> Iterator[Journal]:
    """On leaving, put back modules, optimisers, schedulers, gradients and random generators.

    Tensor values are put back too, if the steps that wrote them ran inside the journal.
    """
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(devices), ExitStack() as stack:
        journal = Journal(stack.callback)
        things = gc.get_objects()
        kinds = {kind for kind in set(map(type, things)) if issubclass(kind, _NOTED)}
        for thing in things:
            if type(thing) in kinds:
                journal.note(thing)
        del things
        yield journal
