"""The oracle for objectives that need input gradients, second derivatives or the user's code."""

import math
import sys
from abc import abstractmethod
from contextlib import nullcontext
from functools import cached_property

import torch
from torch import Tensor
from torch.func import functional_call

from phalanx.core.random import seeded
from phalanx.models.backprop import Pass
from phalanx.models.layered import Layered
from phalanx.objectives.batched import BatchOracle
from phalanx.objectives.oracle import Batch


class AutogradOracle(BatchOracle):
    """A subclass gives the values of stacked parties, and autograd does the rest."""

    ascending: slice | None = None
    copies = 1
    """How many versions of the model one party's batch holds at once."""

    @abstractmethod
    def values(self, points: Tensor, inputs: Tensor, batch: Batch, part: slice) -> Tensor:
        """`[c]` values at `[c, d]` points, for a slice of parties and its `[c, b, ...]` inputs."""

    @cached_property
    def stacks(self) -> bool:
        """Whether several parties run at once. If not, each has its own buffers and draws."""
        return isinstance(self.engine, Layered) or self.model.is_mappable

    def differentiate(self, points: Tensor, batch: Batch, work: Pass, out: Tensor) -> float:
        model, total = self.model, 0.0
        model.in_mode(work.streams is not None)
        width = math.prod(model.shape) + self.copies * points.shape[-1] // work.rows
        for part, inputs in work.slices(width if self.stacks else sys.maxsize):
            stack = points.expand(work.count, -1)[part].detach().requires_grad_()
            seed = 0 if work.streams is None else int(work.streams[part.start])
            if work.buffers is not None:
                model.write_buffers(work.buffers[part.start])
            with torch.enable_grad(), nullcontext() if self.stacks else seeded(seed, model.device):
                value = self.values(stack, inputs, batch, part).sum()
                out[part] = torch.autograd.grad(value, stack)[0]
            total += float(value.detach())
            if work.buffers is not None:
                work.buffers[part.start] = model.read_buffers()
        if self.ascending is not None:
            out[:, self.ascending].neg_()
        return total

    def forward(self, points: Tensor, inputs: Tensor) -> Tensor:
        """Outputs for `[c, b, ...]` inputs under `[c, d]` points, differentiable in both."""
        model = self.model
        if isinstance(self.engine, Layered):
            outputs = inputs.flatten(2)
            for layer in self.engine.layers:
                outputs = layer.forward(points, outputs)
            return outputs
        if model.is_mappable:
            return model.mapped(model.split(points), inputs)
        pairs = zip(points, inputs, strict=True)
        return torch.stack([functional_call(model.module, model.split(p), x) for p, x in pairs])
