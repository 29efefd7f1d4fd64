"""The decoder returns a message or raises `WireError`, whatever the bytes."""

import json
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from phalanx.compressors import Compressor
from phalanx.runners.network import wire
from tests.runners.network.callers import frame

ROOMY = wire.Allowance(4096, 4096)
TYPES = ["bool", "uint8", "int16", "uint32", "int64", "uint64", "float16", "float32", "float64"]
SHAPES = hnp.array_shapes(min_dims=0, min_side=0, max_side=3)
ARRAYS = st.dictionaries(
    st.text(max_size=5), hnp.arrays(st.sampled_from(TYPES), SHAPES), max_size=3
)
SCALARS = st.none() | st.booleans() | st.integers() | st.text(max_size=5) | st.sampled_from(TYPES)
JSON = st.recursive(SCALARS | st.floats(), lambda inner: st.lists(inner, max_size=4), max_leaves=12)


def decode(content, allowance=ROOMY):
    """The message, or `None` if the decoder still wants more."""
    decoder = wire.decoder(lambda: allowance)
    try:
        while len(room := next(decoder)) <= len(content):
            room[:], content = content[: len(room)], content[len(room) :]
    except StopIteration as end:
        return end.value
    assert len(room) <= max(allowance)
    return None


def survives(content):
    try:
        message = decode(content)
    except wire.WireError:
        return "refused"
    if message is None:
        return "incomplete"
    assert sum(tensor.nbytes for tensor in message.tensors().values()) <= ROOMY.body
    return "decoded"


def test_the_format_is_as_documented():
    content = frame({"kind": "reply"}, [["a", "int16", [3]], ["b", "float64", []]])
    content += bytes([1, 0, 2, 0, 255, 255, 0, 0]) + bytes.fromhex("000000000000f83f")
    message = decode(content)
    assert message.header == {"kind": "reply"}
    assert (message.arrays["a"].tolist(), message.arrays["b"].tolist()) == ([1, 2, -1], 1.5)


@given(ARRAYS, st.dictionaries(st.sampled_from(["kind", "round", "é"]), SCALARS))
def test_messages_come_back_as_they_went(arrays, header):
    arrays = {name: array.T for name, array in arrays.items()}  # not contiguous
    message = decode(b"".join(wire.encode(header, arrays)))
    assert message.header == header
    assert list(message.arrays) == list(arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(message.arrays[name], array, strict=True)


def test_damaged_bytes():
    rng = np.random.default_rng(0)
    arrays = {"values": rng.normal(size=(2, 3)), "seed": np.array(7), "whole": np.array([True])}
    whole = b"".join(wire.encode({"kind": "reply", "settings": {"a": [1.5, None]}}, arrays))
    outcomes = set()
    for _ in range(5000):
        content = bytearray(whole)
        for _ in range(rng.integers(1, 4)):
            at, kind = rng.integers(len(content)), rng.integers(3)
            new = rng.bytes(1) if kind else bytes([rng.choice(list(b'0123456789-e.[]{},:"'))])
            content[at : at + rng.choice([0, 1, 1, 1, 5])] = new
        outcomes.add(survives(bytes(content)))
    assert outcomes == {"refused", "incomplete", "decoded"}
    assert {survives(whole[:end]) for end in range(len(whole))} == {"incomplete"}


@settings(max_examples=100)
@given(JSON | st.lists(st.tuples(SCALARS, st.sampled_from(TYPES), JSON), max_size=3))
def test_any_list_of_arrays(listed):
    text = json.dumps({"arrays": listed}).encode()
    assert survives(len(text).to_bytes(4, "little") + text + bytes(4096)) != "incomplete"


@pytest.mark.parametrize(
    "content",
    [
        (2**32 - 1).to_bytes(4, "little"),
        bytes(4),
        frame({}, [["a", "float64", [2**27]]]),
        frame({}, [["a", "float64", [2**62, 2**62]]]),
        frame({}, [["a", "float64", [0, 2**63]]]),
        frame({}, [["a", "float64", [-1]]]),
        frame({}, [["a", "float64", [True]]]),
        frame({}, [["a", "float64", [1] * 40]]),
        frame({}, [["a", "object", [1]]]),
        frame({}, [["a", "uint8", [1]]] * 2),
        frame({"pace": float("nan")}),
        (4000).to_bytes(4, "little") + b"[" * 4000,
        len(pickle.dumps(print)).to_bytes(4, "little") + pickle.dumps(print),
    ],
    ids=lambda content: repr(content[4:60]),
)
def test_refused_before_any_memory_is_set_aside(content):
    tracemalloc.start()
    try:
        with pytest.raises(wire.WireError):
            decode(content)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_any_byte_is_a_proper_boolean():
    message = decode(frame({}, [["a", "bool", [2]]]) + bytes([200, 0]) + bytes(6))
    assert message.tensors()["a"].sum() == 1


def test_large_arrays_are_not_copied():
    array = np.zeros(2**16)
    assert np.shares_memory(np.asarray(wire.encode({}, {"point": array})[1]), array)


@pytest.mark.parametrize("name", Compressor.members())
def test_any_content_that_fits_a_compressors_layout_decodes(name):
    rng, compressor = np.random.default_rng(0), Compressor.make(name)
    layout = wire.Layout(compressor.layout(37, torch.float64))
    arrays = {
        key: np.frombuffer(rng.bytes(500 * np.empty(shape, dtype).nbytes), dtype).reshape(
            -1, *shape
        )
        for key, (shape, dtype) in layout.fields.items()
    }
    message = decode(b"".join(wire.encode({}, arrays)), wire.Allowance(body=2**20))
    assert compressor.decompress(message.tensors(), 37).shape == (500, 37)
