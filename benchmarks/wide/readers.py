"""Every file format, beside the library call that a user would otherwise make."""

import gzip
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import pandas
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from benchmarks.wide.jobs import chosen
from benchmarks.wide.parts import beside
from phalanx.data.read import read
from phalanx.data.settings import DataSettings

ROWS = {"small": 300, "large": 100_000}
_COLUMNS = 25
Peer = Callable[[], object]


def _frame(features: np.ndarray, labels: np.ndarray) -> pandas.DataFrame:
    return pandas.DataFrame(features).add_prefix("x").assign(y=labels)


def _csv(path: Path, features: np.ndarray, labels: np.ndarray) -> Peer:
    duckdb.from_df(_frame(features, labels)).to_csv(str(path))
    return partial(pandas.read_csv, path)


def _parquet(path: Path, features: np.ndarray, labels: np.ndarray) -> Peer:
    duckdb.from_df(_frame(features, labels)).to_parquet(str(path))
    return lambda: duckdb.read_parquet(str(path)).df()


def _xlsx(path: Path, features: np.ndarray, labels: np.ndarray) -> Peer:
    _frame(features, labels).head(2000).to_excel(path, index=False)
    return partial(pandas.read_excel, path)


def _libsvm(path: Path, features: np.ndarray, labels: np.ndarray) -> Peer:
    dump_svmlight_file(features * (features > 0.5), labels, str(path))
    return partial(load_svmlight_file, str(path))


def _npz(path: Path, features: np.ndarray, labels: np.ndarray) -> Peer:
    np.savez(path, x=features, y=labels)
    return lambda: dict(np.load(path))


def _idx(path: Path, features: np.ndarray, labels: np.ndarray) -> Peer:
    pixels = np.tile(features * 255, 4).astype(np.uint8).reshape(-1, 10, 10)
    files = {path: pixels, path.with_name("rows-labels-idx1-ubyte.gz"): labels.astype(np.uint8)}
    for file, array in files.items():
        head = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        file.write_bytes(gzip.compress(head + array.tobytes(), 1))
    return lambda: np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8) / np.float32(255)


FORMATS = {
    "csv": ("rows.csv", _csv),
    "parquet": ("rows.parquet", _parquet),
    "xlsx": ("rows.xlsx", _xlsx),
    "libsvm": ("rows.libsvm", _libsvm),
    "npz": ("rows.npz", _npz),
    "idx": ("rows-images-idx3-ubyte.gz", _idx),
}


def _cell(name: str, rows: int) -> str:
    rng = np.random.default_rng(0)
    file, write = FORMATS[name]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, file)
        peer = write(path, rng.random((rows, _COLUMNS)).round(4), rng.integers(2, size=rows))
        return beside(partial(read, str(path), DataSettings()), peer)


def readers(words: list[str]) -> Iterator[list[str]]:
    """Milliseconds to read and check a file (and the multiple of the peer's reading alone)."""
    sizes = chosen(ROWS, words)
    yield ["format", *sizes]
    for name in chosen(FORMATS, words):
        yield [name, *(_cell(name, ROWS[size]) for size in sizes)]
