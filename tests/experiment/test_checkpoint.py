import json
import os
import resource
import shutil
import signal
import stat
from pathlib import Path

import pytest
import safetensors.torch
import torch

import phalanx
from tests.problems import classification, weights

IRIS = {"data": {"train": "builtin:iris", "scale": "standard"}, "rounds": 20}


@pytest.fixture
def finished(tmp_path):
    phalanx.run(IRIS, out=tmp_path / "run")
    return tmp_path / "run"


def test_the_checkpoint_is_private(finished):
    assert stat.S_IMODE((finished / "checkpoint.safetensors").stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["method.lr=0.01"], "cannot resume with method.lr"),
        (["seed=1"], "cannot resume"),
        (["attack=alie"], "cannot resume"),
        (["data.train=builtin:wine"], "the data has changed"),
        (["rounds=5"], "already run 20"),
    ],
)
def test_resuming_something_else_is_refused_and_changes_nothing(finished, overrides, message):
    before = {file.name: file.read_bytes() for file in finished.iterdir()}
    with pytest.raises(phalanx.InputError, match=message):
        phalanx.run(IRIS, overrides, out=finished, resume=True)
    assert {file.name: file.read_bytes() for file in finished.iterdir()} == before


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-9], lambda b: b"", lambda b: b[:-50] + bytes([b[-50] ^ 1]) + b[-49:]]
)
def test_a_damaged_checkpoint_is_named(finished, damage):
    file = finished / "checkpoint.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(phalanx.InputError, match=r"checkpoint\.safetensors is damaged"):
        phalanx.run(IRIS, out=finished, resume=True)


def test_a_failed_write_keeps_the_last_good_checkpoint(finished):
    good = (finished / "checkpoint.safetensors").read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(good), limits[1]))
    try:
        with pytest.raises(phalanx.RunError, match=r"cannot write .*checkpoint"):
            phalanx.run(IRIS, ["rounds=40"], out=finished, resume=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (finished / "checkpoint.safetensors").read_bytes() == good
    resumed = phalanx.run(IRIS, ["rounds=40"], out=finished, resume=True)
    assert torch.equal(weights(resumed), weights(phalanx.run(IRIS, ["rounds=40"])))


def test_sigterm_checkpoints_a_network_with_buffers_and_dropout(tmp_path):
    layers = (
        torch.nn.Linear(6, 4),
        torch.nn.BatchNorm1d(4),
        torch.nn.Dropout(),
        torch.nn.Linear(4, 2),
    )
    job = {"model": torch.nn.Sequential(*layers), "parties": classification(), "rounds": 12}

    def terminate(row):
        if row["round"] == 5:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(KeyboardInterrupt):
        phalanx.train(**job, out=tmp_path, callback=terminate)
    assert json.loads((tmp_path / "summary.json").read_text())["rounds"] == 5
    resumed, whole = phalanx.train(**job, out=tmp_path, resume=True), phalanx.train(**job)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert resumed.metrics.drop(columns="seconds").equals(whole.metrics.drop(columns="seconds"))


def test_resume_does_not_take_over_another_folder(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(phalanx.InputError, match="holds no checkpoint"):
        phalanx.run(IRIS, out=tmp_path, resume=True)


def test_a_run_folder_alone_never_imports_code(command, finished):
    planted = finished / "planted.py"
    planted.write_text("raise SystemExit(77)")
    settings = finished / "experiment.toml"
    settings.write_text(settings.read_text().replace('"logistic"', '"planted.py:net"'))
    refused = command("run", "--resume", "--out", finished)
    assert refused.returncode == 2
    assert "planted.py:net" in refused.stderr


@pytest.mark.parametrize(
    "stored", sorted(Path(__file__).parent.glob("formats/*")), ids=lambda p: p.name
)
def test_a_folder_of_every_format_version_still_opens(command, tmp_path, stored):
    folder = shutil.copytree(stored, tmp_path / "run")
    assert command("report", folder).returncode == 0
    saved = safetensors.torch.load_file(folder / "model.safetensors")
    assert command("run", "--resume", "--out", folder).returncode == 0
    torch.testing.assert_close(safetensors.torch.load_file(folder / "model.safetensors"), saved)
    assert command("run", "rounds=30", "--resume", "--out", folder).returncode == 0
    whole = phalanx.run(folder / "experiment.toml").model.state_dict()
    torch.testing.assert_close(
        safetensors.torch.load_file(folder / "model.safetensors"), dict(whole)
    )


def test_a_callback_that_raises_loses_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError):
        phalanx.run(IRIS, out=tmp_path, callback=lambda row: 1 / (row["round"] - 7))
    assert json.loads((tmp_path / "summary.json").read_text())["rounds"] == 7
    seen = []
    resumed = phalanx.run(IRIS, out=tmp_path, resume=True, callback=seen.append)
    assert seen[0]["round"] == 7
    assert torch.equal(weights(resumed), weights(phalanx.run(IRIS)))
