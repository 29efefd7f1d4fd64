import csv
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import time

import numpy as np
import pytest
import tomli_w

import phalanx
from phalanx.experiment import minimum
from phalanx.experiment.sweeps import cell
from phalanx.experiment.sweeps.grid import cells_of, with_overrides
from phalanx.report.cells import best_groups, read_sweep
from phalanx.report.record import Record
from tests.problems import classification


@pytest.fixture
def base(tmp_path):
    features, labels = classification(parties=1, rows=100)[0]
    lines = (
        f"{label} " + " ".join(f"{i + 1}:{value}" for i, value in enumerate(row))
        for row, label in zip(features, labels, strict=True)
    )
    (tmp_path / "rows.svm").write_text("\n".join(lines))
    data = {"train": str(tmp_path / "rows.svm")}
    return {"rounds": 20, "eval_every": 5, "data": data, "objective": {"l2": 0.1}}


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_grids_multiply_lists_add_and_repeats_merge(base):
    grids = [
        {"seed": [0, 1], "method": {"lr": [0.1, 0.2]}},
        {"method.lr": [0.2, 0.3], "seed": [1]},
    ]
    values = [cell.values for cell in cells_of(base | {"sweep": grids})]
    expected = [(0, 0.1), (0, 0.2), (1, 0.1), (1, 0.2), (1, 0.3)]
    assert [(v["seed"], v["method.lr"]) for v in values] == expected


def test_a_part_swept_by_name_takes_only_its_own_keys(base):
    grid = {"attack.name": ["none", "alie", "ipm"], "attack.factor": [1.0, 2.0]}
    table = base | {"attack": {"name": "alie", "z": 1.5, "count": 1}, "sweep": grid}
    assert [cell.table.get("attack") for cell in cells_of(table)] == [
        None,
        {"name": "alie", "z": 1.5, "count": 1},
        {"name": "ipm", "factor": 1.0, "count": 1},
        {"name": "ipm", "factor": 2.0, "count": 1},
    ]


