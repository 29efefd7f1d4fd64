"""Short vectors that kernels keep in registers.

Numba vectorises simple loops, but neither a sorting network nor a blocked matrix product. These
intrinsics give kernels LLVM's portable vector type. Lanes support `+`, `-` and `*`, with each other
or with a number on the right. Arrays must be two-dimensional with contiguous rows.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

BLOCK_BYTES = 256
"""A block is several registers wide, which hides the latency of each."""
REGISTER_BYTES = 32
LINE_BYTES = 64

Lanes = Any
_FLAGS = ("contract",)


class _LanesType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Lanes({dtype}, {count})")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _LanesType) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.count))


def _lanes_of(array: Any, width: int) -> _LanesType:
    return _LanesType(array.dtype, width * 8 // array.dtype.bitwidth)


def _locate(context: Any, builder: Any, signature: Any, arguments: Any) -> tuple[Any, Any]:
    """The address of `array[row, column]`, and how many bytes of its row start there."""
    kind = signature.args[0]
    array = context.make_array(kind)(context, builder, arguments[0])
    index = [context.cast(builder, arguments[i], signature.args[i], types.intp) for i in (1, 2)]
    columns = builder.sub(builder.extract_value(array.shape, 1), index[1])
    room = builder.mul(columns, columns.type(kind.dtype.bitwidth // 8))
    return cgutils.get_item_pointer(context, builder, kind, array, index), room


def _load_part(builder: Any, address: Any, vector: Any, room: Any, width: int) -> Any:
    """The first `room` of `width` bytes. A call to copy them would spill the caller's registers."""
    offsets = ir.VectorType(cgutils.int32_t, vector.count)(
        [*range(0, width, width // vector.count)]
    )
    limit = builder.insert_element(
        offsets, builder.trunc(room, cgutils.int32_t), cgutils.int32_t(0)
    )
    mask = builder.icmp_signed("<", offsets, _shuffle(builder, limit, [0] * vector.count))
    arguments = [address, cgutils.int32_t(1), mask, vector(None)]
    kind = ir.FunctionType(vector, [argument.type for argument in arguments])
    name = f"llvm.masked.load.v{vector.count}f{8 * width // vector.count}.p0"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _loader(width: int, ragged: bool) -> Callable[..., Lanes]:
    def load(typing_context: Any, array: Any, row: Any, column: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            vector = context.get_value_type(signature.return_type)
            address, room = _locate(context, builder, signature, arguments)
            address = builder.bitcast(address, vector.as_pointer())
            if not ragged:
                return builder.load(address, align=1)
            result = cgutils.alloca_once(builder, vector)
            short = builder.icmp_signed("<", room, room.type(width))
            with builder.if_else(short, False) as (part, whole):
                with part:
                    builder.store(_load_part(builder, address, vector, room, width), result)
                with whole:
                    builder.store(builder.load(address, align=1), result)
            return builder.load(result)

        return _lanes_of(array, width)(array, row, column), generate

    return intrinsic(load)  # type: ignore[no-any-return]


def _storer(ragged: bool) -> Callable[..., None]:
    def store(typing_context: Any, array: Any, row: Any, column: Any, lanes: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            address, room = _locate(context, builder, signature, arguments)
            value = arguments[3]
            short = builder.icmp_signed("<", room, room.type(BLOCK_BYTES))
            with builder.if_else(short if ragged else cgutils.false_bit, False) as (part, whole):
                with part:
                    padded = cgutils.alloca_once_value(builder, value)
                    cgutils.raw_memcpy(builder, address, padded, room, 1)
                with whole:
                    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)

        if lanes != _lanes_of(array, BLOCK_BYTES):
            return None
        return types.void(array, row, column, lanes), generate

    return intrinsic(store)  # type: ignore[no-any-return]


load = _loader(BLOCK_BYTES, ragged=True)
"""`load(array, row, column)`: the block that starts there, with zeros past the row's end."""
store = _storer(ragged=True)
"""`store(array, row, column, block)`: write as much of the block as the row has room for."""
load_whole = _loader(BLOCK_BYTES, ragged=False)
"""`load`, for a block known to fit."""
store_whole = _storer(ragged=False)
"""`store`, for a block known to fit."""
load_register = _loader(REGISTER_BYTES, ragged=False)
"""`load_whole`, for one register."""


def _zeros(width: int) -> Callable[..., Lanes]:
    def zeros(typing_context: Any, array: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return context.get_value_type(signature.return_type)(None)

        return _lanes_of(array, width)(array), generate

    return intrinsic(zeros)  # type: ignore[no-any-return]


zero_block = _zeros(BLOCK_BYTES)
"""`zero_block(array)`: zeros of the array's type."""
zero_register = _zeros(REGISTER_BYTES)


def _shuffle(builder: Any, value: Any, positions: list[int]) -> Any:
    mask = ir.VectorType(ir.IntType(32), len(positions))(positions)
    return builder.shuffle_vector(value, value, mask)


def _where_less(typing_context: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *arguments[:2]), *arguments[2:])

    return a(a, b, then, otherwise), generate


where_less: Callable[[Lanes, Lanes, Lanes, Lanes], Lanes] = intrinsic(_where_less)
"""`where_less(a, b, x, y)`: `x` in the lanes where `a < b`, and `y` in the others."""


def _total(typing_context: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = arguments[0]
        while half := value.type.count // 2:
            low, high = (_shuffle(builder, value, [*range(i, i + half)]) for i in (0, half))
            value = builder.fadd(low, high)
        return builder.extract_element(value, cgutils.int32_t(0))

    return lanes.dtype(lanes), generate


total: Callable[[Lanes], float] = intrinsic(_total)
"""The sum of the lanes."""


def _define(symbols: tuple[Any, ...], instruction: str) -> None:
    def apply(typing_context: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            first, second = arguments
            if not isinstance(right, _LanesType):
                number = context.cast(builder, second, right, left.dtype)
                single = builder.insert_element(first, number, cgutils.int32_t(0))
                second = _shuffle(builder, single, [0] * left.count)
            return getattr(builder, instruction)(first, second, flags=_FLAGS)

        return left(left, right), generate

    compiled = intrinsic(apply)

    def compute(left: Any, right: Any) -> Any:
        return compiled(left, right)

    def choose(left: Any, right: Any) -> Any:
        return compute if isinstance(left, _LanesType) else None

    for symbol in symbols:
        overload(symbol, jit_options={"forceinline": True})(choose)


_define((operator.add, operator.iadd), "fadd")
_define((operator.sub, operator.isub), "fsub")
_define((operator.mul, operator.imul), "fmul")
