"""Small training steps for the proxy compiler's tests."""

import itertools

import torch
from torch import nn

from phalanx.proxy.costs import Costs
from phalanx.proxy.profiles import Profile
from phalanx.proxy.tracing import record


def training(model, inputs, optimiser=None):
    optimiser = optimiser or torch.optim.SGD(model.parameters(), lr=0.01)

    def step():
        optimiser.zero_grad()
        outputs = model(inputs)
        loss = (outputs[0] if isinstance(outputs, tuple) else outputs).square().mean()
        loss.backward()
        optimiser.step()
        return loss.item()

    return step


def mlp(*widths, batch=100):
    pairs = itertools.pairwise(widths)
    layers = [layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU())]
    return training(nn.Sequential(*layers), torch.randn(batch, widths[0]))


def profile_of(step):
    return Profile.of(record(step, 1), Costs.read())
