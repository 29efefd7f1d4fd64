"""Backpropagation for many parties at once, through any module."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from phalanx.core.random import seeded
from phalanx.kernels.bridge import empty
from phalanx.kernels.jit import Indices
from phalanx.models.flat import FlatModel

_SLICE_VALUES = 2_000_000
_FEWEST_MAPPED = 4
_LARGEST_MAPPED = 100_000


@dataclass(slots=True)
class Pass:
    """One forward and backward pass for `k` parties. Engines work on slices of the parties."""

    count: int
    inputs: Callable[[slice], Tensor]
    """`[c, b, ...]` rows for a slice of `c` parties."""
    slopes: Callable[[Tensor, slice], Tensor]
    """Given the slice's `[c, b, ...]` outputs, each party's loss differentiated in them."""
    streams: Indices | None = None
    """`[k]` seeds for dropout. Equal seeds give equal masks; `None` is evaluation mode."""
    buffers: Tensor | None = None
    """`[k, size]`, updated in place."""
    rows: int = 32
    """About how many rows each party has, which sets how many parties run at once."""

    def slices(self, values_per_row: int) -> Iterator[tuple[slice, Tensor]]:
        """The parties in slices of bounded memory, each with its inputs."""
        size = max(_SLICE_VALUES // (self.rows * values_per_row), 1)
        for start in range(0, self.count, size):
            part = slice(start, min(start + size, self.count))
            yield part, self.inputs(part)


class Engine(ABC):
    """A way of computing many parties' gradients. All give the same answer, to rounding."""

    def __init__(self, model: FlatModel) -> None:
        self.model = model

    @abstractmethod
    def gradients(self, points: Tensor, work: Pass, out: Tensor) -> None:
        """Write the gradients at `[d]` or `[k, d]` points into the weights' columns of `out`."""

    def descend(self, points: Tensor, work: Pass, lr: float) -> None:
        """Take one gradient step on the weights of the `[k, d]` points, in place."""
        gradients = empty(points, work.count, self.model.size)
        self.gradients(points, work, gradients)
        points[:, : self.model.size].sub_(gradients, alpha=lr)


class Looped(Engine):
    """Runs the module itself, party by party. This works for every module."""

    def gradients(self, points: Tensor, work: Pass, out: Tensor) -> None:
        model = self.model
        parameters = list(model.parameters.values())
        model.in_mode(work.streams is not None)
        for i in range(work.count):
            if i == 0 or points.ndim == 2:
                model.bind(points if points.ndim == 1 else points[i])
            if work.buffers is not None:
                model.write_buffers(work.buffers[i])
            one = slice(i, i + 1)
            seed = int(work.streams[i]) if model.is_random and work.streams is not None else None
            with torch.enable_grad(), nullcontext() if seed is None else seeded(seed, model.device):
                outputs = model(work.inputs(one)[0])
                slopes = work.slopes(outputs.detach()[None], one)[0]
                pieces = torch.autograd.grad(outputs, parameters, slopes, materialize_grads=True)
            torch.cat([piece.to_dense().flatten() for piece in pieces], out=out[i, : model.size])
            if work.buffers is not None:
                work.buffers[i] = model.read_buffers()


class Mapped(Looped):
    """Runs a small module on many parties at once with `vmap`, sparing the loop's overhead."""

    def gradients(self, points: Tensor, work: Pass, out: Tensor) -> None:
        if work.count < _FEWEST_MAPPED:
            super().gradients(points, work, out)
            return
        model = self.model
        model.in_mode(work.streams is not None)
        for part, inputs in work.slices(math.prod(model.shape) + model.size // work.rows):
            stack = points.expand(len(inputs), -1) if points.ndim == 1 else points[part]
            weights = {k: v.detach().requires_grad_() for k, v in model.split(stack).items()}
            with torch.enable_grad():
                outputs = model.mapped(weights, inputs)
                slopes = work.slopes(outputs.detach(), part)
                pieces = torch.autograd.grad(
                    outputs, list(weights.values()), slopes, materialize_grads=True
                )
            for target, piece in zip(model.split(out[part]).values(), pieces, strict=True):
                target.copy_(piece)


def engine_for(model: FlatModel) -> Engine:
    """The fastest engine that is exact for this model. Timing plays no part, so runs repeat."""
    from phalanx.models.layered import Layered, layers_of  # built on this module

    if (layers := layers_of(model)) is not None:
        return Layered(model, layers)
    small = model.size <= _LARGEST_MAPPED or model.device.type != "cpu"
    return Mapped(model) if small and model.is_mappable else Looped(model)
