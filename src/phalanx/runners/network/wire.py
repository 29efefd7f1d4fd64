"""The wire format: a 4-byte length, a JSON header that lists the arrays, and their raw bytes.

The header is checked against what the receiver allows before any memory is set aside for the
arrays. They then stream into place, one TLS record at a time.
"""

import json
import math
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np
import torch

from phalanx.core.messages import Arrays, Field
from phalanx.kernels.bridge import to_array, to_tensor
from phalanx.kernels.jit import Array

VERSION = 1
Frames = list[bytes | memoryview]

_TYPE_NAMES = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 float32 float64"
_TYPES = {name: np.dtype(name).newbyteorder("<") for name in _TYPE_NAMES.split()}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}
_FROM_TORCH = {getattr(torch, name): dtype for name, dtype in _TYPES.items()}
_MOST_AXES = 8
_JOINED_BYTES = 2**16
_Value = TypeVar("_Value")


class WireError(Exception):
    """The other side sent something that the protocol does not allow."""


class Allowance(NamedTuple):
    """The most bytes that the next message may take."""

    header: int = 4096
    body: int = 0


@dataclass(slots=True)
class Message:
    header: dict[str, Any]
    arrays: dict[str, Array]

    @property
    def kind(self) -> str:
        return self.get("kind", str)

    def get(self, key: str, kind: type[_Value]) -> _Value:
        """A value of the header, which must have exactly this type."""
        value = self.header.get(key)
        if type(value) is not kind:
            raise WireError(f"a message lacks a valid {key!r}")
        return value

    def tensors(self, device: str | torch.device = "cpu") -> Arrays:
        tensors = {name: to_tensor(array) for name, array in self.arrays.items()}
        return tensors if device == "cpu" else {k: v.to(device) for k, v in tensors.items()}


class Layout:
    """The exact arrays that a reply must hold."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self.fields = {k: (tuple(v.shape), _FROM_TORCH[v.dtype]) for k, v in fields.items()}
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in self.fields.values()]
        self.bytes = sum(sizes)
        self.allowance = Allowance(body=sum(map(_padded, sizes)))

    def fits(self, arrays: Mapping[str, Array]) -> bool:
        return {name: (array.shape, array.dtype) for name, array in arrays.items()} == self.fields


def plain(tensors: Arrays) -> dict[str, Array]:
    """The tensors as arrays; those on the CPU are not copied."""
    return {name: to_array(v if v.is_cpu else v.cpu()) for name, v in tensors.items()}


def encode(header: dict[str, Any], arrays: Mapping[str, Array] | None = None) -> Frames:
    """The pieces to send. Large arrays are not copied, so they must not change meanwhile."""
    body: Frames = []
    listed, total = [], 0
    for name, array in (arrays or {}).items():
        listed.append((name, _NAMES[array.dtype], array.shape))
        body += [array.ravel().view(np.uint8).data, bytes(-array.nbytes % 8)]
        total += array.nbytes
    text = _ENCODER.encode({**header, "arrays": listed}).encode()
    frames: Frames = [len(text).to_bytes(4, "little") + text, *body]
    return [b"".join(frames)] if total < _JOINED_BYTES else [frame for frame in frames if frame]


def decoder(allowance: Callable[[], Allowance]) -> Generator[memoryview, None, Message]:
    """Yields buffers for the caller to fill, then returns the message or raises `WireError`.

    `allowance` is called once the message has begun to arrive.
    """
    prefix = memoryview(bytearray(4))
    yield prefix
    allowed, length = allowance(), int.from_bytes(prefix, "little")
    if not 0 < length <= allowed.header:
        raise WireError(f"a header of {length:,} bytes, where {allowed.header:,} are allowed")
    text = bytearray(length)
    yield memoryview(text)
    try:
        header = _DECODER.decode(text.decode())
        places, total = _places(header.pop("arrays"))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise WireError("a message with an unreadable header") from None
    if total > allowed.body:
        raise WireError(
            f"arrays of {min(total, 2**64):,} bytes, where {allowed.body:,} are allowed"
        )
    body = np.empty(total, np.uint8)
    if total:
        yield body.data
    arrays: dict[str, Array] = {}
    for name, (shape, dtype, offset) in places.items():
        array: Array = np.ndarray(shape, dtype, body, offset)
        arrays[name] = np.asarray(array.view(np.uint8) != 0) if dtype.kind == "b" else array
    return Message(header, arrays)


def _places(listed: Any) -> tuple[dict[str, tuple[list[int], np.dtype[Any], int]], int]:
    """Each array's shape, type and offset, and the body's size."""
    places, total = {}, 0
    for name, kind, shape in listed:
        if type(name) is not str or name in places or type(shape) is not list:
            raise ValueError
        if len(shape) > _MOST_AXES or not all(type(n) is int and n >= 0 for n in shape):
            raise ValueError
        if math.prod(n or 1 for n in shape) >= 2**56:  # NumPy refuses these even when empty.
            raise ValueError
        places[name] = shape, _TYPES[kind], total
        total += _padded(math.prod(shape) * _TYPES[kind].itemsize)
    return places, total


def _padded(size: int) -> int:
    return size + -size % 8


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(name)


_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)
_DECODER = json.JSONDecoder(parse_constant=_refuse_constant)
