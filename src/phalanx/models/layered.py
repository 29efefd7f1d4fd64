"""Backpropagation through a plain stack of linear layers, as batched matrix products."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from phalanx.models.backprop import Engine, Pass
from phalanx.models.flat import FlatModel

_FEWEST_IN_PLACE = 8000


class Activation(NamedTuple):
    apply: Callable[[Tensor], Tensor]
    """In place."""
    pull_back: Callable[[Tensor, Tensor], Tensor]
    """The slopes in its input, given the slopes in its output and that output."""


_ACTIVATIONS: dict[type[nn.Module], Activation] = {
    nn.ReLU: Activation(Tensor.relu_, lambda s, y: torch.ops.aten.threshold_backward(s, y, 0)),
    nn.Tanh: Activation(Tensor.tanh_, torch.ops.aten.tanh_backward),
    nn.Sigmoid: Activation(Tensor.sigmoid_, torch.ops.aten.sigmoid_backward),
}


class Layer(NamedTuple):
    """A linear layer, where it lies in a point, and the activation after it."""

    start: int
    outputs: int
    inputs: int
    has_bias: bool
    activation: Activation | None = None

    def weight(self, points: Tensor) -> Tensor:
        """A `[..., outputs, inputs]` view of `[..., d]` points."""
        block = points.narrow(-1, self.start, self.outputs * self.inputs)
        return torch.unflatten(block, -1, (self.outputs, self.inputs))

    def bias(self, points: Tensor) -> Tensor:
        return points.narrow(-1, self.start + self.outputs * self.inputs, self.outputs)

    def forward(self, points: Tensor, inputs: Tensor) -> Tensor:
        outputs = inputs @ self.weight(points).mT
        if self.has_bias:
            outputs += self.bias(points).unsqueeze(-2)
        return outputs if self.activation is None else self.activation.apply(outputs)

    def descend(self, points: Tensor, inputs: Tensor, slopes: Tensor, lr: float = 1.0) -> None:
        """Step the layer in `[c, d]` points, given its inputs and the slopes in its outputs."""
        # In place, PyTorch makes a call for each party, which only a large layer repays.
        if self.inputs * self.outputs < _FEWEST_IN_PLACE:
            self.weight(points).sub_(slopes.mT @ inputs, alpha=lr)
        else:
            self.weight(points).baddbmm_(slopes.mT, inputs, alpha=-lr)
        if self.has_bias:
            self.bias(points).sub_(slopes.sum(dim=1), alpha=lr)


class Layered(Engine):
    """Needs no autograd graph, and takes a step without ever storing the gradient."""

    def __init__(self, model: FlatModel, layers: list[Layer]) -> None:
        super().__init__(model)
        self.layers = layers

    def sweep(self, points: Tensor, work: Pass) -> Iterator[tuple[slice, Layer, Tensor, Tensor]]:
        """For each slice of parties, last layer first: its `[c, b, inputs]` inputs and the
        `[c, b, outputs]` slopes in its outputs. The caller may then change that layer's weights."""
        width = self.layers[0].inputs + sum(layer.outputs for layer in self.layers)
        for part, inputs in work.slices(width):
            weights = points if points.ndim == 1 else points[part]
            values = [inputs.flatten(2)]
            for layer in self.layers:
                values.append(layer.forward(weights, values[-1]))
            slopes = work.slopes(values[-1], part)
            for index, layer in reversed(list(enumerate(self.layers))):
                if layer.activation is not None:
                    slopes = layer.activation.pull_back(slopes, values[index + 1])
                below = slopes @ layer.weight(weights) if index else slopes
                yield part, layer, values[index], slopes
                slopes = below

    def gradients(self, points: Tensor, work: Pass, out: Tensor) -> None:
        for part, layer, inputs, slopes in self.sweep(points, work):
            target = out[part]
            layer.weight(target).baddbmm_(slopes.mT, inputs, beta=0)
            if layer.has_bias:
                layer.bias(target).copy_(slopes.sum(dim=1))

    def descend(self, points: Tensor, work: Pass, lr: float) -> None:
        for part, layer, inputs, slopes in self.sweep(points, work):
            layer.descend(points[part], inputs, slopes, lr)


def layers_of(model: FlatModel) -> list[Layer] | None:
    """The model's layers, if it is no more than linear layers and simple activations."""
    module = model.module
    if any(m._forward_hooks or m._forward_pre_hooks or m._backward_hooks for m in module.modules()):
        return None
    layers: list[Layer] = []
    start, flat = 0, len(model.shape) == 1
    for child in module if type(module) is nn.Sequential else [module]:
        if type(child) is nn.Flatten and (child.start_dim, child.end_dim) == (1, -1):
            flat = True
        elif type(child) is nn.Linear and flat:
            layers.append(
                Layer(start, child.out_features, child.in_features, child.bias is not None)
            )
            start += sum(math.prod(parameter.shape) for parameter in child.parameters())
        elif type(child) in _ACTIVATIONS and layers and layers[-1].activation is None:
            layers[-1] = layers[-1]._replace(activation=_ACTIVATIONS[type(child)])
        else:
            return None
    # Frozen or tied weights make the point shorter than the layers.
    return layers if start == model.size else None
