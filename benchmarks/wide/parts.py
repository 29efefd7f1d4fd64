"""Every aggregator and compressor."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

import phalanx
from benchmarks.harness import seconds, side_by_side
from benchmarks.wide.jobs import chosen
from phalanx.aggregators import Aggregator
from phalanx.compressors import Compressor

SHAPES = {"5x100": (5, 100), "500x2000": (500, 2000), "15x1000000": (15, 1_000_000)}
_COORDINATE_WISE = ("median", "trimmed-mean", "meamed")


def beside(ours: Callable[[], object], bare: Callable[[], object]) -> str:
    try:
        ours()
    except phalanx.InputError:
        return "refused"
    calls = max(int(0.01 / seconds(ours)), 1)
    timers = {"ours": partial(seconds, ours, calls), "bare": partial(seconds, bare, calls)}
    times = side_by_side(timers, 3)
    return f"{times['ours'] * 1e3:.3g} ({times['ours'] / times['bare']:.1f})"


def _stacks(words: list[str]) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(SHAPES[name], generator=generator) for name in chosen(SHAPES, words)}


def _bare_rule(name: str, vectors: torch.Tensor) -> object:
    """A pass to screen, then a sort of each column or a Gram matrix, and a pass to combine."""
    vectors.sum(dim=1)
    if name in _COORDINATE_WISE:
        return np.sort(vectors.numpy(), axis=0)
    if name != "mean":
        vectors @ vectors.T
    return vectors.mean(dim=0)


def aggregators(words: list[str]) -> Iterator[list[str]]:
    """Milliseconds in `phalanx.aggregate` (and the multiple of its arithmetic)."""
    stacks = _stacks(words)
    yield ["aggregator", *stacks]
    for name in chosen(Aggregator.members(), words):
        yield [
            name,
            *(
                beside(
                    partial(phalanx.aggregate, stack, name, byzantine=max(len(stack) // 5, 1)),
                    partial(_bare_rule, name, stack),
                )
                for stack in stacks.values()
            ),
        ]


def _round_trip(compressor: Compressor, vectors: torch.Tensor) -> object:
    message = compressor.compress(vectors, 0, np.arange(len(vectors)))
    return compressor.decompress(message, vectors.shape[1])


def _bare_round_trip(name: str, vectors: torch.Tensor) -> object:
    """The same in plain PyTorch, with nothing packed."""
    count, kept = len(vectors), -(-vectors.shape[1] // 10)
    if name == "rand-k":
        where = torch.randint(vectors.shape[1], (count, kept))
    elif name == "top-k":
        where = vectors.abs().topk(kept, sorted=False).indices
    else:
        return torch.rand_like(vectors).add_(vectors).floor_()
    return torch.zeros_like(vectors).scatter_(1, where, vectors.gather(1, where))


def compressors(words: list[str]) -> Iterator[list[str]]:
    """Milliseconds to compress and restore (and the multiple of its arithmetic)."""
    stacks = _stacks(words)
    yield ["compressor", *stacks]
    for name in chosen([name for name in Compressor.members() if name != "none"], words):
        ours, bare = partial(_round_trip, Compressor.make(name)), partial(_bare_round_trip, name)
        yield [name, *(beside(partial(ours, v), partial(bare, v)) for v in stacks.values())]
