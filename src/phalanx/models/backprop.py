"""Backpropagation for many parties at once, through any module."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from phalanx.core.random import seeded
from phalanx.kernels.jit import Indices
from phalanx.models.flat import FlatModel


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


class Looped:
    """Runs the module itself, party by party. This works for every module."""

    def __init__(self, model: FlatModel) -> None:
        self.model = model

    def gradients(self, points: Tensor, work: Pass, out: Tensor) -> None:
        """Write the gradients at `[d]` or `[k, d]` points into the weights' columns of `out`."""
        model = self.model
        parameters = list(model.parameters.values())
        model.module.train(work.streams is not None)
        for i in range(work.count):
            if i == 0 or points.ndim == 2:
                model.bind(points if points.ndim == 1 else points[i])
            if work.buffers is not None:
                model.write_buffers(work.buffers[i])
            one = slice(i, i + 1)
            seed = int(work.streams[i]) if model.is_random and work.streams is not None else None
            with torch.enable_grad(), nullcontext() if seed is None else seeded(seed, model.device):
                outputs = model.module(work.inputs(one)[0])
                slopes = work.slopes(outputs.detach()[None], one)[0]
                pieces = torch.autograd.grad(outputs, parameters, slopes, materialize_grads=True)
            torch.cat([piece.flatten() for piece in pieces], out=out[i, : model.size])
            if work.buffers is not None:
                work.buffers[i] = model.read_buffers()

    def descend(self, points: Tensor, work: Pass, lr: float) -> None:
        """Take one gradient step on the weights of the `[k, d]` points, in place."""
        gradients = points.new_empty(work.count, self.model.size)
        self.gradients(points, work, gradients)
        points[:, : self.model.size].sub_(gradients, alpha=lr)


def engine_for(model: FlatModel) -> Looped:
    """The fastest engine that is exact for this model."""
    return Looped(model)
