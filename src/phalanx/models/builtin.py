"""The built-in models."""

import math
from itertools import pairwise

from pydantic import PositiveInt
from torch import nn

from phalanx.core.errors import InputError
from phalanx.models.base import Model, check_weights


class Logistic(Model):
    """One linear layer, starting at zero: logistic regression, or softmax for many classes."""

    name = "logistic"

    bias: bool = True
    """Whether to add an intercept. It is never penalised."""

    def build(self, shape: tuple[int, ...], outputs: int) -> nn.Module:
        check_weights(math.prod(shape) * outputs)
        layer = nn.Linear(math.prod(shape), outputs, bias=self.bias)
        for parameter in layer.parameters():
            nn.init.zeros_(parameter)
        return layer

    @property
    def is_linear(self) -> bool:
        return True


class Linear(Logistic):
    """The same layer as `logistic`, with least squares as the default objective."""

    name = "linear"
    default_objective = "squared-error"


class Mlp(Model):
    """Fully connected layers with ReLU between them."""

    name = "mlp"

    hidden: tuple[PositiveInt, ...] = (100,)
    """The width of each hidden layer."""
    bias: bool = True
    """Whether layers have biases."""

    def build(self, shape: tuple[int, ...], outputs: int) -> nn.Module:
        sizes = list(pairwise([math.prod(shape), *self.hidden, outputs]))
        check_weights(sum(map(math.prod, sizes)))
        layers: list[nn.Module] = [nn.Flatten()]
        for before, after in sizes:
            layers += [nn.Linear(before, after, bias=self.bias), nn.ReLU()]
        return nn.Sequential(*layers[:-1])


class Cnn(Model):
    """Convolutions, each with 2x2 max pooling and ReLU, then fully connected layers."""

    name = "cnn"

    channels: tuple[PositiveInt, ...] = (20, 50)
    """The output channels of each convolution."""
    kernel_size: PositiveInt = 5
    """The side of each filter."""
    hidden: tuple[PositiveInt, ...] = (500,)
    """The width of each hidden fully connected layer."""

    def build(self, shape: tuple[int, ...], outputs: int) -> nn.Module:
        depth, height, width = image = _image_shape(shape)
        check_weights(sum(map(math.prod, pairwise([depth, *self.channels]))) * self.kernel_size**2)
        layers: list[nn.Module] = [nn.Flatten(), nn.Unflatten(1, image)]
        for channels in self.channels:
            # Small images are padded, so that they outlast the convolutions.
            padding = self.kernel_size // 2 if min(height, width) < 2 * self.kernel_size else 0
            convolution = nn.Conv2d(depth, channels, self.kernel_size, padding=padding)
            layers += [convolution, nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
            depth = channels
            height, width = ((s + 2 * padding - self.kernel_size + 2) // 2 for s in (height, width))
        head = Mlp(hidden=self.hidden).build((depth, height, width), outputs)
        return nn.Sequential(*layers, *head.children())


def _image_shape(shape: tuple[int, ...]) -> tuple[int, int, int]:
    match shape:
        case (size,) if math.isqrt(size) ** 2 == size:
            return 1, math.isqrt(size), math.isqrt(size)
        case (height, width):
            return 1, height, width
        case (depth, height, width) if width > 4 or depth <= 4:
            return depth, height, width
    raise InputError(
        f"cnn needs images shaped (channels, height, width) or (height, width), or flattened "
        f"squares; these rows have shape {shape}"
    )
