import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    max_examples=30,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

# A script for Flower to run, which is not always installed.
collect_ignore = ["runners/flower_app.py"]

# Test workers share the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def public_data():
    """Gives the path of a public data file, or skips the test if it is not on this machine."""

    def find(name):
        path = Path(os.environ.get("PHALANX_DATA", "")).resolve() / name
        if not path.exists():
            pytest.skip(f"needs {name} in the folder that PHALANX_DATA names")
        return str(path)

    return find


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `phalanx ...` through its real entry point, in this process and a scratch folder."""
    from phalanx.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["phalanx", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return subprocess.CompletedProcess(arguments, stop.value.code or 0, *capsys.readouterr())

    return run
