"""Public training steps, on which calibration measures what surrounds the calls of a real step."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from phalanx.proxy.tracing import Step


def specimens() -> Iterator[Step]:
    """Ordinary layers, from sizes where overhead rules to sizes where arithmetic does."""
    for width, batch, depth in ((20, 4, 1), (36, 6, 4), (56, 12, 2), (92, 12, 2), (120, 20, 1)):
        for model, inputs in _models(width, batch, depth):
            yield _training(model, inputs, adam=depth == 2)


def _models(width: int, batch: int, depth: int) -> Iterator[tuple[nn.Module, Tensor]]:
    def stack(layers: Callable[[], list[nn.Module]]) -> nn.Sequential:
        return nn.Sequential(*(layer for _ in range(depth) for layer in layers()))

    wide, narrow = 5 * width, width // 3
    yield stack(lambda: [nn.Linear(wide, wide), nn.ReLU()]), torch.randn(9 * batch, wide)
    blocks = stack(lambda: [nn.Conv2d(narrow, narrow, 3, 1, 1), nn.BatchNorm2d(narrow), nn.ReLU()])
    yield nn.Sequential(nn.Conv2d(3, narrow, 3, 2, 1), blocks), torch.randn(batch, 3, 30, 30)
    attend = stack(lambda: [nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0.0)])
    yield attend, torch.randn(24, batch, width)
    yield nn.LSTM(width, width, depth), torch.randn(14, batch, width)
    lookup = nn.Sequential(nn.Embedding(50 * width, width), nn.Linear(width, width))
    yield lookup, torch.randint(50 * width, (batch, 40))


def _training(model: nn.Module, inputs: Tensor, adam: bool) -> Step:
    kind = partial(torch.optim.Adam) if adam else partial(torch.optim.SGD, momentum=0.9)
    optimiser = kind(model.parameters(), lr=1e-5, weight_decay=0.01)

    def step() -> None:
        optimiser.zero_grad()
        outputs = model(inputs)
        (outputs[0] if isinstance(outputs, tuple) else outputs).mean().backward()
        optimiser.step()

    return step
