import pickle

import numpy as np
import torch
from scipy import stats

import phalanx
from phalanx.core.random import Key
from tests.problems import classification, weights


def test_a_draw_depends_on_its_address_alone():
    addresses = [(p, r, s) for p in ("batch", "coin") for r in (0, 1, 63, 64, 900) for s in (0, 1)]
    forward, backward = Key.from_seed(1), Key.from_seed(1)
    seeds = [forward.seed(*address) for address in addresses]
    assert seeds == [backward.seed(*address) for address in reversed(addresses)][::-1]
    assert len({*seeds, Key.from_seed(2).seed("batch"), Key.from_system().seed("batch")}) == 22


def test_coins_are_uniform():
    key = Key.from_seed(0)
    assert stats.kstest([key.uniform("coin", r) for r in range(5000)], "uniform").pvalue > 1e-3


def test_the_seed_alone_decides_the_bits_and_global_state_is_left_alone():
    def run(seed):
        settings = {"attack": "alie", "compressor": "rand-k", "rounds": 20, "seed": seed}
        return weights(phalanx.train({"name": "mlp", "hidden": [4]}, classification(), **settings))

    def global_state():
        return torch.get_rng_state().tolist(), pickle.dumps(np.random.get_state())  # noqa: NPY002

    before, first = global_state(), run(0)
    assert global_state() == before
    torch.manual_seed(99)
    assert not torch.equal(run(1), first)
    assert torch.equal(run(0), first)
