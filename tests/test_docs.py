"""Every sample in the manual runs.

A block that starts with `# NAME.toml` or `# NAME.py` is saved under that name. Other Python blocks
are executed, and so is each `phalanx` line of a shell block.
"""

import os
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest

from tests.combinations import compatibility
from tests.reference import reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC = r"[\w.-]+\.bz2|processed\.\w+\.data|t10k-[\w-]+\.gz|bank\.csv|mammography\.csv"


def blocks(page):
    return re.findall(
        r"^```(python|toml|sh)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE
    )


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.name)
def test_samples_run(page, command, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    if re.search(PUBLIC, "".join(code for _, code in blocks(page))):
        if "PHALANX_DATA" not in os.environ:
            pytest.skip("needs the public data in the folder that PHALANX_DATA names")
        for file in Path(os.environ["PHALANX_DATA"]).glob("*/*"):
            (tmp_path / file.name).symlink_to(file)
    scope = {"__name__": "sample"}
    for language, code in blocks(page):
        if named := re.match(r"# ([\w.-]+\.(toml|py))\n", code):
            (tmp_path / named[1]).write_text(code)
        elif language == "python":
            exec(compile(code, page.name, "exec"), scope)
        elif language == "toml":
            tomllib.loads(code)
        else:
            for line in re.findall(r"^phalanx (.*)", code.replace("\\\n", " "), re.MULTILINE):
                done = command(*shlex.split(line, comments=True))
                assert done.returncode == 0, f"phalanx {line}\n{done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("write", [reference, compatibility])
def test_generated_pages_are_current(write):
    assert (ROOT / f"docs/{write.__name__}.md").read_text() == write(), "run: make docs"
