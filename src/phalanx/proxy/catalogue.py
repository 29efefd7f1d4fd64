"""The public catalogue: every operator that a proxy may hold, fixed before any workload is seen.

Names, classes and grids are part of the release format. Changing them changes `DIGEST`.
"""

import hashlib
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

from phalanx.proxy.operators import Calls, Cell, Operator, Shape

SERIAL_ELEMENTS = 32768
"""PyTorch runs simple element-wise operators on one thread below this size."""


def _twos(low: int, high: int) -> Shape:
    return tuple(low << power for power in range((high // low).bit_length()))


def _fours(low: int, high: int) -> Shape:
    return _twos(low, high)[::2]


def _times(factor: Any, parts: Sequence[Calls]) -> list[Calls]:
    return [Calls(name, shape, times * factor) for name, shape, times in parts]


def _like(name: str, times: float = 1) -> Callable[..., list[Calls]]:
    return lambda *shape: [Calls(name, shape, times)]


def _products() -> Iterator[Operator]:
    """Plain and batched products. In a layout, t marks an operand that is stored transposed."""
    plain = dict.fromkeys("mnk", _fours(1, 16384))
    batched = {"batch": _fours(4, 1024)} | dict.fromkeys("mnk", _fours(1, 1024))
    yield Operator(
        "product-nn",
        "product",
        plain,
        (128, 256, 256),
        lambda m, n, k: [(m, k), (k, n)],
        lambda m, n, k: m * n,
        flops=lambda m, n, k: 2 * m * n * k,
    )
    layouts: dict[str, Callable[..., list[Shape]]] = {
        "nt": lambda m, n, k: [(m, k), (n, k), (n,)],
        "tn": lambda m, n, k: [(k, m), (k, n)],
    }
    for layout, operands in layouts.items():
        yield Operator(
            f"product-{layout}",
            "product",
            plain,
            (128, 256, 256) if layout == "nt" else (256, 256, 128),
            operands,
            lambda m, n, k: m * n,
            _like("product-nn"),
        )
    layouts = {
        "nn": lambda b, m, n, k: [(b, m, k), (b, k, n)],
        "nt": lambda b, m, n, k: [(b, m, k), (b, n, k)],
        "tn": lambda b, m, n, k: [(b, k, m), (b, k, n)],
    }
    for layout, operands in layouts.items():
        yield Operator(
            f"batched-{layout}",
            "batched-product",
            batched,
            (16, 64, 48, 48),
            operands,
            lambda b, m, n, k: b * m * n,
            lambda b, m, n, k: [Calls("product-nn", (m, n, k), b)],
        )


def padding(kernel: Any) -> Any:
    return (kernel - 1) // 2


def _image(kernel: Any, stride: Any, batch: Any, channels: Any, side: Any) -> Shape:
    """The input from which a convolution makes outputs of `side` by `side`."""
    length = side * stride + kernel - 1 - 2 * padding(kernel)
    return batch, channels, length, length


_SIDES = _twos(2, 128)
_BATCHES = _fours(2, 128)


def _convolution(name: str, kernels: Shape, passes: int, backward: bool) -> Operator:
    """`passes` is 2 if the input gets a gradient as well as the weights."""

    def operands(k: Any, s: Any, b: Any, before: Any, after: Any, side: Any) -> list[Shape]:
        last = (b, after, side, side) if backward else (after,)
        return [_image(k, s, b, before, side), (after, before, k, k), last]

    def result(k: Any, s: Any, b: Any, before: Any, after: Any, side: Any) -> Any:
        gradients = after * before * k * k + (passes - 1) * b * before * (side * s) ** 2
        return gradients if backward else b * after * side * side

    def parts(k: Any, s: Any, b: Any, before: Any, after: Any, side: Any) -> list[Calls]:
        unfold = Calls("copy", (before * k * k * side * side,))
        return _times(b * passes, [unfold, Calls("product-nn", (after, side**2, before * k * k))])

    grid = {"kernel": kernels, "stride": (1, 2), "batch": _BATCHES}
    grid |= {"inputs": (3, *_fours(16, 1024)), "outputs": _fours(16, 1024), "side": _SIDES}
    typical = (1 if kernels == (1,) else 3, 1, 16, 24, 32, 16)
    kind = "convolution-backward" if backward else "convolution"
    return Operator(name, kind, grid, typical, operands, result, parts, settings=2)


def _depthwise(name: str, backward: bool) -> Operator:
    def operands(k: Any, s: Any, b: Any, c: Any, side: Any) -> list[Shape]:
        return [_image(k, s, b, c, side), (c, 1, k, k), (b, c, side, side) if backward else (c,)]

    grid = {"kernel": (3, 7), "stride": (1, 2), "batch": _BATCHES}
    return Operator(
        name,
        name,
        grid | {"channels": _fours(16, 1024), "side": _SIDES},
        (3, 1, 16, 32, 16),
        operands,
        lambda k, s, b, c, side: b * c * (side * s**backward) ** 2,
        lambda k, s, b, c, side: [Calls("zip", (c * side * side,), 2 * b * k * k * (1 + backward))],
        settings=2,
    )


def _attention(name: str, backward: bool) -> Operator:
    def parts(heads: Any, length: Any, width: Any) -> list[Calls]:
        scores = Calls("product-nn", (length, length, width), 1 + backward)
        values = Calls("product-nn", (length, width, length), 1 + 2 * backward)
        return _times(heads, [scores, Calls("sigmoid", (length * length,)), values])

    return Operator(
        name,
        name,
        {"heads": _fours(4, 1024), "length": _fours(16, 4096), "width": _fours(16, 256)},
        (16, 64, 32),
        lambda heads, length, width: [(heads, 1, length, width)] * (3 + backward),
        lambda heads, length, width: heads * length * width * (1 + 2 * backward),
        parts,
    )


def _lstm(name: str, backward: bool) -> Operator:
    def operands(steps: Any, batch: Any, inputs: Any, hidden: Any) -> list[Shape]:
        weights = [(4 * hidden, inputs), (4 * hidden, hidden), (4 * hidden,)]
        slopes = [(steps, batch, hidden)] * backward
        return [(steps, batch, inputs), (1, batch, hidden), *weights, *slopes]

    def parts(steps: Any, batch: Any, inputs: Any, hidden: Any) -> list[Calls]:
        gates = Calls("product-nn", (batch, 4 * hidden, inputs + hidden), 1 + backward)
        return _times(
            steps, [gates, Calls("zip" if backward else "sigmoid", (5 * batch * hidden,))]
        )

    # How well a second core is used changes quickly with the batch and the hidden width.
    grid = {"steps": _fours(4, 1024), "batch": _twos(1, 256)}
    return Operator(
        name,
        name,
        grid | {"inputs": _fours(16, 4096), "hidden": _twos(16, 4096)},
        (16, 16, 64, 64),
        operands,
        lambda steps, batch, inputs, hidden: steps * batch * (inputs if backward else hidden),
        parts,
    )


def _rows(name: str, kind: str, reads: int, *parts: str) -> Operator:
    """An operator over `[rows, width]` tensors. Without `parts` it is basic."""
    reduces = name.endswith("-sum")
    return Operator(
        name,
        kind,
        {"rows": _fours(4, 262144), "width": _fours(1, 16384)},
        (512, 64),
        lambda rows, width: [(rows, width)] * reads,
        lambda rows, width: (rows if name == "row-sum" else width) if reduces else rows * width,
        (lambda rows, width: [_over(part, rows, width) for part in parts]) if parts else None,
        None if parts else lambda rows, width: reduces * rows * width,
    )


def _planes(name: str, kind: str, reads: int, *parts: str) -> Operator:
    """An operator over `[batch, channels, side, side]` tensors."""
    return Operator(
        name,
        kind,
        {"batch": _BATCHES, "channels": _fours(4, 1024), "side": _twos(1, 128)},
        (16, 32, 16),
        lambda batch, channels, side: [(batch, channels, side, side)] * reads,
        lambda batch, channels, side: batch * channels * side * side,
        lambda batch, channels, side: [_over(part, batch * channels, side**2) for part in parts],
    )


def _over(part: str, rows: Any, width: Any) -> Calls:
    return Calls(part, (rows, width) if part in ("row-sum", "gather") else (rows * width,))


def _flat(name: str, kind: str, reads: int, like: str | int, sizes: Shape = ()) -> Operator:
    """An element-wise operator. `like` names a basic one, or gives its own FLOPs an element."""
    sizes = sizes or _fours(65536 if kind == "streaming" else 64, 2**26)
    return Operator(
        name,
        kind,
        {"elements": sizes},
        (min(65536, sizes[-1] // 4 or 1),),
        lambda n: [(n,)] * reads,
        lambda n: n,
        _like(like) if isinstance(like, str) else None,
        None if isinstance(like, str) else lambda n: like * n,
    )


def _operators() -> Iterator[Operator]:
    yield from _products()
    yield _convolution("convolution", (3, 7), 1, backward=False)
    yield _convolution("pointwise", (1,), 1, backward=False)
    yield _convolution("convolution-backward", (3, 7), 2, backward=True)
    yield _convolution("pointwise-backward", (1,), 2, backward=True)
    yield _convolution("convolution-weights", (3, 7), 1, backward=True)
    for suffix, backward in (("", False), ("-backward", True)):
        yield _depthwise(f"depthwise{suffix}", backward)
        yield _attention(f"attention{suffix}", backward)
        yield _lstm(f"lstm{suffix}", backward)
        reads, moments = 1 + backward, ("row-sum", "row-sum", "zip", "zip")
        yield _planes(f"batch-norm{suffix}", "normalisation", reads, *moments)
        yield _rows(f"layer-norm{suffix}", "normalisation", reads, *moments)
        yield _planes(f"max-pool{suffix}", "pooling", 1, "zip")
        yield _planes(f"mean-pool{suffix}", "pooling", 1, "zip")
        yield _rows(
            f"softmax{suffix}", "softmax", reads, "zip" if backward else "sigmoid", "row-sum", "zip"
        )
        yield _flat(f"gelu{suffix}", "activation", reads, "sigmoid")
    yield _flat("sigmoid", "activation", 1, 4)
    yield _flat("tanh", "activation", 1, "sigmoid")
    yield _flat("sqrt", "activation", 1, "zip")
    yield _flat("bernoulli", "random", 1, 1)
    yield _flat("normal", "random", 1, "bernoulli")
    yield _rows("gather", "indexing", 1)
    yield _rows("scatter", "indexing", 2, "gather", "zip")
    yield _rows("embedding-backward", "indexing", 1, "gather", "zip")
    yield _rows("bag-backward", "indexing", 1, "gather", "zip")
    yield _rows("strided", "indexing", 1, "gather")
    yield _flat("zip", "streaming", 2, 1)
    yield _flat("copy", "streaming", 1, 0)
    yield _flat("map", "streaming", 1, "zip")
    yield _flat("update", "streaming", 2, "zip")
    yield _flat("rescale", "streaming", 1, "zip")
    yield _flat("fill", "streaming", 1, "copy")
    yield _flat("select", "activation", 2, "zip")
    yield _rows("row-sum", "reduction", 1)
    yield _rows("column-sum", "reduction", 1, "row-sum")
    yield _rows("sort", "reduction", 1, *["zip"] * 8)
    yield _flat("small", "small", 2, "zip", _fours(16, 16384))
    yield Operator(
        "dispatch",
        "dispatch",
        {"elements": (1,)},
        (1,),
        lambda n: [(1,)],
        lambda n: 0,
        lambda n: [],
    )
    yield _flat("generic", "generic", 1, "copy")
    yield _flat("unseen", "unseen", 2, "zip", (16384,))


OPERATORS = {operator.name: operator for operator in _operators()}
CLASSES = {
    kind: [operator for operator in OPERATORS.values() if operator.kind == kind]
    for kind in sorted({operator.kind for operator in OPERATORS.values()})
}
DIGEST = hashlib.sha256(
    repr(sorted((each.name, each.kind, each.grid) for each in OPERATORS.values())).encode()
).hexdigest()[:16]

FALLBACKS = {
    "convolution": ["convolution"],
    "convolution-backward": ["convolution-backward"],
    "normalisation": ["batch-norm", "batch-norm-backward", "layer-norm", "layer-norm-backward"],
    "pooling": ["max-pool"],
    "activation": ["gelu", "gelu-backward", "sqrt"],
    "random": ["bernoulli"],
    "indexing": ["gather", "embedding-backward", "strided"],
    "streaming": ["zip", "map", "update", "rescale"],
    "reduction": ["row-sum", "column-sum"],
}
"""The operators that stand for a class whose cells are all lost in noise; by default, all."""


def lowered(calls: Calls, native: Container[str]) -> list[Calls]:
    """The same work in a target's `native` operators, which must include the basic ones."""
    parts = OPERATORS[calls.operator].parts
    if parts is None or calls.operator in native:
        return [calls]
    return _times(
        calls.times, [low for part in parts(*calls.shape) for low in lowered(part, native)]
    )


def flops(operator: str, shape: Sequence[Any]) -> Any:
    """The floating-point operations of one call."""
    own = OPERATORS[operator]
    if own.parts is not None:
        return sum(times * flops(name, part) for name, part, times in own.parts(*shape))
    assert own.flops is not None
    return own.flops(*shape)


def effort(cell: Cell) -> int:
    """A rough size of one call that needs no cost table: its FLOPs and elements together."""
    return int(flops(*cell) + OPERATORS[cell.operator].elements(cell.shape))
