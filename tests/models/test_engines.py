import copy

import numpy as np
import pytest
import torch
from torch import nn

from phalanx.models.backprop import Looped, Mapped, Pass, engine_for
from phalanx.models.flat import FlatModel
from phalanx.models.layered import Layered


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.norm, self.head = nn.Linear(6, 6), nn.LayerNorm(6), nn.Linear(6, 3)
        self.unused = nn.Linear(2, 2)

    def forward(self, x):
        return self.head(self.norm(x + self.inner(x).relu()))


class Branching(Residual):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(2, 4, batch_first=True), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.lstm(x.view(-1, 3, 2))[0][:, -1])


def tied():
    layer = nn.Linear(6, 6)
    return nn.Sequential(layer, nn.Tanh(), layer, nn.Linear(6, 3))


def frozen():
    return nn.Sequential(nn.Linear(6, 5).requires_grad_(False), nn.ReLU(), nn.Linear(5, 3))


def stack():
    layers = [nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 4, bias=False), nn.Tanh()]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(4, 3), nn.Sigmoid())


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize(
    ("build", "kind"),
    [
        (lambda: nn.Linear(6, 3), Layered),
        (stack, Layered),
        (Residual, Mapped),
        (tied, Mapped),
        (frozen, Mapped),
        (Branching, Looped),
        (Recurrent, Looped),
    ],
)
def test_every_engine_matches_autograd(build, kind, shared):
    torch.manual_seed(0)
    module = build().double()
    model = FlatModel(copy.deepcopy(module), (6,), torch.float64, torch.device("cpu"))
    engine = engine_for(model)
    assert type(engine) is kind

    points = torch.randn(5, model.size).double()
    points = points[:1].repeat(5, 1) if shared else points
    inputs, directions = torch.randn(5, 7, 6).double(), torch.randn(5, 7, 3).double()
    trained = [p for p in module.parameters() if p.requires_grad]
    expected = []
    for point, rows, direction in zip(points, inputs, directions, strict=True):
        nn.utils.vector_to_parameters(point.clone(), trained)
        loss = (module(rows) * direction).square().sum() / 2
        pieces = torch.autograd.grad(loss, trained, materialize_grads=True)
        expected.append(torch.cat([piece.flatten() for piece in pieces]))
    expected = torch.stack(expected)

    # Claiming many rows makes the engines work in several slices.
    work = Pass(5, inputs.__getitem__, lambda y, part: y * directions[part] ** 2, np.arange(5))
    work.rows = 50_000
    found = torch.full_like(points, torch.nan)
    engine.gradients(points[0] if shared else points, work, found)
    torch.testing.assert_close(found, expected)

    stepped = points.clone()
    engine.descend(stepped, work, 0.1)
    torch.testing.assert_close(stepped, points - 0.1 * expected)
