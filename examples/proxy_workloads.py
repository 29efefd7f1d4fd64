"""Workloads for `phalanx proxy`. Each function builds a model and returns one step of training.

phalanx proxy release examples/proxy_workloads.py:federated_round --out release.json
"""

import torch
from torch import nn

from phalanx import proxy


def federated_round(hidden=300):
    """One party's round: receive the model, take three local steps, send the change."""
    model = nn.Sequential(nn.Linear(784, hidden), nn.ReLU(), nn.Linear(hidden, 10))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    shared = {name: value.clone() for name, value in model.state_dict().items()}
    images, labels = torch.randn(64, 784), torch.randint(10, (64,))

    def step():
        proxy.receive(shared)
        model.load_state_dict(shared)
        for _ in range(3):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimiser.step()
        proxy.send({name: value - shared[name] for name, value in model.state_dict().items()})

    return step


def wider_round():
    """An alternative that the owner may want the vendor to be unsure about."""
    return federated_round(hidden=304)


def billion():
    """A 1.3-billion-parameter language model under AdamW. Phalanx captures it without values."""
    words, width = 32000, 2048
    layers = [
        nn.TransformerEncoderLayer(width, 16, 4 * width, dropout=0.0, batch_first=True)
        for _ in range(24)
    ]
    model = nn.Sequential(nn.Embedding(words, width), *layers, nn.Linear(width, words))
    optimiser = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(words, (4, 1024))

    def step():
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimiser.step()

    return step
