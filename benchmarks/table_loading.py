"""Loading and encoding a CSV file of 30 mixed columns, against pandas and scikit-learn.

python -m benchmarks.table_loading [ROWS]

Each reading is a fresh process. Imports count neither towards its time nor towards its memory,
which is the growth of its peak resident size (Linux only).
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import print_table

NUMERIC, LEVELS = 20, [2, 3, 4, 5, 6, 8, 10, 12, 20, 30]


def write_table(path: Path, rows: int) -> None:
    """Whole and decimal numbers, words, and a label. One number in fifty is missing."""
    import duckdb

    def draw(salt: int, size: int) -> str:
        return f"(hash(hash(i) // 64 + {salt}) % {size})"

    numbers = [f"{draw(c, 10**5)}{' / 100' if c % 2 else ''}" for c in range(NUMERIC)]
    columns = [
        *(f"if({draw(100 + c, 50)} = 0, null, {n}) as x{c}" for c, n in enumerate(numbers)),
        *(f"'level ' || {draw(200 + c, size)} as k{c}" for c, size in enumerate(LEVELS)),
        f"if({draw(300, 4)} = 0, 'yes', 'no') as outcome",
    ]
    duckdb.sql(f"select {', '.join(columns)} from range({rows}) as t(i)").write_csv(str(path))


def phalanx_loader() -> Callable[[str], Any]:
    """Reads, deals among five parties, summarises, agrees and encodes, as a run does."""
    import torch

    import phalanx.data.tables.delimited  # noqa: F401
    from phalanx.core.random import Key
    from phalanx.data.holdings import deal
    from phalanx.data.read import load
    from phalanx.data.schema import agree
    from phalanx.data.settings import DataSettings
    from phalanx.data.shares import Shares

    def run(path: str) -> Any:
        declared = DataSettings(train=path)
        holdings = deal(*load(declared), declared, 5, 5, Key.from_seed(0))
        told = holdings.summaries(declared, "classes")
        schema = agree(told["train"], told["test"], declared, "classes", 1)
        holdings.check_labels(schema, declared)
        return Shares.encode(holdings.train, schema, torch.float64, torch.device("cpu")).features

    return run


def peer_loader(engine: str) -> Callable[[str], Any]:
    """Tuned: the columns' types are declared, and the result is sparse like ours."""
    import pandas
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    def run(path: str) -> Any:
        words = [f"k{c}" for c in range(len(LEVELS))]
        kinds = dict.fromkeys([*words, "outcome"], "category")
        kinds |= {f"x{c}": "float64" for c in range(NUMERIC)}
        frame = pandas.read_csv(path, dtype=kinds, engine=engine)
        numbers = make_pipeline(SimpleImputer(copy=False), StandardScaler(copy=False))
        return make_column_transformer(
            (numbers, [f"x{c}" for c in range(NUMERIC)]),
            (OneHotEncoder(handle_unknown="ignore"), words),
            sparse_threshold=1,
        ).fit_transform(frame)

    return run


def kilobytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(tool: str, path: str) -> None:
    run = phalanx_loader() if tool == "phalanx" else peer_loader(tool)
    before, start = kilobytes("VmRSS"), time.perf_counter()
    shape = run(path).shape
    print(json.dumps([time.perf_counter() - start, (kilobytes("VmHWM") - before) / 1024, shape]))


def rows(most: int) -> Iterator[list[object]]:
    from importlib.util import find_spec

    tools = {"phalanx": "Phalanx", "c": "pandas, C parser"}
    if find_spec("pyarrow"):
        tools["pyarrow"] = "pandas, Arrow parser"
    with tempfile.TemporaryDirectory() as folder:
        for count in (most // 10, most):
            write_table(path := Path(folder, "table.csv"), count)
            for tool, name in tools.items():
                command = [sys.executable, "-m", "benchmarks.table_loading", tool, str(path)]
                seconds, megabytes, shape = json.loads(subprocess.check_output(command))
                assert shape == [count, NUMERIC + sum(LEVELS)]
                yield [f"{count:,}", name, seconds, round(megabytes)]


if __name__ == "__main__":
    if len(sys.argv) == 3:
        measure(*sys.argv[1:])
    else:
        most = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
        print_table(["rows", "tool", "seconds", "peak MiB"], rows(most))
