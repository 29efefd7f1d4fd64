"""Running a kernel over spans of columns, on as many threads as PyTorch may use.

Numba's own thread pools are not safe both after a fork and under concurrent callers, so these are
plain Python threads around kernels that release the interpreter lock.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import torch

_Result = TypeVar("_Result")

_SPAN_VALUES = 400_000
"""Less work than this does not pay for waking a thread."""
_MOST_SPANS = 16
_ALIGNMENT = 512


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MOST_SPANS, "phalanx-kernel")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def over_columns(
    function: Callable[..., _Result], rows: int, size: int, *arguments: Any, least: int = 0
) -> list[_Result]:
    """`function(*arguments, start, stop)` for consecutive spans that cover `size` columns.

    The spans depend on the shape alone, so results are the same bits on any number of threads.
    None but the last is narrower than `least`.
    """
    if rows * size < 2 * _SPAN_VALUES:
        return [function(*arguments, 0, size)]
    count = min(rows * size // _SPAN_VALUES, size // max(least, 1), _MOST_SPANS)
    count = max(count - count % 2, 1)
    width = -(-size // (count * _ALIGNMENT)) * _ALIGNMENT
    starts = range(0, size, width)
    waiting, results = iter(starts), dict[int, _Result]()

    def work() -> None:
        for start in waiting:
            results[start] = function(*arguments, start, min(start + width, size))

    helpers = [_pool().submit(work) for _ in range(min(torch.get_num_threads(), count) - 1)]
    work()
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    return [results[start] for start in starts]


def over_rows(
    function: Callable[..., None], size: int, stacks: tuple[Any, ...], *arguments: Any
) -> None:
    """`function(*stacks, *arguments)`, on slices of arrays with a row for each `[size]` vector."""
    values = len(stacks[0]) * size
    if values < 2 * _SPAN_VALUES:
        function(*stacks, *arguments)
        return

    def span(start: int, stop: int) -> None:
        rows = slice(-(-start // size), -(-stop // size))
        function(*(stack[rows] for stack in stacks), *arguments)

    over_columns(span, 1, values)
