"""An ONNX graph in float32. Backward operators, which ONNX lacks, become forward ones.

Activations are graph inputs and every result is an output, so that no call folds away. Repeats are
`Loop` nodes and weights are generated, so the file stays small.
"""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from phalanx.proxy.catalogue import padding
from phalanx.proxy.operators import Shape
from phalanx.proxy.program import Node, Program
from phalanx.proxy.targets import Files

_OPSET, _IR_VERSION = 20, 9
_WEIGHTED = ("product-nt", "convolution", "pointwise", "depthwise", "lstm", "layer-norm")
"""All operands of these but the first are weights."""


class _Result(NamedTuple):
    name: str
    start: str
    """An input of the same rank, which stands for the result before a loop's first pass."""
    rank: int


class _Graph:
    """Collects nodes. Calls that read operands of the same shape share them."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.inputs: dict[str, Shape] = {}
        self.constants: list[TensorProto] = []
        self._names = (f"v{number}" for number in count())

    def operands(self, *shapes: Shape) -> list[str]:
        names = [f"in{place}_{'x'.join(map(str, shape))}" for place, shape in enumerate(shapes)]
        self.inputs.update(zip(names, shapes, strict=True))
        return names

    def constant(self, value: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.array(value), next(self._names)))
        return self.constants[-1].name

    def weight(self, shape: Shape) -> str:
        """A tensor that a runtime folds and packs at load time, as it does a model's weights."""
        value = numpy_helper.from_array(np.array([0.01], np.float32))
        return self.add("ConstantOfShape", self.constant(shape), value=value)

    def add(self, kind: str, *inputs: str, skipped: int = 0, **attributes: Any) -> str:
        """Add a node, and name its first output after the `skipped` ones."""
        name = next(self._names)
        self.nodes.append(helper.make_node(kind, inputs, [*[""] * skipped, name], **attributes))
        return name

    def repeated(self, trips: int, fill: Callable[[], list[_Result]]) -> list[_Result]:
        """Run the nodes that `fill` adds `trips` times, and keep their last results."""
        if trips == 1:
            return fill()
        outer, self.nodes = self.nodes, []
        results, trip, going = fill(), next(self._names), next(self._names)
        flags = [
            _value(name, TensorProto.BOOL, []) for name in (going, self.add("Identity", going))
        ]
        carried = [result._replace(name=next(self._names)) for result in results]
        inputs = [_value(trip, TensorProto.INT64, []), flags[0], *_declared(carried)]
        body = helper.make_graph(
            self.nodes, next(self._names), inputs, [flags[1], *_declared(results)]
        )
        final = [result._replace(name=next(self._names)) for result in results]
        starts = [self.constant(trips), "", *(result.start for result in results)]
        self.nodes = [*outer, helper.make_node("Loop", starts, [r.name for r in final], body=body)]
        return final

    def calls(self, node: Node) -> list[_Result]:
        shapes, write = _OPERATORS[node.operator]
        sizes = shapes(*node.shape) if shapes else node.inputs
        operands = self.operands(*sizes[: 1 if node.operator in _WEIGHTED else None])

        def fill() -> list[_Result]:
            weights = map(self.weight, sizes[len(operands) :])
            result = write(self, node.shape, *operands, *weights)
            return [_Result(result, operands[0], len(sizes[0]))]

        return self.repeated(node.repeat, fill)


def _value(name: str, kind: int, shape: Sequence[int | None]) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, kind, shape)


def _declared(results: list[_Result]) -> list[ValueInfoProto]:
    return [_value(result.name, TensorProto.FLOAT, [None] * result.rank) for result in results]


def _plain(kind: str, **attributes: Any) -> Callable[..., str]:
    return lambda graph, shape, *operands: graph.add(kind, *operands, **attributes)


def _convolution(depthwise: bool, graph: _Graph, shape: Shape, *operands: str) -> str:
    groups = shape[3] if depthwise else 1
    strides, pads = [shape[1]] * 2, [padding(shape[0])] * 4
    return graph.add("Conv", *operands, strides=strides, pads=pads, group=groups)


def _attention(graph: _Graph, shape: Shape, query: str, key: str, value: str) -> str:
    return graph.add("MatMul", graph.add("Softmax", graph.add("MatMul", query, key)), value)


def _gather(graph: _Graph, shape: Shape, x: str) -> str:
    rows = graph.add("Range", *map(graph.constant, (0, shape[0] * 7919, 7919)))
    return graph.add("Gather", x, graph.add("Mod", rows, graph.constant(shape[0])))


_POOL = {"kernel_shape": [2, 2], "strides": [2, 2], "auto_pad": "SAME_UPPER"}
_Lowering = tuple[Callable[..., list[Shape]] | None, Callable[..., str]]
_BATCHED: _Lowering = (lambda b, m, n, k: [(b, m, k), (b, k, n)], _plain("MatMul"))
# For each operator: its operands where they differ from the catalogue's, and its nodes.
_OPERATORS: dict[str, _Lowering] = {
    "product-nn": (None, _plain("Gemm")),
    "product-nt": (None, _plain("Gemm", transB=1)),
    "product-tn": (None, _plain("Gemm", transA=1)),
    **dict.fromkeys(("batched-nn", "batched-nt", "batched-tn"), _BATCHED),
    **dict.fromkeys(("convolution", "pointwise"), (None, partial(_convolution, False))),
    "depthwise": (None, partial(_convolution, True)),
    "attention": (lambda h, n, w: [(h, n, w), (h, w, n), (h, n, w)], _attention),
    "lstm": (
        lambda steps, batch, n, h: [(steps, batch, n), (1, 4 * h, n), (1, 4 * h, h)],
        lambda graph, shape, *operands: graph.add(
            "LSTM", *operands, skipped=1, hidden_size=shape[3]
        ),
    ),
    "layer-norm": (lambda rows, width: [(rows, width), (width,)], _plain("LayerNormalization")),
    "max-pool": (None, _plain("MaxPool", **_POOL)),
    "mean-pool": (None, _plain("AveragePool", **_POOL)),
    "softmax": (None, _plain("Softmax")),
    "gelu": (None, _plain("Gelu")),
    "sigmoid": (None, _plain("Sigmoid")),
    "tanh": (None, _plain("Tanh")),
    "map": (None, _plain("Relu")),
    "zip": (None, _plain("Mul")),
    "copy": (None, _plain("Neg")),  # runtimes remove an Identity
    "bernoulli": (None, _plain("RandomUniformLike")),
    "row-sum": (None, lambda graph, shape, x: graph.add("ReduceSum", x, graph.constant([1]))),
    "gather": (None, _gather),
}


def files(program: Program, path: Path) -> Files:
    graph, results = _Graph(), []
    for loop in program.lowered(_OPERATORS):
        # Runtimes merge equal nodes on equal operands, so those become repeats of one.
        repeats = Counter[tuple[str, Shape]]()
        for node in loop.nodes:
            repeats[node.operator, node.shape] += node.repeat
        nodes = [Node(*call, repeat) for call, repeat in repeats.items()]
        results += graph.repeated(loop.count, partial(_body, graph, nodes))
    inputs = [_value(name, TensorProto.FLOAT, shape) for name, shape in graph.inputs.items()]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "proxy", inputs, _declared(results), graph.constants),
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET)],
        producer_name="phalanx",
        doc_string=program.notice,
    )
    helper.set_model_props(model, {"message_bytes": json.dumps(program.message_bytes)})
    return {path: model.SerializeToString()}


def _body(graph: _Graph, nodes: list[Node]) -> list[_Result]:
    return [result for node in nodes for result in graph.calls(node)]
