import copy

import numpy as np
import pytest
import torch
from scipy import sparse
from torch import nn
from torch.nn import functional

from phalanx.data.schema import Schema
from phalanx.data.shares import Shares
from phalanx.estimators.clipping import GeneralClipper, LayeredClipper, LinearClipper, clipped
from phalanx.estimators.convolutional import ConvolutionalClipper
from phalanx.estimators.private import clipper_for
from phalanx.models.flat import FlatModel
from phalanx.objectives.losses import CrossEntropy, CustomLoss

CLIP = 1.5
OFFSETS = np.array([0, 7, 7, 12])
"""The second party's sample is empty."""


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTM(4, 3, batch_first=True), nn.Linear(3, 3)

    def forward(self, rows):
        return self.head(self.cell(rows.view(-1, 4, 4))[0][:, -1])


class Mixing(nn.Linear):
    """In a batch, each row's output would depend on all the others."""

    def forward(self, rows):
        return super().forward(rows + rows.mean(dim=0))


def convolutions(activation=nn.ReLU, **options):
    return nn.Sequential(
        nn.Unflatten(1, (1, 4, 4)),
        nn.Conv2d(1, 2, (3, 2), stride=(1, 2), padding=(1, 2), **options),
        activation(),
        nn.Conv2d(2, 4, 2, bias=False),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(4, 3),
    )


MODULES = {
    "linear": (lambda: nn.Linear(16, 3), LinearClipper),
    "no bias": (lambda: nn.Linear(16, 3, bias=False), LinearClipper),
    "mlp": (lambda: nn.Sequential(nn.Linear(16, 5), nn.Tanh(), nn.Linear(5, 3)), LayeredClipper),
    "cnn": (convolutions, ConvolutionalClipper),
    "other cnn": (lambda: convolutions(nn.GELU), GeneralClipper),
}
OTHERS = {
    "lstm": (Recurrent, GeneralClipper),
    "mixing": (lambda: Mixing(16, 3), GeneralClipper),
    "in place": (lambda: convolutions(lambda: nn.ReLU(inplace=True)), GeneralClipper),
    "circular": (lambda: convolutions(padding_mode="circular"), GeneralClipper),
    "tied": (lambda: nn.Sequential(*[nn.Linear(16, 16)] * 2, nn.Linear(16, 3)), GeneralClipper),
}


def problem(name):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    rows = (
        rng.normal(size=(12, 16))
        * (rng.random((12, 16)) < 0.6)
        * np.geomspace(0.05, 3, 12)[:, None]
    )
    return (MODULES | OTHERS)[name][0]().double(), rows, rng.integers(3, size=12)


def clipper(module, rows, labels, objective=None):
    cpu = torch.device("cpu")
    model = FlatModel(copy.deepcopy(module), (16,), torch.float64, cpu)
    shares = Shares(rows, labels, np.array([0]), np.array([12]), cpu)
    schema = Schema(task="classes", shape=(16,), classes=(0, 1, 2))
    oracle = (objective or CrossEntropy()).oracle(model, shares, schema)
    return clipper_for(oracle, CLIP), model.start


def by_autograd(module, rows, labels):
    """`[rows, d]`, from a backward pass for each row."""
    gradients = []
    for row, label in zip(torch.tensor(rows), torch.tensor(labels), strict=True):
        loss = functional.cross_entropy(module(row[None]), label[None])
        gradient = torch.cat([g.flatten() for g in torch.autograd.grad(loss, module.parameters())])
        gradients.append(gradient / max(1, gradient.norm() / CLIP))
    return torch.stack(gradients)


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("name", MODULES)
def test_clipped_sums_match_opacus(name):
    opacus = pytest.importorskip("opacus")
    module, rows, labels = problem(name)
    ours, point = clipper(module, rows, labels)
    assert type(ours) is MODULES[name][1]

    wrapped = opacus.GradSampleModule(module, loss_reduction="sum")
    optimiser = opacus.optimizers.DPOptimizer(
        torch.optim.SGD(module.parameters(), lr=0),
        noise_multiplier=0,
        max_grad_norm=CLIP,
        expected_batch_size=12,
        loss_reduction="sum",
    )
    outputs = wrapped(torch.tensor(rows))
    functional.cross_entropy(outputs, torch.tensor(labels), reduction="sum").backward()
    norms = torch.cat([p.grad_sample.flatten(1) for p in module.parameters()], dim=1).norm(dim=1)
    assert norms.min() < CLIP < norms.max()
    optimiser.step()
    theirs = torch.cat([p.grad.flatten() for p in module.parameters()])
    # Opacus adds 1e-6 to each norm.
    sums = ours.sums(point, np.arange(12), np.array([0, 12]))
    torch.testing.assert_close(sums[0], theirs, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["linear", "mlp", "cnn", *OTHERS])
def test_each_party_sums_its_own_rows_at_its_own_point(name):
    module, rows, labels = problem(name)
    ours, start = clipper(module, sparse.csr_array(rows) if name == "linear" else rows, labels)
    points = torch.stack([start, start, start * 0.5])
    sums = ours.sums(points, np.arange(12), OFFSETS)
    torch.testing.assert_close(sums[0], by_autograd(module, rows[:7], labels[:7]).sum(dim=0))
    assert not sums[1].any()
    nn.utils.vector_to_parameters(points[2], module.parameters())
    torch.testing.assert_close(sums[2], by_autograd(module, rows[7:], labels[7:]).sum(dim=0))
    assert not ours.sums(start, np.arange(0), np.array([0, 0])).any()


def test_a_users_loss_sees_one_row_at_a_time():
    def coupled(outputs, labels):
        return functional.cross_entropy(outputs, labels) * len(outputs)

    module, rows, labels = problem("mlp")
    ours, start = clipper(module, rows, labels, CustomLoss(function=coupled))
    sums = ours.sums(start, np.arange(12), np.array([0, 12]))
    torch.testing.assert_close(sums[0], by_autograd(module, rows, labels).sum(dim=0))


@pytest.mark.parametrize("name", ["linear", "mlp", "cnn", "other cnn"])
@pytest.mark.parametrize("size", [1e-200, 1e150, 1e308, np.inf])
def test_no_row_moves_the_sum_by_more_than_the_clip(name, size):
    module, rows, labels = problem(name)
    rows[0] = size
    ours, start = clipper(module, rows, labels)
    without = ours.sums(start, np.arange(1, 12), np.array([0, 11]))
    # The short second sample is padded with the extreme row.
    sums = ours.sums(start, np.r_[0:12, 1:12], np.array([0, 12, 23]))
    assert (sums[0] - without[0]).norm() <= CLIP * (1 + 1e-9)
    torch.testing.assert_close(sums[1], without[0])


def test_whole_updates_are_clipped_or_dropped():
    vectors = torch.tensor(
        [[3.0, 4], [0.3, 0.4], [0, 0], [torch.nan, 1], [torch.inf, 1], [3e37, 4e37]]
    )
    expected = torch.tensor([[0.6, 0.8], [0.3, 0.4], [0, 0], [0, 0], [0, 0], [0.6, 0.8]])
    torch.testing.assert_close(clipped(vectors, 1.0), expected)
