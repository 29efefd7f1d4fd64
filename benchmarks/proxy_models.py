"""Random training steps in five families. The cost table is not fitted on any of them."""

import itertools
import random
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

Step = Callable[[], object]
CLASSES = 10


def mlp(rng: random.Random) -> tuple[nn.Module, Tensor]:
    widths = [rng.randint(100, 500) for _ in range(rng.randint(3, 5))]
    activation, dropout = rng.choice([nn.ReLU, nn.GELU, nn.Tanh]), rng.random() < 0.3
    layers = []
    for before, after in itertools.pairwise(widths):
        layers += [nn.Linear(before, after), activation(), *[nn.Dropout(0.1)] * dropout]
    inputs = torch.randn(rng.randint(48, 256), widths[0])
    return nn.Sequential(*layers, nn.Linear(widths[-1], CLASSES)), inputs


def cnn(rng: random.Random) -> tuple[nn.Module, Tensor]:
    """A stem, a strided block, a depthwise-separable block, and sometimes one more."""
    width, kernel = rng.randint(8, 24), rng.choice([3, 5])
    layers = [nn.Conv2d(3, width, kernel, padding=kernel // 2), nn.ReLU()]
    if rng.random() < 0.5:
        layers.append(nn.MaxPool2d(2))
    for block in ["strided", "separable", *rng.choice([[], ["plain"], ["separable"]])]:
        wider = width + rng.randint(4, 24)
        if block == "separable":
            layers += [
                nn.Conv2d(width, width, 3, rng.choice([1, 2]), 1, groups=width),
                nn.Conv2d(width, wider, 1),
            ]
        else:
            layers.append(nn.Conv2d(width, wider, 3, 2 if block == "strided" else 1, 1))
        layers += [nn.BatchNorm2d(wider), nn.ReLU()]
        width = wider
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES)
    side = rng.randint(20, 36)
    return nn.Sequential(*layers, *head), torch.randn(rng.randint(8, 24), 3, side, side)


class Pooled(nn.Module):
    """Classifies the mean of a sequence model's outputs."""

    def __init__(self, body: nn.Module, width: int) -> None:
        super().__init__()
        self.body, self.head = body, nn.Linear(width, CLASSES)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.body(inputs)
        return self.head((outputs[0] if isinstance(outputs, tuple) else outputs).mean(1))


def transformer(rng: random.Random) -> tuple[nn.Module, Tensor]:
    heads = rng.choice([2, 3, 4])
    width = heads * rng.randint(12, 28)
    layer = partial(
        nn.TransformerEncoderLayer,
        width,
        heads,
        width * rng.choice([2, 3, 4]),
        dropout=rng.choice([0.0, 0.0, 0.1]),
        activation=rng.choice(["relu", "gelu"]),
        batch_first=True,
    )
    body = nn.Sequential(*(layer() for _ in range(rng.randint(1, 3))))
    return Pooled(body, width), torch.randn(rng.randint(4, 10), rng.randint(20, 60), width)


def lstm(rng: random.Random) -> tuple[nn.Module, Tensor]:
    features, hidden = rng.randint(20, 100), rng.randint(40, 140)
    body = nn.LSTM(features, hidden, rng.randint(1, 2), batch_first=True)
    return Pooled(body, hidden), torch.randn(rng.randint(8, 32), rng.randint(10, 36), features)


def embedding(rng: random.Random) -> tuple[nn.Module, Tensor]:
    """A recommender that joins its fields' vectors, or a bag of words that averages them."""
    table, width, hidden = rng.randint(3000, 20000), rng.randint(16, 64), rng.randint(50, 200)
    fields = rng.randint(6, 24)
    if rng.random() < 0.6:
        front = [nn.Embedding(table, width), nn.Flatten(), nn.Linear(fields * width, hidden)]
    else:
        front = [nn.EmbeddingBag(table, width), nn.Linear(width, hidden)]
    inputs = torch.randint(table, (rng.randint(64, 256), fields))
    return nn.Sequential(*front, nn.ReLU(), nn.Linear(hidden, CLASSES)), inputs


FAMILIES = {family.__name__: family for family in (mlp, cnn, transformer, lstm, embedding)}


def training(family: str, seed: int, batch: int = 1) -> Step:
    """One step of the family's model number `seed`, under momentum SGD or Adam.

    `batch` multiplies the batch size.
    """
    rng = random.Random(f"{family} {seed}")
    model, inputs = FAMILIES[family](rng)
    inputs = torch.cat([inputs] * batch)
    labels = torch.randint(CLASSES, (len(inputs),))
    kind = rng.choice([partial(torch.optim.SGD, momentum=0.9), torch.optim.Adam])
    # Without decay the moments of unused weights sink to denormals, which time erratically.
    optimiser = kind(model.parameters(), lr=1e-5, weight_decay=0.01)

    def step() -> None:
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimiser.step()

    return step
