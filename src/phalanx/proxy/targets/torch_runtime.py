"""A synthetic workload that stands in for a private one. It needs only PyTorch.

Each operator takes its operands and returns a function that performs one call. Results are
dropped, and in-place operators leave values as they were, so nothing overflows or vanishes.
"""

import argparse
import json
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Call = Callable[[], object]
aten = torch.ops.aten


def _convolution(kernel: int, stride: int, x: Tensor, weight: Tensor, bias: Tensor) -> Call:
    groups = x.shape[1] // weight.shape[1]
    return partial(functional.conv2d, x, weight, bias, stride, (kernel - 1) // 2, 1, groups)


def _convolution_backward(
    to_input: bool, kernel: int, stride: int, x: Tensor, weight: Tensor, slopes: Tensor
) -> Call:
    geometry = [stride] * 2, [(kernel - 1) // 2] * 2, [1, 1], False, [0, 0]
    rest = x.shape[1] // weight.shape[1], [to_input, True, True]
    return partial(aten.convolution_backward, slopes, x, weight, [len(weight)], *geometry, *rest)


def _leaves(*tensors: Tensor) -> list[Tensor]:
    # `data` has its own version counter, so writes elsewhere in the arena do not upset autograd.
    return [tensor.data.requires_grad_() for tensor in tensors]


def _attention_backward(query: Tensor, key: Tensor, value: Tensor, slopes: Tensor) -> Call:
    leaves = _leaves(query, key, value)
    result = functional.scaled_dot_product_attention(leaves[0], leaves[1], leaves[2])
    return partial(torch.autograd.grad, result, leaves, slopes, retain_graph=True)


def _lstm(x: Tensor, state: Tensor, inner: Tensor, outer: Tensor, bias: Tensor) -> Call:
    weights = _leaves(inner, outer, bias, bias)
    return partial(torch.lstm, x.data, [state.data] * 2, weights, True, 1, 0.0, True, False, False)


def _lstm_backward(*operands: Tensor) -> Call:
    forward: Any = _lstm(*operands[:-1])
    weights = forward.args[2]
    return partial(torch.autograd.grad, forward()[0], weights, operands[-1], retain_graph=True)


def _batch_norm(x: Tensor) -> Call:
    ones = x.new_ones(x.shape[1])
    return partial(aten.native_batch_norm, x, ones, ones, None, None, True, 0.1, 1e-5)


def _batch_norm_backward(x: Tensor, slopes: Tensor) -> Call:
    ones = x.new_ones(x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))
    settings = None, None, ones, ones, True, 1e-5, [True] * 3
    return partial(aten.native_batch_norm_backward, slopes, x, ones, *settings)


def _layer_norm_backward(x: Tensor, slopes: Tensor) -> Call:
    width, weight = x.shape[1:], x[0]
    _, mean, scale = torch.native_layer_norm(x, width, weight, weight, 1e-5)
    rest = mean, scale, weight, weight, [True] * 3
    return partial(aten.native_layer_norm_backward, slopes, x, width, *rest)


_WINDOW = [2, 2], [2, 2], [0, 0]


def _max_pool_backward(x: Tensor) -> Call:
    slopes, indices = aten.max_pool2d_with_indices(x, *_WINDOW, [1, 1], True)
    settings = *_WINDOW, [1, 1], True, indices
    return partial(aten.max_pool2d_with_indices_backward, slopes, x, *settings)


def _mean_pool_backward(x: Tensor) -> Call:
    slopes = aten.avg_pool2d(x, *_WINDOW, True)
    return partial(aten.avg_pool2d_backward, slopes, x, *_WINDOW, True, True, None)


def _indices(x: Tensor) -> Tensor:
    """A random row number for each row of `x`."""
    return torch.randint(len(x), (len(x),), generator=torch.Generator()).to(x.device)


def _bag_backward(x: Tensor) -> Call:
    """Bags of one row."""
    order = torch.arange(len(x), device=x.device)
    bags = _indices(x), order, order, torch.ones_like(order), order[:0]
    return partial(aten._embedding_bag_backward, x, *bags, len(x), False, 0, False, None)


def _strided(x: Tensor) -> Call:
    blocks = math.gcd(len(x), 16)
    return x.view(blocks, -1, x.shape[1]).transpose(0, 1).contiguous if blocks > 1 else x.clone


OPERATORS: dict[str, Callable[..., Call]] = {
    "product-nn": lambda a, b: partial(torch.mm, a, b),
    "product-nt": lambda a, b, bias: partial(torch.addmm, bias, a, b.mT),
    "product-tn": lambda a, b: partial(torch.mm, a.mT, b),
    "batched-nn": lambda a, b: partial(torch.bmm, a, b),
    "batched-nt": lambda a, b: partial(torch.bmm, a, b.mT),
    "batched-tn": lambda a, b: partial(torch.bmm, a.mT, b),
    "convolution": _convolution,
    "pointwise": _convolution,
    "depthwise": _convolution,
    "convolution-backward": partial(_convolution_backward, True),
    "pointwise-backward": partial(_convolution_backward, True),
    "depthwise-backward": partial(_convolution_backward, True),
    "convolution-weights": partial(_convolution_backward, False),
    "attention": lambda q, k, v: partial(functional.scaled_dot_product_attention, q, k, v),
    "attention-backward": _attention_backward,
    "lstm": _lstm,
    "lstm-backward": _lstm_backward,
    "batch-norm": _batch_norm,
    "batch-norm-backward": _batch_norm_backward,
    "layer-norm": lambda x: partial(torch.native_layer_norm, x, x.shape[1:], x[0], x[0], 1e-5),
    "layer-norm-backward": _layer_norm_backward,
    "max-pool": lambda x: partial(torch.max_pool2d, x, 2, ceil_mode=True),
    "max-pool-backward": _max_pool_backward,
    "mean-pool": lambda x: partial(functional.avg_pool2d, x, 2, ceil_mode=True),
    "mean-pool-backward": _mean_pool_backward,
    "softmax": lambda x: partial(torch.softmax, x, 1),
    "softmax-backward": lambda x, y: partial(torch._softmax_backward_data, x, y, 1, x.dtype),
    "gelu": lambda x: partial(functional.gelu, x),
    "gelu-backward": lambda x, y: partial(aten.gelu_backward, x, y),
    "sigmoid": lambda x: x.sigmoid,
    "tanh": lambda x: x.tanh,
    "sqrt": lambda x: x.abs().sqrt,
    "select": lambda x, y: partial(torch.where, x > -1, x, y),
    "bernoulli": lambda x: partial(torch.empty_like(x).bernoulli_, 0.9),
    "normal": lambda x: torch.empty_like(x).normal_,
    "gather": lambda x: partial(x.index_select, 0, _indices(x)),
    "scatter": lambda x, y: partial(x.index_add_, 0, _indices(x), y, alpha=0),
    "embedding-backward": lambda x: partial(
        aten.embedding_dense_backward, x, _indices(x), len(x), -1, False
    ),
    "bag-backward": _bag_backward,
    "strided": _strided,
    "zip": lambda x, y: partial(torch.mul, x, y),
    "copy": lambda x: x.clone,
    "map": lambda x: x.relu,
    "update": lambda x, y: partial(x.add_, y, alpha=0),
    "rescale": lambda x: partial(x.mul_, 1.0),
    "fill": lambda x: partial(torch.zeros_like, x),
    "row-sum": lambda x: partial(x.sum, 1),
    "column-sum": lambda x: partial(x.sum, 0),
    "sort": lambda x: x.sort,
    "small": lambda x, y: partial(torch.mul, x, y),
    "dispatch": lambda x: partial(x.view, -1),
    "generic": lambda x: x.neg,
    "unseen": lambda x, y: partial(x.add_, y, alpha=0),
}
IN_PLACE = ("update", "rescale", "scatter", "unseen")


def _padded(node: dict[str, Any]) -> list[int]:
    """The elements that each operand takes up, in whole cache lines."""
    return [-(-math.prod(shape) // 16) * 16 for shape in node["inputs"]]


class Arena:
    """One block of memory. Operands rotate through it, so that caches miss as the original's do."""

    def __init__(self, elements: int, dtype: torch.dtype, device: str = "cpu") -> None:
        values = torch.empty(4096).uniform_(-0.1, 0.1, generator=torch.Generator())
        self.memory = values.to(device, dtype).repeat(-(-elements // len(values)))
        self.offset = 0

    def calls(self, node: dict[str, Any], most: int) -> Iterator[Call]:
        """An endless supply of the node's calls, over at most `most` sets of operands."""
        sizes, calls = _padded(node), []
        for _ in range(max(min(most, len(self.memory) // sum(sizes)), 1)):
            if self.offset + sum(sizes) > len(self.memory):
                self.offset = 0
            operands = []
            for shape, size in zip(node["inputs"], sizes, strict=True):
                operands.append(self.memory.narrow(0, self.offset, math.prod(shape)).view(shape))
                self.offset += size
            calls.append(OPERATORS[node["operator"]](*node["settings"], *operands))
        return cycle(calls)


def perform(schedule: Sequence[tuple[Iterator[Call], int]]) -> None:
    for calls, repeat in schedule:
        for call in islice(calls, repeat):
            call()


def build(program: dict[str, Any], device: str = "cpu") -> Call:
    """A function that performs one step of the program."""
    arena = partial(Arena, dtype=getattr(torch, program["dtype"]), device=device)
    loops, spare = program["loops"], program["arena_elements"]
    nodes = [(n, min(n["repeat"] * loop["count"], 32)) for loop in loops for n in loop["nodes"]]
    writers = [(node, most) for node, most in nodes if node["operator"] in IN_PLACE]
    readers = [(node, most) for node, most in nodes if node["operator"] not in IN_PLACE]
    # An optimiser updates the same tensors every step, so each core keeps its part of them. A
    # node that wrote into the common arena would move cache lines between cores instead.
    supplies, allowance = {}, spare // 2 // max(len(writers), 1)
    for node, most in writers:
        size = sum(_padded(node))
        own = arena(size * max(min(most, allowance // size), 1))
        supplies[id(node)], spare = own.calls(node, most), spare - len(own.memory)
    common = arena(max([spare, 1, *(sum(_padded(node)) for node, _ in readers)]))
    supplies |= {id(node): common.calls(node, most) for node, most in readers}
    schedule = []
    for loop in loops:
        schedule += [(supplies[id(n)], n["repeat"]) for n in loop["nodes"]] * loop["count"]
    return partial(perform, schedule)


def settle_allocator() -> None:
    """Make glibc keep freed memory, as it does in a process that has trained for a while.

    Freeing a large mapped block raises its thresholds for mapping and trimming. Otherwise page
    faults, which depend on the process's history, can be a quarter of a step.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8)


def main(program: dict[str, Any]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, cuda, cuda:1 and so on")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--steps", type=int, default=10, help="timed steps, after two to warm up")
    options = parser.parse_args()
    if min(options.threads, options.steps) < 1:
        parser.error("--threads and --steps must be at least 1")
    torch.set_num_threads(options.threads)
    settle_allocator()
    step, times = build(program, options.device), []
    for _ in range(2 + options.steps):
        start = time.perf_counter()
        step()
        if options.device != "cpu":
            torch.accelerator.synchronize(options.device)
        times.append(time.perf_counter() - start)
    report = {"step_seconds": statistics.median(times[2:]), "all_seconds": times[2:]}
    print(json.dumps(report | vars(options) | {"message_bytes": program["message_bytes"]}))
