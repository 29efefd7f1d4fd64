import json
from pathlib import Path

import pytest

from phalanx.core.errors import InputError
from phalanx.proxy import Release, emit, synthesize

# Users keep their releases: this file must open, unchanged, in every later version.
FIXTURE = Path(__file__).with_name("release-v1.json")


def changed(tmp_path, entry=(), **fields):
    table = json.loads(FIXTURE.read_text())
    table["entries"][0].update(entry)
    path = tmp_path / "release.json"
    path.write_text(json.dumps(table | fields))
    return path


def test_a_version_1_release_keeps_its_meaning():
    shared, table = Release.read(FIXTURE), json.loads(FIXTURE.read_text())
    assert (shared.privacy.epsilon, shared.privacy.class_epsilon) == (1, {"product": 4})
    assert shared.seconds == pytest.approx(table["seconds"])
    program = synthesize(shared)
    assert program.message_bytes == {"receive": 780_621, "send": 991_405}
    assert sum(node.repeat for node in program.unrolled()) == 387
    assert sum(node.flops for node in program.unrolled()) == 211_234_816


def test_a_release_survives_its_file(everything, tmp_path):
    everything.write(tmp_path / "release.json")
    assert Release.read(tmp_path / "release.json") == everything


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_release_may_be_saved_by_windows(encoding, tmp_path):
    (tmp_path / "saved.json").write_text(FIXTURE.read_text(), encoding, newline="\r\n")
    assert Release.read(tmp_path / "saved.json") == Release.read(FIXTURE)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "Expecting value"),
        (FIXTURE.read_bytes()[:-40], "line"),
        (b"[1]", "no format_version"),
        (b"\x80\x04pickle", "can't decode"),
        (b"[" * 100_000, "recursion"),
        (b" " * 5_000_000, "larger than 4 MiB"),
    ],
    ids=["empty", "cut", "list", "binary", "deep", "large"],
)
def test_a_file_that_is_no_release_is_refused(content, cause, tmp_path):
    (tmp_path / "release.json").write_bytes(content)
    with pytest.raises(InputError, match=f"not a usable release.*{cause}"):
        Release.read(tmp_path / "release.json")


HUGE = {"operator": "product-nn", "shape": [4096] * 3, "last": None}
TINY = {"operator": "zip", "shape": [1], "seconds": 0, "calls": 1}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 2}, "a later Phalanx"),
        ({"catalogue": "0" * 16}, "another catalogue"),
        ({"privacy": None}, "privacy"),
        ({"privacy": {"class_epsilon": {"*/ main": 1}}}, "unknown operator class"),
        ({"dtype": "float32; import os"}, "dtype"),
        ({"memory_bytes": 2**60}, "memory_bytes"),
        ({"entries": []}, "entries"),
        ({"entries": [TINY]}, "no work"),
        ({"entries": [TINY] * 10_001}, "at most 10,000 entries"),
        ({"\x1b[2J" + "x" * 10**6: 1}, r"unknown key \?\[2Jx{200,300}$"),
        ({"entry": {"operator": "print(1)"}}, "no operator"),
        ({"entry": {"shape": ["1)"]}}, "shape"),
        ({"entry": {"seconds": float("nan")}}, "seconds"),
        ({"entry": {"calls": -1}}, "calls"),
        ({"entry": {"calls": 10**30}}, "calls"),
        ({"entry": HUGE | {"shape": [4, 4]}}, "needs m, n, k"),
        ({"entry": HUGE | {"shape": [2**30] * 3}}, "one call of product-nn"),
        ({"entry": HUGE | {"calls": 10**10}}, "FLOPs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_or_absurd_release_is_refused(change, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        Release.read(changed(tmp_path, **change))


@pytest.mark.parametrize("target", ["torch", "onnx", "c", "chakra"])
def test_no_text_of_a_release_reaches_a_program(target, tmp_path):
    edited = changed(tmp_path, statement='*/ """\nprint("planted")', seconds="planted")
    clean, other = (
        [file.read_bytes() for file in emit(Release.read(path), target, tmp_path / name)]
        for name, path in (("clean", FIXTURE), ("edited", edited))
    )
    assert other == clean
