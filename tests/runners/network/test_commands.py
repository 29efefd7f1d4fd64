"""`serve` and `join` as people use them: the guide, mistakes, and carrying a run on."""

import os
import re
import shlex
import shutil
import signal
import tomllib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import phalanx
from tests.consortium import PATIENCE, free_address, until
from tests.problems import classification, weights

GUIDE = Path(__file__).parents[3] / "docs/consortium.md"
HOSPITALS = ["cleveland", "hungarian", "switzerland", "va"]
SHARES = classification()


def hospital_files(folder):
    """The real ones, if they are on this machine, or else files of the same form."""
    rng = np.random.default_rng(0)
    for name in HOSPITALS:
        path = folder / f"processed.{name}.data"
        real = Path(os.environ.get("PHALANX_DATA", "")).resolve() / "csv" / path.name
        if real.exists():
            shutil.copy(real, path)
        else:
            rows = rng.integers(0, 4, (150, 13))
            np.savetxt(path, np.c_[rows, rows[:, 0] > 1], "%d", ",")


def test_the_guide_takes_four_hospitals_to_a_model(spawn, tmp_path):
    hospital_files(tmp_path)
    guide = re.sub(r"(hub\.example\.org|0\.0\.0\.0):7443", free_address(), GUIDE.read_text())
    guide = guide.replace("hub.example.org", "127.0.0.1").replace("\\\n", "")
    (tmp_path / "heart.toml").write_text(re.search(r"```toml\n(.*?)```", guide, re.DOTALL)[1])
    running, outputs = [], {}
    for line in re.findall(r"^\$ (.*)", guide, re.MULTILINE):
        program, *arguments = shlex.split(line)
        if program == "cp":
            for file in tmp_path.glob(arguments[0]):
                shutil.copy(file, tmp_path / arguments[1])
        elif arguments[0] in ("serve", "join") and "--dry-run" not in arguments:
            running.append(process := spawn(arguments))
            until(lambda p=process: "Listening" in p.output or "joined" in p.output or p.ended())
        else:
            if arguments[0] == "predict":
                outputs["run"] = [process.wait() for process in running]
            outputs[arguments[0]] = spawn(arguments).wait()

    assert "The coordinator's plan" in outputs["join"]
    assert "tolerates 1 Byzantine of 4" in outputs["run"][0]
    assert len(outputs["run"]) == 5
    assert all(float(re.search(r"test_auroc +(\S+)", text)[1]) > 0.8 for text in outputs["run"])
    assert len({path.read_bytes() for path in tmp_path.glob("runs/*/model.safetensors")}) == 1
    assert "self-reported" in (tmp_path / "runs/hub/report.html").read_text()
    assert (tmp_path / "predictions.csv").read_text().startswith("prediction,")
    assert "Revoked va" in outputs["provision"]

    # The Python samples, as a second run. Cleveland is enough under the plain mean.
    serving, joining = re.findall(r"```py\n(.*?)```", guide, re.DOTALL)
    alone = 'network.parties = ["cleveland"]\nrounds = 3\n'
    table = (tmp_path / "heart.toml").read_text().replace("byzantine = 1", "byzantine = 0")
    (tmp_path / "heart.toml").write_text(re.sub(r"rounds = \d+\n", alone, table))
    for process in [spawn(partial(exec, code, {})) for code in (serving, joining)]:
        process.wait()


def test_ctrl_c_while_waiting_leaves_folders_that_can_be_used_again(consortium, spawn):
    ids, address = consortium.identities, free_address()
    serving = ["serve", "--identity", ids / "coordinator", "--listen", address, "--out", "hub"]
    joining = ["join", address, "--identity", ids / "ann", "--data", "builtin:iris", "--out", "ann"]
    for _ in range(2):
        members = spawn(serving), spawn(joining)
        until(lambda first=members[0]: "ann: joined" in first.output or first.ended())
        for member in members:
            member.kill(signal.SIGINT)
            assert "Traceback" not in member.wait(130)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("method.name=btard-sgd", "share"),
        ("attack.name=alie", "attacks are for simulations"),
        ("eval_parties=2", "for simulations"),
        ("parties.count=3", "there are 5 parties"),
        ('network.parties=["ann","zed"]', "'zed'"),
        ("network.least=6", "there are 5 parties"),
        ("network.deadline=0", "network.deadline"),
        ("data.party=site", "each party brings its own"),
        ("--listen 7443", "HOST:PORT"),
        ("--identity identities/ann", "not of a coordinator"),
        ("--out identities", "not empty"),
        ("--out identities --resume", "holds no run"),
    ],
)
def test_serve_refuses_what_cannot_work(consortium, command, arguments, message):
    usual = "--identity identities/coordinator --listen 127.0.0.1:0 --out hub"
    done = command("serve", *usual.split(), *arguments.split())
    assert done.returncode == 2
    assert message in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data none.csv", "no such file"),
        ("--read label=x", "cannot set data.label"),
        ("--listen 127.0.0.1:0", "only serverless parties listen"),
        ("--model net.py:build", "has no custom one"),
        ("--max-epsilon 3", "sets no privacy.epsilon"),
        ("--require-secure-aggregation", "requires secure aggregation"),
        ("--out identities", "not empty"),
    ],
)
def test_join_refuses_what_cannot_work(consortium, command, arguments, message):
    consortium.serve({})
    usual = "--identity identities/ann --data builtin:iris --out ann"
    done = command("join", consortium.address, *usual.split(), *arguments.split())
    assert done.returncode == 2
    assert message in done.stderr


