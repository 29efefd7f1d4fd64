"""Clipped sums for a plain stack of convolutions and linear layers, in one batched pass."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from phalanx.estimators.clipping import ChunkedClipper, clip_factors, row_squares
from phalanx.models.flat import FlatModel

_ROW_WISE = (nn.ReLU, nn.Tanh, nn.Sigmoid, nn.MaxPool2d, nn.AvgPool2d)


class ConvolutionalClipper(ChunkedClipper):
    """Forms each row's gradient only for the filters, which are few beside a linear layer's."""

    @property
    def row_values(self) -> int:
        return sum(p.numel() for p in self.oracle.model.parameters.values() if p.ndim == 4)

    def clipped_sum(self, point: Tensor, inputs: Tensor, labels: Tensor) -> Tensor:
        layers = self._backward(point, inputs, labels)
        squares = point.new_zeros(len(inputs))
        for index, (layer, seen, slopes) in enumerate(layers):
            if isinstance(layer, nn.Conv2d):
                slopes = slopes.flatten(2)
                filters = (slopes @ _patches(layer, seen)).flatten(1)
                layers[index] = layer, filters, (slopes := slopes.sum(dim=2))
                squares += row_squares(filters) + row_squares(slopes) * (layer.bias is not None)
            else:
                squares += (row_squares(seen) + (layer.bias is not None)) * row_squares(slopes)
        factors, finite = clip_factors(squares, self.clip), bool(squares.isfinite().all())
        pieces = []
        for layer, rows, slopes in layers:
            if not finite:
                rows, slopes = rows.nan_to_num(), slopes.nan_to_num()
            slopes = slopes * factors[:, None]
            pieces.append((factors if isinstance(layer, nn.Conv2d) else slopes.T) @ rows)
            if layer.bias is not None:
                pieces.append(slopes.sum(dim=0))
        return torch.cat([piece.flatten() for piece in pieces])

    def _backward(
        self, point: Tensor, values: Tensor, labels: Tensor
    ) -> list[tuple[nn.Conv2d | nn.Linear, Tensor, Tensor]]:
        """Each layer with weights, its inputs, and the rows' losses' slopes in its outputs."""
        model = self.oracle.model
        assert isinstance(model.module, nn.Sequential)
        model.bind(point)
        layers, inputs, outputs = [], [], []
        with torch.enable_grad():
            for layer in model.module:
                before, values = values, layer(values)
                if isinstance(layer, nn.Conv2d):
                    # Pooling is several times faster in this layout.
                    values = values.contiguous(memory_format=torch.channels_last)
                if isinstance(layer, nn.Conv2d | nn.Linear):
                    layers.append(layer)
                    inputs.append(before.detach())
                    outputs.append(values)
            last = self.oracle.loss.slopes(values.detach()[None], labels[None])[0]
            slopes = torch.autograd.grad(values, outputs, last)
        return list(zip(layers, inputs, slopes, strict=True))


def _patches(layer: nn.Conv2d, images: Tensor) -> Tensor:
    """`[b, positions, filter size]`: what the filters see at each position."""
    above, beside = map(int, layer.padding)
    windows = functional.pad(images, (beside, beside, above, above))
    for axis, size, stride in zip((2, 3), layer.kernel_size, layer.stride, strict=True):
        windows = windows.unfold(axis, size, stride)
    return windows.permute(0, 1, 4, 5, 2, 3).flatten(4).flatten(1, 3).mT


def is_convolutional(model: FlatModel) -> bool:
    """Whether the model holds only layers known to keep rows apart, each with its own weights."""
    module = model.module
    if type(module) is not nn.Sequential or not all(p.requires_grad for p in module.parameters()):
        return False
    if any(m._forward_hooks or m._forward_pre_hooks or m._backward_hooks for m in module.modules()):
        return False
    values = torch.zeros(2, *model.shape, dtype=model.input_dtype, device=model.device)
    for layer in module:
        if not _is_plain(layer, values.ndim):
            return False
        with torch.no_grad():
            values = layer(values)
    return sum(p.numel() for layer in module for p in layer.parameters()) == model.size


def _is_plain(layer: nn.Module, axes: int) -> bool:
    """Whether `layer` is understood here, on inputs with this many axes."""
    if type(layer) is nn.Conv2d:
        usual = (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
        return axes == 4 and usual and not isinstance(layer.padding, str)
    if type(layer) is nn.Linear:
        return axes == 2
    if type(layer) is nn.Flatten:
        return layer.start_dim > 0
    if type(layer) is nn.Unflatten:
        return layer.dim == 1
    return type(layer) in _ROW_WISE and not getattr(layer, "inplace", False)
