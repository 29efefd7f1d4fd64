"""The a9a grid of Byz-VR-MARINA's authors, through `phalanx sweep` on every core.

    python -m benchmarks.paper_grid [--out DIR] [--figures DIR] [key=value ...]

Overrides cut the grid down: `seed=123 method.lr=0.05` runs a ninth of it.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import data_path, print_table
from phalanx.report.cells import LR, best_groups, read_sweep
from phalanx.report.comparison import Comparison, comparisons, curves

GRID = Path(__file__).parents[1] / "examples" / "paper" / "grid.toml"


def cell(comparison: Comparison, defence: str, attack: str) -> str:
    group = comparison.groups[defence, attack]
    lr = f" ({group.values[LR]:g})" if LR in group.values else ""
    return "diverged" if group.diverged else f"{group.final('gap')[0]:.0e}{lr}"


def run(out: Path, overrides: list[str], figures: Path | None) -> None:
    if out.exists():
        sys.exit(f"{out} exists, and a timing must start from nothing")
    data = f"data.train={data_path('libsvm/a9a.bz2')}"
    start = time.time()
    command = [sys.executable, "-m", "phalanx", "sweep", GRID, data, *overrides, "--out", out]
    subprocess.run(command, check=True, stdout=sys.stderr)
    total = time.time() - start
    running = max(path.stat().st_mtime for path in out.glob("*/summary.json")) - start

    runs = read_sweep(out)
    rounds = sum(run.record.summary["rounds"] for run in runs)
    inside = sum(run.record.summary["train_seconds"] for run in runs)
    header = ["runs", "rounds", "in rounds (core-s)", "all runs (s)", "with the report (s)"]
    print_table(header, [[len(runs), f"{rounds:,}", inside, running, total]])

    for comparison in comparisons(best_groups(runs, "gap")):
        print(f"\n{comparison.title}: mean final f - f* (best step size)\n")
        attacks = comparison.attacks
        rows = ([d, *(cell(comparison, d, a) for a in attacks)] for d in comparison.defences)
        print_table(["defence", *attacks], rows)
        if figures is not None:
            settings = next(iter(comparison.groups.values())).runs[0].record.settings
            name = f"paper-{settings['data']['split']}-{settings['compressor']['name']}.png"
            figures.mkdir(parents=True, exist_ok=True)
            curves(comparison, "gap", "round").savefig(figures / name, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--out", type=Path, help="keep the sweep in this new folder")
    parser.add_argument("--figures", type=Path, help="write the manual's figures to this folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run(options.out or Path(scratch, "grid"), options.overrides, options.figures)