def test_overrides_pin_and_add_keys(base):
    grid = {"seed": [0, 1], "method": ["sgd", {"name": "br-sgdm", "lr": 9.0}]}
    overrides = ["seed=7", "method.lr=0.5", "sweep.rounds=[1,2]"]
    tables = [cell.table for cell in cells_of(with_overrides(base | {"sweep": grid}, overrides))]
    assert [(t["seed"], t["method"]["lr"], t["rounds"]) for t in tables] == [
        (7, 0.5, 1),
        (7, 0.5, 2),
    ] * 2


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"method.lrr": [0.1]}, "unknown key method.lrr"),
        ({"sed": [0, 1]}, "did you mean 'seed'"),
        ({"attack.name": ["alie", "ipm"], "attack.zz": [1]}, "unknown key attack.zz"),
        ({"seed": []}, "sweep.seed is an empty list"),
        ({"seed": 3}, "sweep.seed must be a list"),
        ([], "nothing to sweep"),
        ("seed", "must be a .sweep. table"),
        ({"parties.byzantine": [1, 3]}, r"needs at least 7 .*parties.byzantine = 3"),
        ({"parties.count": [5, 500]}, r"too few for 500 .*parties.count = 500"),
        ({"data.test": ["missing.svm"]}, "missing.svm"),
        ({"seed": list(range(400)), "rounds": list(range(400))}, "160,000 cells"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_written(base, tmp_path, grid, message):
    with pytest.raises(phalanx.InputError, match=message):
        phalanx.sweep(base | {"sweep": grid}, out=tmp_path / "out", jobs=1)
    assert not (tmp_path / "out").exists()


def test_other_files_are_never_overwritten(base, tmp_path):
    with pytest.raises(phalanx.InputError, match="other than a sweep"):
        phalanx.sweep(base | {"sweep": {"seed": [0]}}, out=tmp_path, jobs=1)


def test_cells_equal_single_runs_and_the_data_is_read_once(base, tmp_path, monkeypatch):
    reads, load = [], cell.load
    monkeypatch.setattr(cell, "load", lambda declared: reads.append(1) or load(declared))
    grid = {"seed": [0, 1], "data.split": ["iid", "replicate"]}
    outcomes = phalanx.sweep(base | {"sweep": grid}, out=tmp_path / "out", jobs=1)
    assert len(reads) == 1
    for outcome in outcomes:
        record = Record.read(tmp_path / "out" / outcome.cell.name)
        assert record.summary["final"] == phalanx.run(outcome.cell.table).summary["final"]


def test_a_restart_skips_what_is_done_but_not_what_changed(base, tmp_path):
    def skipped(*overrides):
        table = base | {"sweep": {"seed": [0, 1]}}
        return [o.skipped for o in phalanx.sweep(table, overrides, out=tmp_path / "out", jobs=1)]

    assert skipped() == [False, False]
    assert skipped("sweep.seed=[0,1,2]") == [True, True, False]
    assert skipped("rounds=21") == [False, False]
    with (tmp_path / "rows.svm").open("a") as file:
        file.write("\n1 1:0.5")
    assert skipped() == [False, False]


def test_two_sweeps_cannot_share_a_folder(base, tmp_path):
    import filelock

    with (
        filelock.FileLock(tmp_path / "out" / ".lock"),
        pytest.raises(phalanx.InputError, match="another sweep"),
    ):
        phalanx.sweep(base | {"sweep": {"seed": [0]}}, out=tmp_path / "out", jobs=1)


ATTACKS = """
import os, pathlib, time
from phalanx.attacks import Attack

class Raises(Attack):
    def forge(self, view):
        raise ValueError("=1+1 <b>boom</b>")

class Exits(Attack):
    def forge(self, view):
        os._exit(7)

class Hangs(Attack):
    def forge(self, view):
        marker = pathlib.Path(__file__).with_name("pid")
        if not marker.exists():
            marker.write_text(str(os.getpid()))
            time.sleep(600)
        return view.honest[0]
"""


def test_failures_are_recorded_and_the_report_compares_the_rest(base, tmp_path, command):
    (tmp_path / "attacks.py").write_text(ATTACKS)
    grid = {
        "method.name": ["byz-vr-marina", "br-sgdm"],
        "attack.name": ["none", "alie"],
        "method.lr": [1e4, 0.3, 0.001],
        "seed": [0, 1],
    }
    table = base | {"sweep": [grid, {"attack.name": ["attacks.py:Raises"]}]}
    (tmp_path / "grid.toml").write_text(tomli_w.dumps(table))
    done = command("sweep", "grid.toml", "--out", "out", "--jobs", 1)
    assert done.returncode == 1
    assert "8 diverged, 16 finished, 1 failed" in done.stdout
    assert "boom" in done.stderr

    out = tmp_path / "out"
    runs, best = rows_of(out / "runs.csv"), rows_of(out / "best.csv")
    assert len(runs) == 25
    assert [row["method.lr"] for row in best] == ["0.3"] * 4
    keys = ("method.name", "attack.name", "method.lr")
    for row in best:
        folders = [run["folder"] for run in runs if all(run[key] == row[key] for key in keys)]
        summaries = [json.loads((out / name / "summary.json").read_text()) for name in folders]
        gaps = [summary["final"]["loss"] - summary["minimum"] for summary in summaries]
        assert float(row["gap mean"]) == pytest.approx(statistics.mean(gaps))
        assert float(row["gap sd"]) == pytest.approx(statistics.stdev(gaps))
    page = (out / "report.html").read_text()
    assert page.count("<img") == 4
    assert "&lt;b&gt;boom" in page
    figures = sorted((out / "figures").iterdir())
    assert [path.read_bytes()[:4] for path in figures] == [b"%PDF"] * 4

    assert "did you mean 'loss'" in command("report", "out", "--metric", "los").stderr
    assert command("report", out / runs[0]["folder"]).returncode == 0
    assert 'alt="f - f*"' in (out / runs[0]["folder"] / "report.html").read_text()
    assert command("report", tmp_path).returncode == 2
    assert "phalanx sweep" in command("run", "grid.toml").stderr


def test_text_stays_text_in_the_tables():
    from phalanx.report.cells import Run
    from phalanx.report.sweep import sweep_files

    run = Run("cell", {"data.label": "=cmd()", "attack.z": -1.0}, "failed", "@boom")
    (row,) = csv.DictReader(sweep_files("x", [run])["runs.csv"].decode().splitlines())
    assert (row["data.label"], row["attack.z"], row["message"]) == ("'=cmd()", "-1.0", "'@boom")


def test_a_damaged_cell_is_listed_and_spoils_nothing_else(base, tmp_path):
    outcomes = phalanx.sweep(base | {"sweep": {"seed": [0, 1]}}, out=tmp_path / "out", jobs=1)
    (tmp_path / "out" / outcomes[0].cell.name / "metrics.csv").write_text("")
    runs = read_sweep(tmp_path / "out")
    assert [run.status for run in runs] == ["unreadable", "finished"]
    assert [len(group.runs) for group in best_groups(runs, "loss")] == [1]


def test_the_minimum_is_that_of_the_normal_equations(tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(50, 4)), rng.normal(size=50)
    best = np.linalg.solve(x.T @ x / 50 + 0.1 * np.eye(4), x.T @ y / 50)
    model, objective = {"name": "linear", "bias": False}, {"name": "squared-error", "l2": 0.1}
    result = phalanx.train(model, [(x, y)] * 3, objective=objective, rounds=1, out=tmp_path / "a")
    expected = np.mean((x @ best - y) ** 2) / 2 + 0.05 * best @ best
    assert result.summary["minimum"] == pytest.approx(expected, abs=1e-14)


def test_each_problem_has_its_own_minimum_whatever_the_clock_says(base, tmp_path, monkeypatch):
    def minima(name):
        grid = {"objective.l2": [0.1, 0.2], "method.name": ["sgd", "page"]}
        phalanx.sweep(base | {"sweep": grid}, out=tmp_path / name, jobs=1)
        return [run.record.summary["minimum"] for run in read_sweep(tmp_path / name)]

    first = minima("first")
    assert first[0] == first[1] < first[2] == first[3]
    minimum._known.clear()
    monkeypatch.setattr(time, "process_time", itertools.count(step=1000).__next__)
    assert minima("again") == first


def test_a_dead_worker_and_a_killed_sweep_lose_no_finished_run(base, tmp_path):
    (tmp_path / "attacks.py").write_text(ATTACKS)
    names = ["attacks.py:Exits", "alie", "ipm", "attacks.py:Hangs"]
    (tmp_path / "grid.toml").write_text(tomli_w.dumps(base | {"sweep": {"attack.name": names}}))
    out, marker = tmp_path / "out", tmp_path / "pid"
    arguments = ["sweep", tmp_path / "grid.toml", "--out", out, "--jobs", "2"]
    with subprocess.Popen([sys.executable, "-m", "phalanx", *arguments]) as sweep:
        try:
            while not (
                marker.exists()
                and len(list(out.glob("*/summary.json"))) == 2
                and list(out.glob("*/failure.txt"))
            ):
                assert sweep.poll() is None
                time.sleep(0.1)
        finally:
            sweep.send_signal(signal.SIGKILL)
    runs = read_sweep(out)
    assert [run.status for run in runs] == ["failed", "finished", "finished", "not run"]
    assert "exit status 7" in runs[0].message
    assert ends(int(marker.read_text()))

    kept = json.dumps([*names[1:3], f"{tmp_path / 'attacks.py'}:Hangs"])
    again = phalanx.sweep(tmp_path / "grid.toml", [f"sweep.attack.name={kept}"], out=out, jobs=1)
    assert [(o.status, o.skipped) for o in again] == [("finished", True)] * 2 + [
        ("finished", False)
    ]


def ends(pid):
    for _ in range(300):
        state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
        if not state.strip() or state.startswith(b"Z"):
            return True
        time.sleep(0.1)
    os.kill(pid, signal.SIGKILL)
    return False


def test_the_audit_tries_every_attack_that_fits_and_names_the_worst(base, tmp_path, command):
    table = base | {"method": "sgd", "attack": {"name": "ipm", "factor": 30.0, "count": 2}}
    (tmp_path / "one.toml").write_text(tomli_w.dumps(table))
    done = command("audit", "one.toml", "--out", "out", "--jobs", 1)
    runs = {run.values.get("attack.name"): run for run in read_sweep(tmp_path / "out")}
    assert {None, "alie", "label-flip"} <= runs.keys()
    assert "false-accuser" not in runs
    assert runs["ipm"].record.settings["attack"]["factor"] == 30.0
    assert runs["alie"].record.settings["attack"]["count"] == 2
    worst = runs[done.stdout.rpartition("The worst attack is ")[2].partition(",")[0]]
    losses = [run.final("loss") for run in runs.values()]
    assert worst.status == "diverged" or worst.final("loss") == np.max(losses)
    assert command("audit", "one.toml", "method.lrr=1").returncode == 2
