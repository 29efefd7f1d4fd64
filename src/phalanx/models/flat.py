"""A module seen as one flat vector of weights, and another of buffers."""

import math
import warnings
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from torch.func import functional_call

from phalanx.core.errors import InputError
from phalanx.core.random import seeded
from phalanx.models.base import copy_of, is_linear

_CHUNK_VALUES = 1_000_000


class FlatModel:
    """Takes over `module`. Its trainable weights are the first `size` coordinates of a point.

    Frozen weights are left out, and tied weights appear once. Buffers, such as batch-norm
    statistics and counters, travel apart from the weights as one float64 vector.
    """

    def __init__(
        self, module: nn.Module, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.module = module.to(device, dtype)
        self.dtype, self.device = dtype, device
        self.is_linear = is_linear(module)
        self.shape = (math.prod(shape),) if self.is_linear else shape
        """The shape in which the module takes one row."""
        self.chunk_rows = min(max(_CHUNK_VALUES // math.prod(shape), 16), 8192)
        """How many rows one pass may take."""
        # Layers that the caller froze in evaluation mode stay so, as when fine-tuning.
        layers = module.modules() if module.training else ()
        self._resting = [layer for layer in layers if not layer.training]
        self.input_dtype, self.output_shape, self.is_random = self._probe()
        self.parameters = {n: p for n, p in module.named_parameters() if p.requires_grad}
        if not self.parameters:
            raise InputError("the model has no trainable weights")
        self.sizes = [parameter.numel() for parameter in self.parameters.values()]
        self.size = sum(self.sizes)
        self.start = torch.cat([p.detach().flatten() for p in self.parameters.values()])

        saved = module.state_dict()
        self._buffer_names = [
            name
            for name, buffer in module.named_buffers()
            if name in saved and buffer.numel() and buffer.isfinite().all()
        ]
        self.start_buffers = self.read_buffers() if self._buffer_names else None

    def in_mode(self, training: bool) -> nn.Module:
        """The module, set to train or to evaluate."""
        self.module.train(training)
        for layer in self._resting:
            layer.training = False
        return self.module

    def _probe(self) -> tuple[torch.dtype, tuple[int, ...], bool]:
        """The type of its rows, the shape of one's output, and whether training is random."""
        owners = [m for m in self.module.modules() if list(m.parameters(recurse=False))]
        looks_up = [isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in owners]
        kinds = [self.dtype, torch.int64] if any(looks_up) else [self.dtype]
        problem = None
        for kind in kinds[::-1] if any(looks_up[:1]) else kinds:
            rows = torch.zeros(2, *self.shape, dtype=kind, device=self.device)
            try:
                with torch.no_grad(), seeded(0, self.device) as generator:
                    outputs = self.module.eval()(rows)
                    before = generator.get_state()
                    copy_of(self.in_mode(True))(rows)
                    is_random = not torch.equal(before, generator.get_state())
            except Exception as error:
                problem = problem or error
                continue
            if not isinstance(outputs, Tensor) or outputs.shape[:1] != (2,):
                raise InputError("the model must return one tensor, with a row for each input row")
            return kind, tuple(outputs.shape[1:]), is_random
        raise InputError(
            f"the model cannot take rows of shape {self.shape}: {problem}"
        ) from problem

    def check_batch_size(self, size: int) -> None:
        """Refuse single-row batches for a model that cannot train on them, as with batch norm."""
        if size == 1 and not self.is_linear:
            row = torch.zeros(1, *self.shape, dtype=self.input_dtype, device=self.device)
            try:
                with torch.no_grad(), seeded(0, self.device):
                    copy_of(self.in_mode(True))(row)
            except Exception as error:
                raise InputError(f"the model needs method.batch_size above 1: {error}") from error

    def __call__(self, rows: Tensor) -> Tensor:
        """`[b, *output_shape]`, even if the module squeezes a single row away."""
        outputs: Tensor = self.module(rows)
        return outputs if len(rows) > 1 else outputs.reshape(1, *self.output_shape)

    def mapped(self, weights: dict[str, Tensor], inputs: Tensor) -> Tensor:
        """The outputs for `[k, b, ...]` inputs, each party under its own `[k, ...]` weights."""
        outputs: Tensor = torch.vmap(partial(functional_call, self.module))(weights, inputs)
        return outputs

    @cached_property
    def is_mappable(self) -> bool:
        """Whether `mapped` works, and beats a loop: convolutions and recurrences do not."""
        slow = nn.modules.conv._ConvNd | nn.RNNBase
        if self.is_random or self.start_buffers is not None:
            return False
        if any(
            isinstance(m, slow) or getattr(m, "sparse", 0) is True for m in self.module.modules()
        ):
            return False
        rows = torch.zeros(2, 2, *self.shape, dtype=self.input_dtype, device=self.device)
        self.in_mode(True)
        try:
            with warnings.catch_warnings(action="error"):
                self.mapped(self.split(self.start.expand(2, -1)), rows)
        except Exception:  # such as control flow that depends on the data
            return False
        return True

    def split(self, points: Tensor) -> dict[str, Tensor]:
        """Views of `[..., d]` points, shaped `[..., *shape]` like the named parameters."""
        pieces = points[..., : self.size].split(self.sizes, dim=-1)
        return {
            name: piece.view((*points.shape[:-1], *parameter.shape))
            for (name, parameter), piece in zip(self.parameters.items(), pieces, strict=True)
        }

    def penalised(self) -> Tensor:
        """`[size]`: 1 for each weight and 0 for each bias."""
        mask = torch.ones_like(self.start)
        for name, view in self.split(mask).items():
            if "bias" in name.rpartition(".")[2]:
                view.zero_()
        return mask

    def bind(self, point: Tensor) -> None:
        """Make the module's parameters views of the `[d]` point."""
        for name, view in self.split(point).items():
            self.parameters[name].data = view

    def read_buffers(self) -> Tensor:
        buffers = map(self.module.get_buffer, self._buffer_names)
        return torch.cat([buffer.detach().flatten().double() for buffer in buffers])

    def write_buffers(self, values: Tensor) -> None:
        buffers = [self.module.get_buffer(name) for name in self._buffer_names]
        for buffer, piece in zip(buffers, values.split([b.numel() for b in buffers]), strict=True):
            whole = piece if buffer.is_floating_point() else piece.round()
            buffer.copy_(whole.view(buffer.shape))

    def export(self, point: Tensor, buffers: Tensor | None) -> nn.Module:
        """An independent module with these weights and buffers, in evaluation mode."""
        self.bind(point)
        if buffers is not None:
            self.write_buffers(buffers)
        return copy_of(self.module).eval()
