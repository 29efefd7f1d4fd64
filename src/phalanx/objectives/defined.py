"""Minimax and conditional objectives that the user defines, in a subclass."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.func import functional_call

from phalanx.core.errors import InputError
from phalanx.core.parts import Trait
from phalanx.data.schema import Schema, Task
from phalanx.data.shares import Shares
from phalanx.kernels.jit import Array, Indices
from phalanx.models.backprop import Pass
from phalanx.models.flat import FlatModel
from phalanx.objectives.autograd import AutogradOracle
from phalanx.objectives.base import Objective, Space
from phalanx.objectives.batched import SAMPLED_ROWS, streams_of
from phalanx.objectives.oracle import Batch, Oracle
from phalanx.objectives.saddle import Saddle

_PROBED_PARTIES = 16
_PROBED_BATCHES = 4
_POWER_STEPS = 4


class Rows(NamedTuple):
    """One party's batch."""

    inputs: Tensor
    labels: Tensor


class Minimax(Saddle):
    """`min_x max_y mean_i E f(x, y, batch)`. Define `dual`, `value` and, if need be, `project`.

    Labels arrive as they were given; set `task = "classes"` to have them numbered from 0.
    """

    task: ClassVar[Task] = "raw"
    default_method = "fedsgda-m"
    dual_ratio = 2.0

    @abstractmethod
    def dual(self, shape: tuple[int, ...]) -> Tensor:
        """`[e]`: where `y` starts, given the shape of one input row."""

    @abstractmethod
    def value(self, model: nn.Module, dual: Tensor, batch: Rows) -> Tensor:
        """`f` on one party's batch, as a mean or one value per row. `model` holds `x`."""

    def needs(self) -> frozenset[Trait]:
        return frozenset({Trait.DUAL_STEP})

    def space(self, model: FlatModel, schema: Schema) -> Space:
        dual = self.dual(model.shape)
        if not isinstance(dual, Tensor) or dual.ndim != 1 or not len(dual):
            raise InputError(f"{self.label}: dual() must return a tensor with one axis")
        return self.space_with(model, dual.detach())

    def oracle(self, model: FlatModel, shares: Shares, schema: Schema) -> Oracle:
        return MinimaxOracle(model, shares, self)


class Conditional(Objective):
    """`mean_i E_row outer(E_sample inner(x))`. Define `sample`, `inner` and `outer`.

    Labels arrive as they were given; set `task = "classes"` to have them numbered from 0.
    """

    task: ClassVar[Task] = "raw"

    inner_samples: int = Field(10, gt=0, le=100_000)
    """Inner samples for each row. The gradient's bias falls as their inverse."""

    @abstractmethod
    def sample(self, batch: Rows, count: int, generator: torch.Generator) -> Tensor:
        """`[b, count, ...]`: draws for each row of one party's batch, made with `generator`."""

    @abstractmethod
    def inner(self, model: nn.Module, samples: Tensor, batch: Rows) -> Tensor:
        """`[b, count, ...]`: the inner function at each sample."""

    @abstractmethod
    def outer(self, means: Tensor, batch: Rows) -> Tensor:
        """`[b]`: the outer function of each row's `[b, ...]` mean inner value."""

    def oracle(self, model: FlatModel, shares: Shares, schema: Schema) -> Oracle:
        return ConditionalOracle(model, shares, self)