def test_a_port_in_use_is_not_shared(consortium, command):
    consortium.serve({})
    usual = "--identity identities/coordinator --out hub --listen"
    assert "cannot listen" in command("serve", *usual.split(), consortium.address).stderr


def test_a_custom_model_runs_from_the_partys_own_file(consortium, tmp_path):
    for name in ("theirs", "mine"):
        code = "import torch\ndef build(width): return torch.nn.Linear(width, 1)\n"
        (tmp_path / f"{name}.py").write_text(code)
    consortium.serve({"rounds": 2, "model": {"name": f"{tmp_path}/theirs.py:build", "width": 6}}, 1)
    party = consortium.join("ann", SHARES[0], model=f"{tmp_path}/mine.py:build")
    assert torch.equal(weights(party.result(PATIENCE)), weights(consortium.result()))
    assert "theirs" not in (tmp_path / "ann/experiment.toml").read_text()


def test_a_failed_set_up_is_explained_only_to_the_coordinator(consortium):
    consortium.serve({}, count=2)
    consortium.join_all([(features, 0 * labels) for features, labels in SHARES[:2]])
    with pytest.raises(phalanx.InputError):
        consortium.result()
    with pytest.raises(phalanx.RunError, match="failed in set-up; the coordinator has the details"):
        consortium.parties["ann"].result(PATIENCE)


def test_the_start_waits_for_a_party_whose_file_did_not_fit(consortium):
    consortium.serve({"rounds": 3}, count=3)
    consortium.join_all([*SHARES[:2], classification(features=3)[0]])
    with pytest.raises(phalanx.InputError):
        consortium.parties["cy"].result(PATIENCE)
    consortium.join("cy", SHARES[2])
    assert consortium.result().summary["network"]["parties"][2]["replies"] == 3


def test_a_finished_run_can_be_made_longer_but_not_changed(consortium):
    table = {"method": {"name": "br-sgdm", "lr": 0.1}}
    consortium.serve(table | {"rounds": 4}, count=3)
    consortium.join_all(SHARES[:3])
    consortium.result()
    for party in consortium.parties.values():
        party.result(PATIENCE)

    with pytest.raises(phalanx.InputError, match=r"cannot resume with method\.lr"):
        consortium.serve({"method": {"name": "br-sgdm", "lr": 0.2}}, 3, True).result(PATIENCE)
    consortium.serve(table | {"rounds": 9}, count=3, resume=True)
    with pytest.raises(phalanx.InputError, match="the data has changed"):
        consortium.join("ann", SHARES[4], resume=True).result(PATIENCE)
    consortium.join_all(SHARES[:3], resume=True)
    simulated = phalanx.train("logistic", SHARES[:3], rounds=9, **table)
    torch.testing.assert_close(weights(consortium.result()), weights(simulated))


@pytest.mark.parametrize(
    "table",
    [
        {},
        {
            "data": {"features": 6, "classes": [0, 1]},
            "privacy": {"unit": "record", "epsilon": 3.0},
        },
    ],
    ids=["plain", "private"],
)
def test_a_run_resumes_from_its_own_resolved_experiment(consortium, table):
    """The parties stay up throughout, and would leave if the plan seemed to have changed."""
    table = table | {"rounds": 8, "eval_every": 4}
    first = consortium.serve(
        table, 3, callback=lambda row: row["round"] and consortium.server.stop()
    )
    consortium.join_all(SHARES[:3])
    assert isinstance(first.exception(PATIENCE), KeyboardInterrupt)
    consortium.serve(tomllib.loads((consortium.out / "experiment.toml").read_text()), 3, True)
    for party in consortium.parties.values():
        assert party.result(PATIENCE).summary["rounds"] == 8
