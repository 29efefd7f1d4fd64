"""From a call that PyTorch dispatched to the catalogue's operators. Only shapes are read."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from phalanx.proxy.catalogue import SERIAL_ELEMENTS
from phalanx.proxy.operators import Calls

Named = dict[str, Any]
Rule = Callable[[str, Named, Tensor], list[Calls]]
"""Takes the operator's name, its arguments by name, and its first result."""

_RULES: dict[str, Rule] = {}
_SHORT_RUN = 256


def tensors_in(*values: Any) -> Iterator[Tensor]:
    """The tensors in any nesting of lists, tuples and dictionaries."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(*value)
        elif isinstance(value, dict):
            yield from tensors_in(*value.values())


def named_arguments(function: OpOverload, args: Sequence[Any], kwargs: Named) -> Named:
    return dict(zip(_argument_names(function), args, strict=False)) | kwargs


@cache
def _argument_names(function: OpOverload) -> list[str]:
    return [argument.name for argument in function._schema.arguments]


def classify(function: OpOverload, named: Named, result: Any) -> list[Calls] | None:
    """The work in a call, beyond dispatching it; `None` if the operator is unknown."""
    name, rule = _rule_for(function)
    outputs = list(tensors_in(result)) or list(tensors_in(named.get("self")))
    if rule is _free or not outputs:
        return None if rule is None and any(True for _ in tensors_in(named)) else []
    if rule is None or any(t.layout != torch.strided or t.is_nested for t in tensors_in(named)):
        return None
    if not name.startswith(("_foreach_", "_fused_adam", "_fused_sgd")):
        return rule(name, named, outputs[0]) if outputs[0].numel() else []
    calls = []
    for index, output in enumerate(outputs):
        one = {
            key: value[index] if isinstance(value, list) and len(value) == len(outputs) else value
            for key, value in named.items()
        }
        calls += rule(name.removeprefix("_foreach_"), one, output) if output.numel() else []
    return calls


@cache
def _rule_for(function: OpOverload) -> tuple[str, Rule | None]:
    name, tags = function._opname, {tag.name for tag in function.tags}
    if function.namespace != "aten":
        return name, None
    if function.is_view or "inplace_view" in tags:
        return name, _free
    if rule := _RULES.get(name.removeprefix("_foreach_").removesuffix("_")):
        return name, _elementwise if rule is _reduction and "pointwise" in tags else rule
    if name.startswith("_scaled_dot_product") and "math" not in name:
        return name, _attention
    if "pointwise" in tags or name.startswith("_foreach_"):
        return name, _elementwise
    return name, _reduction if "reduction" in tags else None


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _first(named: Named) -> Tensor:
    return next(tensors_in(named))


def _rows(operator: str, elements: int, width: int) -> list[Calls]:
    return [Calls(operator, (max(elements // max(width, 1), 1), max(width, 1)))]


def _side(sizes: Sequence[int]) -> tuple[int, float]:
    """The side of the closest square, and how many such squares the sizes hold."""
    side = max(round(math.prod(sizes) ** 0.5), 1)
    return side, math.prod(sizes) / side**2


def _stream(operator: str, elements: int, tensors: int, times: float = 1) -> list[Calls]:
    """`tensors` counts the distinct ones that are read or written."""
    if elements >= SERIAL_ELEMENTS:
        return [Calls(operator, (elements,), times)]
    return [Calls("small", (max(elements * min(tensors, 3) // 3, 1),))]


@_rule("empty empty_like empty_strided new_empty new_empty_strided _unsafe_view resize set")
@_rule("_local_scalar_dense is_same_size sym_size sym_numel sym_stride _assert_async")
@_rule("unsafe_split unsafe_split_with_sizes")
def _free(name: str, named: Named, result: Tensor) -> list[Calls]:
    return []


@_rule("mm addmm bmm baddbmm mv addmv dot")
def _product(name: str, named: Named, result: Tensor) -> list[Calls]:
    left, right = [*tensors_in({k: v for k, v in named.items() if k != "out"})][-2:]
    inner = max(left.shape[-1], 1)
    if right.ndim == 1:
        return [Calls("product-nn", (result.numel(), 1, inner))]
    flipped = [t.stride(-1) != 1 and t.stride(-2) == 1 for t in (left, right)]
    layout = "nn" if flipped[0] == flipped[1] else "tn" if flipped[0] else "nt"
    family = "batched" if left.ndim == 3 else "product"
    return [Calls(f"{family}-{layout}", (*result.shape, inner))]


@_rule("convolution convolution_backward")
def _convolution(name: str, named: Named, result: Tensor) -> list[Calls]:
    weight, groups, backward = named["weight"], named["groups"], "backward" in name
    # A transposed convolution does the work of the one that runs the other way.
    narrow = named["input"] if named["transposed"] else named.get("grad_output", result)
    (side, area), (kernel, taps) = _side(narrow.shape[2:]), _side(weight.shape[2:])
    geometry = kernel, max(_side(named["stride"])[0], 1), narrow.shape[0]
    to_input, to_weights, _ = named.get("output_mask", [True] * 3)
    times, suffix = area * taps, "-backward" * backward
    if groups > 1 and weight.shape[1] == 1:
        times *= (to_input + to_weights) / 2
        return [Calls(f"depthwise{suffix}", (*geometry, weight.shape[0], side), times)]
    shape = (*geometry, weight.shape[1], weight.shape[0] // groups, side)
    if backward and to_input != to_weights:
        return [Calls("convolution-weights", shape, times * groups)]
    family = "pointwise" if kernel == 1 else "convolution"
    return [Calls(family + suffix, shape, times * groups)]


def _attention(name: str, named: Named, result: Tensor) -> list[Calls]:
    *heads, queries, width = named["query"].shape
    length, times = _side((queries, named["key"].shape[-2]))
    operator = "attention" + "-backward" * ("backward" in name)
    return [Calls(operator, (math.prod(heads), length, width), times)]


@_rule("mkldnn_rnn_layer mkldnn_rnn_layer_backward _cudnn_rnn _cudnn_rnn_backward")
def _lstm(name: str, named: Named, result: Tensor) -> list[Calls]:
    operator, hidden = "lstm" + "-backward" * ("backward" in name), named["hidden_size"]
    *sequence, inputs = named["input"].shape
    if name.startswith("mkldnn"):
        return [Calls(operator, (*sequence, inputs, hidden))]
    batch, directions = named["hx"].shape[1], 1 + named["bidirectional"]
    # cuDNN takes all layers at once, and its modes are two plain cells, the LSTM and the GRU.
    times = directions * (1, 1, 4, 3)[named["mode"]] / 4
    widths = [inputs] + [hidden * directions] * (named["num_layers"] - 1)
    steps = max(math.prod(sequence) // batch, 1)
    return [Calls(operator, (steps, batch, width, hidden), times) for width in widths]


def _planes(operator: str, tensor: Tensor, times: float = 1) -> list[Calls]:
    side, area = _side(tensor.shape[2:])
    return [Calls(operator, (*tensor.shape[:2], side), area * times)]


@_rule("native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training")
@_rule("native_batch_norm_backward cudnn_batch_norm cudnn_batch_norm_backward")
def _batch_norm(name: str, named: Named, result: Tensor) -> list[Calls]:
    if "backward" not in name and not named.get("training"):
        return _stream("map", result.numel(), 2)
    return _planes("batch-norm" + "-backward" * ("backward" in name), named["input"])


@_rule("native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward")
@_rule("_fused_rms_norm _fused_rms_norm_backward")
def _layer_norm(name: str, named: Named, result: Tensor) -> list[Calls]:
    elements = named["input"].numel()
    if "group" in name:
        width = elements // (named["N"] * named["group"])
    else:
        width = math.prod(named["normalized_shape"])
    return _rows("layer-norm" + "-backward" * ("backward" in name), elements, width)


@_rule("max_pool2d_with_indices max_pool2d_with_indices_backward avg_pool2d avg_pool2d_backward")
@_rule("max_pool3d_with_indices max_pool3d_with_indices_backward avg_pool3d avg_pool3d_backward")
@_rule("_adaptive_avg_pool2d _adaptive_avg_pool2d_backward adaptive_max_pool2d")
@_rule("adaptive_max_pool2d_backward")
def _pool(name: str, named: Named, result: Tensor) -> list[Calls]:
    image, backward, overlap = named["self"], "backward" in name, 1.0
    if window := named.get("kernel_size"):
        taps = math.prod(window) if len(window) > 1 else window[0] ** 2
        overlap = taps * named.get("grad_output", result).numel() / image.numel()
    if "max" in name:
        return _planes("max-pool" + "-backward" * backward, image, 1 if backward else overlap)
    return _planes("mean-pool" + "-backward" * backward, image, overlap)


@_rule("_softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data")
def _softmax(name: str, named: Named, result: Tensor) -> list[Calls]:
    width = result.shape[named["dim"]] if result.ndim else 1
    calls = _rows("softmax" + "-backward" * ("backward" in name), result.numel(), width)
    # The safe variant then looks for rows that are masked throughout, and clears them.
    return calls + [Calls("select", (result.numel(),), 2)] * (name == "_safe_softmax")


@_rule("embedding index_select index gather take")
def _gather(name: str, named: Named, result: Tensor) -> list[Calls]:
    indices = list(tensors_in(named.get("indices"), named.get("index")))
    masked = any(t.dtype == torch.bool for t in indices)
    rows = result.shape[0] if masked else max(t.numel() for t in indices)
    return _rows("gather", result.numel(), result.numel() // max(rows, 1))


@_rule("_embedding_bag _embedding_bag_forward_only")
def _bag(name: str, named: Named, result: Tensor) -> list[Calls]:
    return [Calls("gather", (max(named["indices"].numel(), 1), result.shape[1]))]


@_rule("embedding_dense_backward _embedding_bag_backward")
def _embedding_backward(name: str, named: Named, result: Tensor) -> list[Calls]:
    rows, width = max(named["indices"].numel(), 1), _first(named).shape[-1]
    calls = [Calls("bag-backward" if "bag" in name else "embedding-backward", (rows, width))]
    # The catalogue's operator clears as many rows as it reads; the rest of the table is extra.
    extra = 0 if named.get("sparse") else (named["num_weights"] - rows) * width
    return calls + (_stream("fill", extra, 1) if extra > 0 else [])


@_rule("index_add index_copy index_put _index_put_impl scatter scatter_add scatter_reduce")
def _scatter(name: str, named: Named, result: Tensor) -> list[Calls]:
    rows = max(t.numel() for t in tensors_in(named.get("indices"), named.get("index")))
    values = max([rows, *(t.numel() for t in tensors_in(named.get("source"), named.get("values")))])
    calls = _rows("scatter", values, values // max(rows, 1))
    return calls if name.endswith("_") else calls + _stream("copy", result.numel(), 2)


@_rule("sum mean amax amin max min var std var_mean norm linalg_vector_norm all any argmax argmin")
@_rule("sort topk median kthvalue")
def _reduction(name: str, named: Named, result: Tensor) -> list[Calls]:
    source = _first(named)
    if name in ("sort", "topk", "median", "kthvalue"):
        whole = not source.ndim or (name == "median" and "dim" not in named)
        width = source.numel() if whole else source.shape[named.get("dim", -1)]
        (calls,) = _rows("sort", source.numel(), width)
        return [calls if name == "sort" else calls._replace(times=0.25)]
    dims = named.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(source.ndim)
    if not source.ndim or any(source.stride(dim) == 1 for dim in dims):
        return _rows("row-sum", source.numel(), source.numel() // result.numel())
    return _rows("column-sum", source.numel(), result.numel())


@_rule("zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full zero fill eye")
@_rule("arange scalar_tensor nll_loss_backward nll_loss2d_backward")
def _fill(name: str, named: Named, result: Tensor) -> list[Calls]:
    return _stream("fill", result.numel(), 1)


@_rule("cat stack constant_pad_nd select_backward slice_backward repeat flip roll tril triu")
@_rule("upsample_nearest1d upsample_nearest2d upsample_nearest3d reflection_pad2d pixel_shuffle")
def _copy(name: str, named: Named, result: Tensor) -> list[Calls]:
    return _stream("copy", result.numel(), 2)


@_rule("bernoulli uniform rand rand_like randint random randperm native_dropout")
@_rule("normal randn randn_like exponential")
def _random(name: str, named: Named, result: Tensor) -> list[Calls]:
    curved = name.startswith(("normal", "randn", "exponential"))
    return [Calls("normal" if curved else "bernoulli", (result.numel(),))]


@_rule("nll_loss_forward nll_loss2d_forward mse_loss binary_cross_entropy_with_logits")
@_rule("binary_cross_entropy")
def _loss(name: str, named: Named, result: Tensor) -> list[Calls]:
    elements = max(named["target"].numel(), 1)
    curves = [Calls("sigmoid", (elements,), 2)] * name.startswith("binary")
    return _stream("zip", elements, 3) + curves


_CURVES = {
    "gelu": "gelu erf erfc mish softplus log_sigmoid_forward",
    "gelu-backward": "gelu_backward mish_backward softplus_backward log_sigmoid_backward",
    "sigmoid": "sigmoid silu silu_backward exp expm1 log log1p log2 elu elu_backward sin cos",
    "tanh": "tanh",
    "sqrt": "sqrt rsqrt",
}
_CURVE_OF = {name: curve for curve, names in _CURVES.items() for name in names.split()}


@_rule("copy _to_copy mse_loss_backward binary_cross_entropy_backward native_dropout_backward")
@_rule("masked_fill hardswish hardswish_backward hardsigmoid hardsigmoid_backward hardtanh")
@_rule("hardtanh_backward leaky_relu leaky_relu_backward _fused_adam _fused_adamw _fused_sgd")
@_rule(" ".join(_CURVE_OF))
def _elementwise(name: str, named: Named, result: Tensor) -> list[Calls]:
    elements, in_place = result.numel(), name.endswith("_")
    inputs = [t for t in tensors_in(named) if t.numel() > 1]
    if curve := _CURVE_OF.get(name.removesuffix("_")):
        return [Calls(curve, (elements,))]
    if any(t.dtype == torch.bool for t in (result, *inputs)):
        return [Calls("select", (elements,))]
    if (run := _common_run(result, inputs)) < min(_SHORT_RUN, elements):
        return _rows("strided", elements, run)
    if name in ("copy_", "clone", "_to_copy"):
        return _stream("copy", elements, 2)
    reads = len({id(t) for t in inputs if t.numel() == elements})
    if in_place:
        return _stream("update" if reads > 1 else "rescale", elements, reads, max(reads + 1, 3) / 3)
    return _stream("zip" if reads > 1 else "map", elements, reads + 1, max(reads + 1, 3) / 3)


def _common_run(result: Tensor, inputs: list[Tensor]) -> int:
    """How many elements in a row every operand supplies in order, or as one repeated value."""
    strides = [
        [0] * (result.ndim - t.ndim)
        + [s * (n > 1) for n, s in zip(t.shape, t.stride(), strict=True)]
        for t in (result, *inputs)
        if t.ndim <= result.ndim
    ]
    dims = sorted((d for d in range(result.ndim) if result.shape[d] > 1), key=result.stride)
    run = 1
    for dim in dims:
        if any(stride[dim] != run * min(stride[dims[0]], 1) for stride in strides):
            break
        run *= result.shape[dim]
    return run