class _Caller(nn.Module):
    """Lets a function see the module itself, with one party's weights swapped in."""

    def __init__(self, module: nn.Module, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.module, self.function = module, function

    def forward(self, *arguments: Tensor) -> Tensor:
        return self.function(self.module, *arguments).mean()


class DefinedOracle(AutogradOracle):
    """Maps the user's code over the parties, or loops over them if it cannot be mapped."""

    def __init__(self, model: FlatModel, shares: Shares, objective: Objective) -> None:
        super().__init__(model, shares, objective)
        self.label = objective.label
        self._caller = _Caller(model.module, self.value)

    @abstractmethod
    def value(self, module: nn.Module, extra: Tensor, inputs: Tensor, labels: Tensor) -> Tensor:
        """One party's value, given its row of `extras`."""

    @abstractmethod
    def extras(self, points: Tensor, rows: Rows, streams: Indices) -> Tensor:
        """`[c, ...]`: what else `value` takes."""

    @cached_property
    def stacks(self) -> bool:
        return not self.model.is_random and self.model.start_buffers is None

    def values(self, points: Tensor, inputs: Tensor, batch: Batch, part: slice) -> Tensor:
        def one(point: Tensor, *arguments: Tensor) -> Any:
            weights = {f"module.{name}": view for name, view in self.model.split(point).items()}
            return functional_call(self._caller, weights, arguments)

        rows = Rows(inputs, self.shares.targets(batch.rows[part]))
        stacked = points, self.extras(points, rows, streams_of(batch)[part]), *rows
        if self.stacks:
            return torch.as_tensor(torch.vmap(one)(*stacked))
        return torch.as_tensor(one(*(array[0] for array in stacked))[None])

    def differentiate(self, points: Tensor, batch: Batch, work: Pass, out: Tensor) -> float:
        try:
            return super().differentiate(points, batch, work, out)
        except Exception as error:
            if not self.stacks:
                raise InputError(f"{self.label} failed: {type(error).__name__}: {error}") from error
        # Such as control flow that depends on the data, or random draws.
        self.stacks = False
        return self.differentiate(points, batch, work, out)

    def smoothness(self, point: Tensor, parties: Indices) -> Array:
        """How fast the gradient of a tiny batch changes near `point`, by power iteration."""
        probed = [
            np.mean([self._lipschitz(point, party, seed) for seed in range(_PROBED_BATCHES)])
            for party in parties[:_PROBED_PARTIES]
        ]
        least = 0.0 if self.model.is_linear else 2.5
        return np.maximum(np.resize(probed, len(parties)), least) + self.penalty.smoothness

    def _lipschitz(self, point: Tensor, party: int, seed: int) -> float:
        batch = self.draw(np.array([party]), 2, seed)
        base, longest = self.assess(point, batch)[1], 0.0
        change = torch.from_numpy(np.random.default_rng(seed).normal(size=len(point))).to(point)
        for _ in range(_POWER_STEPS):
            if not (length := float(change.norm())) > 0:
                break
            change = (self.assess(point + change * (0.1 / length), batch)[1] - base) / 0.1
            longest = max(longest, float(change.norm()))
        return longest


class MinimaxOracle(DefinedOracle):
    def __init__(self, model: FlatModel, shares: Shares, objective: Minimax) -> None:
        super().__init__(model, shares, objective)
        self.objective, self.ascending = objective, slice(model.size, None)

    def value(self, module: nn.Module, extra: Tensor, inputs: Tensor, labels: Tensor) -> Tensor:
        return self.objective.value(module, extra, Rows(inputs, labels))

    def extras(self, points: Tensor, rows: Rows, streams: Indices) -> Tensor:
        return points[:, self.model.size :]

    def smoothness(self, point: Tensor, parties: Indices) -> Array:
        """Doubled, so that the model moves more slowly than the variables that chase it."""
        return super().smoothness(point, parties) * self.objective.dual_ratio


class ConditionalOracle(DefinedOracle):
    evaluated_rows = SAMPLED_ROWS

    def __init__(self, model: FlatModel, shares: Shares, objective: Conditional) -> None:
        super().__init__(model, shares, objective)
        self.objective, self._generator = objective, torch.Generator(model.device)

    def value(self, module: nn.Module, extra: Tensor, inputs: Tensor, labels: Tensor) -> Tensor:
        batch = Rows(inputs, labels)
        inner = self.objective.inner(module, extra, batch)
        _check_axes("inner", inner, extra.shape[:2])
        outer = self.objective.outer(inner.mean(dim=1), batch)
        if outer.numel() not in (1, len(inputs)):
            raise ValueError(f"outer() gave shape {tuple(outer.shape)}, not one value per row")
        return outer

    def extras(self, points: Tensor, rows: Rows, streams: Indices) -> Tensor:
        count, generator = self.objective.inner_samples, self._generator
        samples = [
            self.objective.sample(Rows(inputs, labels), count, generator.manual_seed(stream))
            for inputs, labels, stream in zip(*rows, streams.tolist(), strict=True)
        ]
        _check_axes("sample", samples[0], (rows.inputs.shape[1], count))
        stacked = torch.stack(samples)
        return stacked.to(points) if stacked.is_floating_point() else stacked


def _check_axes(function: str, result: Tensor, wanted: tuple[int, ...]) -> None:
    if result.shape[:2] != wanted:
        raise ValueError(
            f"{function}() gave shape {tuple(result.shape)}; it must start with {tuple(wanted)}, "
            "the rows and their inner samples"
        )
