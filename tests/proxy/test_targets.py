"""Each target runs in its real consumer."""

import json
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from phalanx.core.errors import InputError
from phalanx.proxy import Privacy, emit, release, synthesize, targets
from phalanx.proxy.catalogue import OPERATORS
from phalanx.proxy.program import Node
from phalanx.proxy.targets.torch import node_table
from phalanx.proxy.targets.torch_runtime import Arena
from phalanx.proxy.timing import proxy_step
from phalanx.proxy.tracing import record
from tests.proxy.steps import mlp, profile_of


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_loops_unroll_to_the_released_calls(everything):
    program, calls = synthesize(everything), Counter()
    for node in program.unrolled():
        calls[node.operator, node.shape] += node.repeat
    assert max(loop.count for loop in program.loops) > 1
    assert calls == sum(
        (Counter({cell: n}) for entry in everything.entries for cell, n in entry.counts()),
        Counter(),
    )


def test_the_script_runs_without_phalanx(everything, tmp_path):
    (script,) = emit(everything, "torch", tmp_path / "proxy.py")
    start = "import runpy, sys; sys.modules['phalanx'] = None; sys.argv.pop(0); "
    start += "runpy.run_path(sys.argv[0], run_name='__main__')"
    arguments = script, "--steps", "2", "--threads", "1"
    report = json.loads(output_of(sys.executable, "-c", start, *arguments))
    assert report["step_seconds"] > 0
    assert (len(report["all_seconds"]), report["message_bytes"]["send"]) == (2, 2**33)


@pytest.mark.parametrize(
    "name", sorted(OPERATORS.keys() - {"dispatch", "generic", "unseen", "small"})
)
def test_capture_sees_each_scripted_operator_as_itself(name):
    shape = OPERATORS[name].typical
    call = next(Arena(2**20, torch.float32).calls(node_table(Node(name, shape, 1)), 1))
    assert record(call, 1).calls[name, shape] == 1


@pytest.mark.parametrize(
    ("dtype", "device"), [("bfloat16", "cpu"), ("float64", "cpu"), ("float32", "meta")]
)
def test_the_script_keeps_its_type_and_device(everything, dtype, device):
    trace = record(proxy_step(everything.replace(dtype=dtype), device), 1)
    assert trace.widths.most_common(1)[0][0] == getattr(torch, dtype).itemsize
    assert trace.device == device


def test_the_script_holds_the_released_memory():
    profile = profile_of(mlp(300, 400, 200))
    step = proxy_step(release(profile, Privacy(mode="coarse")))
    assert record(step, 1).peak_bytes == pytest.approx(profile.sizes["memory"], rel=0.25)


def test_onnx_runtime_performs_every_call(everything, tmp_path):
    (path,) = emit(everything, "onnx", tmp_path / "proxy.onnx")
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_profiling = 1, True
    options.profile_file_prefix = str(tmp_path / "profile")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    inputs = {each.name: np.full(each.shape, 0.1, np.float32) for each in session.get_inputs()}
    assert all(np.isfinite(result).all() for result in session.run(None, inputs))
    events = json.loads((tmp_path / session.end_profiling()).read_text())
    ran = Counter(event["args"].get("op_name") for event in events if event["cat"] == "Node")
    loops = synthesize(everything).lowered(targets.onnx._OPERATORS)
    products = [
        loop.count * node.repeat
        for loop in loops
        for node in loop.nodes
        if node.operator.startswith("product")
    ]
    assert ran["Gemm"] == sum(products) > 3 * 19
    assert min(ran[name] for name in ("Loop", "Conv", "LSTM", "LayerNormalization")) > 0


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_c_program_compiles_and_does_the_flops(everything, dtype, tmp_path):
    (source,) = emit(everything.replace(dtype=dtype), "c", tmp_path / "proxy.c")
    flags = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-O1"]
    if dtype == "float64" and sys.platform == "linux":
        flags.append("-fopenmp")
    output_of("cc", *flags, source, "-o", tmp_path / "proxy", "-lm")
    report = json.loads(output_of(tmp_path / "proxy", "1"))
    assert report["flops"] == sum(node.flops for node in synthesize(everything).unrolled())
    assert np.isfinite(report["checksum"])


def test_chakras_reader_finds_matching_messages(everything, tmp_path):
    schema = pytest.importorskip("chakra.schema.protobuf.et_def_pb2")
    reader = pytest.importorskip("chakra.src.third_party.utils.protolib")
    paths = emit(everything, "chakra", tmp_path / "proxy", parties=3)
    assert [path.name for path in paths] == [f"proxy.{rank}.et" for rank in range(4)]
    routes = {schema.COMM_SEND_NODE: [], schema.COMM_RECV_NODE: []}
    for rank, path in enumerate(paths):
        metadata, node, kinds, work = schema.GlobalMetadata(), schema.Node(), [], 0
        with path.open("rb") as file:
            assert reader.decodeMessage(file, metadata)
            assert metadata.version
            while reader.decodeMessage(file, node):
                assert node.id == len(kinds)
                assert all(other < node.id for other in node.data_deps)
                kinds.append(node.type)
                about = {each.name: getattr(each, each.WhichOneof("value")) for each in node.attr}
                work += about.get("num_ops", 0)
                if node.type in routes:
                    route = about["comm_src"], about["comm_dst"], about["comm_size"]
                    assert route[node.type == schema.COMM_RECV_NODE] == rank
                    routes[node.type].append(route)
                if node.type == schema.COMM_COLL_NODE:
                    assert (about["comm_type"], about["comm_size"]) == (schema.ALL_REDUCE, 200)
        if rank < 3:
            assert kinds[:2] == [schema.COMM_RECV_NODE, schema.COMP_NODE]
            assert kinds[-2:] == [schema.COMM_COLL_NODE, schema.COMM_SEND_NODE]
            assert work == sum(each.flops for each in synthesize(everything).unrolled())
    expected = [(party, 3, 2**33) for party in range(3)] + [(3, party, 300) for party in range(3)]
    assert [sorted(found) for found in routes.values()] == [expected, expected]


def test_an_absurd_chakra_trace_is_refused(everything, tmp_path):
    with pytest.raises(InputError, match="fewer parties"):
        emit(everything.replace(entries=everything.entries * 20), "chakra", tmp_path / "a", 1024)


def test_a_new_target_is_one_file(everything, tmp_path, monkeypatch):
    (tmp_path / "names.py").write_text(
        "def files(program, path):\n"
        "    return {path: ' '.join(node.operator for node in program.unrolled())}\n"
    )
    monkeypatch.setattr(targets, "__path__", [*targets.__path__, str(tmp_path)])
    (path,) = emit(everything, "names", tmp_path / "names.txt")
    assert set(path.read_text().split()) == OPERATORS.keys()
