import base64
import csv
import json
import re
import signal
import subprocess
import sys
import time

import pytest
import safetensors.torch

IRIS = ["data.train=builtin:iris", "data.scale=standard", "rounds=40"]


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def metrics(folder):
    return list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))


def test_a_run_folder_is_complete_and_repeats_itself(command, tmp_path):
    lines = [f"{i % 2 * 2 - 1} {i % 2 + 1}:1 3:{i}\n" for i in range(40)]
    (tmp_path / "rows.svm").write_text("".join(lines))
    first = tmp_path / "<b>first"
    done = command(
        "run", "data.train=rows.svm", "data.test_fraction=0.25", "attack=alie", "--out", first
    )
    assert done.returncode == 0
    assert "tolerates 1 Byzantine of 5 parties; 2 may be absent" in done.stdout
    assert summary(first)["rounds"] == 1000
    tested = {"test_accuracy", "test_auroc", "test_average_precision"}
    assert set(summary(first)["final"]) == {"loss", "grad_norm", *tested}
    assert float(metrics(first)[-1]["loss"]) == summary(first)["final"]["loss"]
    weight = safetensors.torch.load_file(first / "model.safetensors")["weight"]
    assert weight.shape == (1, 3)
    assert weight[0, 1] > 0 > weight[0, 0]

    page = (first / "report.html").read_text()
    assert "<b>" not in page
    assert "://" not in page
    assert b"<svg" in base64.b64decode(re.search(r'base64,([^"]+)', page)[1])

    assert command("run", first / "experiment.toml", "--out", "second").returncode == 0
    for name in ("model.safetensors", "experiment.toml"):
        assert (tmp_path / "second" / name).read_bytes() == (first / name).read_bytes()

    refused = command("run", *IRIS, "--out", first)
    assert refused.returncode == 2
    assert "already exists" in refused.stderr
    assert summary(first)["rounds"] == 1000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "data.train is required"),
        (["nowhere.toml"], "nowhere.toml: No such file"),
        (["broken.toml"], "line 2"),
        (["data.train=nowhere.svm"], "nowhere.svm: No such file"),
        (["data.train=broken.svm"], "line 3"),
        (["data.train=one.svm", "data.split=replicate"], "single class"),
        (["data.train=builtin:irs"], "did you mean 'iris'"),
        (["data.train=builtin:diabetes", "objective=squared-eror"], "did you mean 'squared-error'"),
        ([*IRIS, "round=3"], "did you mean 'rounds'"),
        ([*IRIS, "method.lrr=3"], "did you mean 'lr'"),
        ([*IRIS, "method.name=byz-vr-marine"], "did you mean 'byz-vr-marina'"),
        ([*IRIS, "method.lr=-1"], "method.lr = -1"),
        ([*IRIS, "method.lr=nan"], "method.lr = nan"),
        ([*IRIS, "rounds=true"], "rounds cannot be true"),
        ([*IRIS, "attack.z=2"], "attack.name is required"),
        ([*IRIS, "attack=alie", "attack.count=5"], "no honest party"),
        ([*IRIS, "parties.byzantine=3"], "5 tolerate at most 2"),
        ([*IRIS, "aggregator=krum", "aggregator.bucket_size=2"], "set aggregator.bucket_size to 1"),
        ([*IRIS, "parties.count=200"], "too few for 200"),
        ([*IRIS, "parties.count=100000000000"], "parties.count"),
        ([*IRIS, "device=tpu"], "expected cpu"),
        ([*IRIS, "oops"], "expected key=value"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(command, tmp_path, arguments, message):
    (tmp_path / "broken.toml").write_text("rounds = 1\nseed = = 2\n")
    (tmp_path / "broken.svm").write_text("1 1:1\n-1 2:1\n1 2:x\n1 1:1\n")
    (tmp_path / "one.svm").write_text("1 1:1\n1 2:1\n")
    refused = command("run", *arguments, "--out", "out")
    assert refused.returncode == 2
    assert message in refused.stderr
    assert refused.stderr.count("\n") == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("eval_every", [1, 1000])
def test_a_diverging_run_says_so_and_keeps_its_metrics(command, tmp_path, eval_every):
    settings = ["objective.l2=1", "method.lr=50", "rounds=1000", f"eval_every={eval_every}"]
    failed = command("run", *IRIS, *settings, "--out", "out")
    assert failed.returncode == 1
    assert "diverged" in failed.stderr
    assert "smaller method.lr" in failed.stderr
    assert summary(tmp_path / "out")["status"] == "diverged"
    assert float(metrics(tmp_path / "out")[0]["loss"]) == pytest.approx(1.0986, abs=1e-3)


def test_more_attackers_than_tolerated_is_labelled(command, tmp_path):
    done = command("run", *IRIS, "method=sgd", "attack=sign-flip", "--out", "out")
    assert "outside the guarantee" in done.stdout
    assert not summary(tmp_path / "out")["within_guarantee"]


def test_ctrl_c_leaves_a_folder_that_resumes(command, tmp_path):
    out = tmp_path / "out"
    arguments = [*IRIS, "rounds=100000000", "eval_every=500", "--out", out]
    with subprocess.Popen([sys.executable, "-m", "phalanx", "run", *arguments]) as process:
        while not ((out / "metrics.csv").exists() and len(metrics(out)) > 1):
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    stopped = summary(out)
    assert stopped["status"] == "interrupted"
    assert int(metrics(out)[-1]["round"]) == stopped["rounds"]
    assert (out / "report.html").exists()

    rounds = f"rounds={stopped['rounds'] + 5}"
    assert command("run", rounds, "--out", out, "--resume").returncode == 0
    assert command("run", *IRIS, rounds, "--out", "whole").returncode == 0
    whole = (tmp_path / "whole/model.safetensors").read_bytes()
    assert (out / "model.safetensors").read_bytes() == whole


def test_list_shows_parts_and_their_keys(command):
    assert "geometric-median" in command("list").stdout
    assert "momentum = 0.9" in command("list", "methods").stdout
    assert "did you mean 'attacks'" in command("list", "atacks").stderr


def test_help_loads_no_heavy_library():
    code = "import sys, phalanx.cli; print({'torch', 'numpy', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
