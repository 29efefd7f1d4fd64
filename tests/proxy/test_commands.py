import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from phalanx.proxy import Release, calibration, checking, workload
from phalanx.proxy.catalogue import OPERATORS
from phalanx.proxy.costs import Costs

SECRET = """
import torch
from phalanx import proxy

def confidential(width=1237):
    model = torch.nn.Sequential()
    model.add_module("confidential_layer", torch.nn.Linear(53, width))
    batch = torch.full((41, 53), 0.31337)

    def step():
        proxy.receive(model.state_dict())
        torch.fft.rfft(model(batch)).abs().sum().backward()
        proxy.send(model.state_dict())

    return step

def wider():
    return confidential(1300)
"""
NAME = "secret.py:confidential"


@pytest.fixture
def proxy(command, monkeypatch):
    Path("secret.py").write_text(SECRET)
    monkeypatch.setattr(checking, "_SECONDS", 0.01)
    monkeypatch.setattr(workload, "_TIMING_SECONDS", 0.01)

    def run(*arguments, status=0):
        done = command("proxy", *arguments)
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    return run


def test_a_vendor_needs_only_the_release_and_sees_nothing_private(proxy, tmp_path):
    said = proxy("release", NAME, "--out", "vendor/release.json", "--no-timed")
    assert "It does not hide" in said
    assert re.search(r"generic class: [1-9][\d.]*% of the cost.*aten::_fft", said)
    script = (
        "import sys; from phalanx.cli import app\n"
        "for target in ('torch', 'onnx', 'c', 'chakra'):\n"
        "    arguments = f'proxy emit release.json --target {target} --out {target}'\n"
        "    app(arguments.split(), standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd="vendor", check=True, capture_output=True)
    files = list(Path("vendor").iterdir())
    assert len(files) == 7
    for file in files:
        found = re.findall(rb"secret|confidential|fft|0\.31337", file.read_bytes())
        assert found == []
    for entry in Release.read("vendor/release.json").entries:
        assert entry.shape == OPERATORS[entry.operator].nearest(entry.shape)
    proxy("emit", "vendor/release.json", "--target", "torch", "--out", "again.py")
    assert Path("again.py").read_bytes() == Path("vendor/torch").read_bytes()


def test_check_compares_everything_and_plots(proxy):
    proxy("release", NAME, "--out", "release.json", "--mode", "exact", "--no-timed")
    said = proxy("check", NAME, "release.json", "--no-timed", "--plot", "plot.svg")
    rows = {row[0]: row[1:] for row in (re.split(r"\s\s+", x.strip()) for x in said.splitlines())}
    assert {"seconds", "bytes moved", "peak bytes", "product", "0.25", "16"} <= rows.keys()
    assert float(rows["FLOPs"][0]) == pytest.approx(4 * 41 * 53 * 1237, rel=0.05)
    assert float(rows["FLOPs"][1]) == pytest.approx(4 * 41 * 53 * 1237, rel=0.15)
    assert rows["send bytes"] == [f"{4 * 54 * 1237:.3g}"] * 2 + ["+0%"]
    assert "0% of the work is in the wrong class" in said
    assert "Noise floor" in said
    assert "timing noise floor" in Path("plot.svg").read_text()
    assert "seconds are modelled" in proxy("check", NAME, "release.json", "--fake", "--no-curve")


def test_loss_names_an_alternative_and_counts_earlier_releases(proxy):
    for name in ("a.json", "b.json"):
        proxy("release", NAME, "--out", name, "--no-timed", "--class-epsilon", "product=2")
    said = proxy("loss", NAME, "secret.py:wider", "--no-timed", "--class-epsilon", "product=2")
    one, both = map(float, re.findall(r"L = ([\d.]+)", said))
    assert both == pytest.approx(2 * one, rel=0.01)
    send = float(re.search(r"send +([\d.]+)", said)[1])
    assert send == pytest.approx(np.log(1300 / 1237) / 0.1, rel=0.01)
    refusal = proxy("release", NAME, "--out", "c.json", "--budget", "4.5", status=2)
    assert "total epsilon to 5" in refusal


def test_an_experiment_file_is_a_workload(proxy):
    Path("run.toml").write_text('[data]\ntrain = "builtin:digits"\n[method]\nname = "br-sgdm"\n')
    proxy("release", "run.toml", "--out", "release.json", "--mode", "exact", "--steps", "2")
    shared = Release.read("release.json")
    # Ten classes of 64 weights and a bias, in float64.
    assert shared.send_bytes == shared.receive_bytes == 650 * 8


def test_mistakes_get_one_message_and_lose_nothing(proxy, everything):
    everything.write("release.json")
    everything.replace(memory_bytes=2**45).write("giant.json")
    emit = "emit", "release.json", "--target"
    for arguments, cause in [
        (("release", "secret.py", "--out", "x"), "FILE.py:NAME"),
        (("release", NAME, "--out", "secret.py"), "already exists"),
        (("release", NAME, "--out", "x", "--class-epsilon", "product"), "CLASS=EPSILON"),
        (("emit", "missing.json", "--target", "c", "--out", "x"), "No such file"),
        ((*emit, "onx", "--out", "x"), "did you mean 'onnx'"),
        ((*emit, "torch", "--out", "secret.py"), "--overwrite"),
        ((*emit, "c", "--out", "release.json", "--overwrite"), "the release itself"),
        ((*emit, "c", "--out", ".", "--overwrite"), "not an ordinary file"),
        ((*emit, "chakra", "--out", "x", "--parties", "0"), "between 1 and"),
        (("check", NAME, "release.json", "--plot", "secret.py"), ".png"),
        (("check", NAME, "giant.json", "--no-timed"), "another's release"),
        (("calibrate", "--out", "release.json"), "already exists"),
    ]:
        assert cause in proxy(*arguments, status=2)
    assert Path("secret.py").read_text() == SECRET
    assert Release.read("release.json") == everything
    assert not Path("x").exists()


def test_a_calibrated_table_prices_a_release(proxy, monkeypatch):
    few = list(calibration.specimens())[:4]
    monkeypatch.setattr(calibration, "specimens", lambda: few)
    proxy("calibrate", "--out", "costs.json", "--effort", "0.01")
    table = json.loads(Path("costs.json").read_text())
    table |= {"scale": 1000, "call_overhead": 0, "step_overhead": 0}
    Path("slow.json").write_text(json.dumps(table))
    proxy("release", NAME, "--out", "r.json", "--mode=exact", "--no-timed", "--costs=slow.json")
    cell = "product-nt", (41, 1237, 53)
    price = Costs.read(Path("costs.json")).price(*cell)
    assert Release.read("r.json").work[cell] == pytest.approx(1000 * price)


def test_the_fit_recovers_a_known_cost():
    rng, operator = np.random.default_rng(0), OPERATORS["product-nn"]
    shapes, unseen = np.split(np.round(2 ** rng.uniform(2, 10, (150, 3))), [120])

    def truth(sizes):
        return 5e-6 + 3e-11 * sizes.prod(axis=1) + 1e-9 * sizes[:, 0] * sizes[:, 1]

    fit, _ = calibration.fit(operator, shapes, truth(shapes) * rng.lognormal(0, 0.03, 120))
    costs = Costs.read().replace(fits=Costs.read().fits | {operator.name: fit})
    assert costs.prices(operator.name, unseen) == pytest.approx(truth(unseen), rel=0.05)
