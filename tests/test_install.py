"""Phalanx works as a stranger installs it: outside the checkout, in a read-only folder.

To be quick, an environment links to the installed copies of just those libraries that the wheel
requires. `make test-install` also tries each extra, and lets pip install from a git URL.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
JOB = "run data.train=builtin:iris data.scale=standard attack=alie rounds=20 --out run"
EXTRAS = {
    "network": "provision identities --host localhost --parties a,b",
    "privacy": "run data.train=builtin:iris privacy.secure_aggregation=true parties.byzantine=0 "
    "method=sgd rounds=2 --out masked",
    "proxy": f"proxy release {ROOT}/examples/proxy_workloads.py:federated_round --out release.json",
}
thorough = pytest.mark.skipif("PHALANX_THOROUGH" not in os.environ, reason="see make test-install")


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")
    litter = shutil.ignore_patterns("__pycache__", "*.egg-info")
    shutil.copytree(ROOT / "src", folder / "src", ignore=litter)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    pip("wheel", "--no-deps", "--wheel-dir", folder, folder)
    [built] = folder.glob("*.whl")
    return built


def link_requirements(distribution, extras, site, seen):
    for requirement in map(Requirement, distribution.requires or ()):
        marker, key = requirement.marker, (requirement.name, frozenset(requirement.extras))
        if key in seen or (marker and not any(marker.evaluate({"extra": e}) for e in extras)):
            continue
        seen.add(key)
        needed = metadata.distribution(requirement.name)
        for top in {file.parts[0] for file in needed.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(needed.locate_file(top))
        link_requirements(needed, {"", *requirement.extras}, site, seen)


class Environment:
    def __init__(self, folder):
        self.prefix, self.home = folder / "venv", folder / "home"
        self.home.mkdir()
        venv.create(self.prefix, symlinks=True)
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": str(self.prefix)}))

    def install(self, *arguments):
        pip("--python", self.prefix / "bin/python", "install", *arguments)
        for folder in (self.site / "phalanx").glob("**/"):
            folder.chmod(0o555)

    def install_linked(self, wheel, extra=""):
        self.install("--no-deps", "--no-index", wheel)
        [ours] = metadata.distributions(name="phalanx", path=[str(self.site)])
        link_requirements(ours, {"", extra}, self.site, set())

    def __call__(self, line):
        # Without this capability, root too is kept out of a read-only folder.
        unprivileged = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
        return subprocess.run(
            [*unprivileged, self.prefix / "bin/phalanx", *line.split()],
            cwd=self.home,
            env={"HOME": str(self.home), "PATH": os.environ["PATH"], "OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
        )

    def assert_trains(self):
        done = self(JOB)
        assert done.returncode == 0, done.stderr
        assert "<img" in (self.home / "run/report.html").read_text()
        assert not list((self.site / "phalanx").rglob("*.nbi"))
        assert list(self.home.rglob("*.nbi")), "kernels are cached in the user's own folder"


def test_the_wheel_trains_and_names_each_missing_extra(wheel, tmp_path):
    environment = Environment(tmp_path)
    environment.install_linked(wheel)
    environment.assert_trains()
    for extra, line in (EXTRAS | {"ray": f"{JOB}-on-ray --ray 127.0.0.1:1"}).items():
        refused = environment(line)
        assert refused.returncode == 2, refused.stderr
        assert f"pip install 'phalanx[{extra}]'" in refused.stderr


def test_the_wheel_holds_every_file_of_the_package(wheel, tmp_path):
    shutil.unpack_archive(wheel, tmp_path, "zip")

    def files(folder):
        found = (path for path in (folder / "phalanx").rglob("*") if path.is_file())
        return {path.relative_to(folder) for path in found if "__pycache__" not in path.parts}

    assert files(tmp_path) == files(ROOT / "src")


@thorough
@pytest.mark.parametrize("extra", [*EXTRAS, "ray"])
def test_each_extra_is_enough_alone(wheel, tmp_path, extra):
    environment = Environment(tmp_path)
    environment.install_linked(wheel, extra)
    done = environment(EXTRAS.get(extra, JOB))
    assert done.returncode == 0, done.stderr


@thorough
def test_pip_installs_from_a_git_url(tmp_path):
    environment = Environment(tmp_path)
    environment.install("--constraint", ROOT / "constraints.txt", f"git+{ROOT.as_uri()}")
    environment.assert_trains()
