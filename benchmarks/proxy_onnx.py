"""Does the ONNX proxy of a forward pass take as long in ONNX Runtime as the exported model?

    python -m benchmarks.proxy_onnx

Releases are coarse, and sessions have one thread and the default optimisations.
"""

import random
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from benchmarks.harness import print_table
from benchmarks.proxy_fidelity import summary
from benchmarks.proxy_models import FAMILIES, Step
from phalanx.proxy import Privacy, capture, emit, release
from phalanx.proxy.costs import Costs
from phalanx.proxy.profiles import Profile
from phalanx.proxy.timing import alternate, ratios

MODELS = 4
"""In each family."""


def session_step(path: Path, inputs: np.ndarray | None = None) -> Step:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    feed = {
        each.name: np.full(each.shape, 0.1, np.float32) if inputs is None else inputs
        for each in session.get_inputs()
    }
    return partial(session.run, None, feed)


def error(family: str, seed: int, folder: Path) -> float:
    model, inputs = FAMILIES[family](random.Random(f"{family} {seed}"))
    model.eval()
    profile = Profile.of(capture(partial(model, inputs)), Costs.read())
    shared = release(profile, Privacy(mode="coarse"))
    (proxy,) = emit(shared, "onnx", folder / "proxy.onnx", overwrite=True)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (inputs,), folder / "model.onnx", dynamo=False)
    steps = session_step(folder / "model.onnx", inputs.numpy()), session_step(proxy)
    return ratios(alternate(steps, 15, time.thread_time))[1] - 1


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        errors = {f: [error(f, seed, Path(name)) for seed in range(MODELS)] for f in FAMILIES}
    rows = ([family, ", ".join(f"{e:+.0%}" for e in found)] for family, found in errors.items())
    print_table(["family", "time errors"], rows)
    print(f"\nMean absolute error (90th percentile): {summary(np.array([*errors.values()]))}")


if __name__ == "__main__":
    main()
