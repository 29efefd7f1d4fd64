"""Choose the reader for a file by its name. Each reader's libraries load only if it is used."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from phalanx.core import limits
from phalanx.core.errors import InputError, suggestion
from phalanx.data.arrays import from_pair
from phalanx.data.files import open_text, plain_name
from phalanx.data.images import read_idx, read_npz
from phalanx.data.names import fold
from phalanx.data.settings import DataSettings, Format
from phalanx.data.source import Source
from phalanx.data.tables.cells import Sheet
from phalanx.data.tables.table import Table, label_position

BUILTIN = "builtin:"
_BUNDLED = ("breast-cancer", "diabetes", "digits", "iris", "wine")
_NAMES: dict[Format, str] = {
    "csv": r"\.(csv|tsv|tab|psv)$",
    "xlsx": r"\.xls[xm]$",
    "parquet": r"\.(parquet|pq)$",
    "npz": r"\.npz$",
    "idx": r"[-._]idx\d",
    "libsvm": r"\.(libsvm|svm|svmlight)$",
}
_LIBSVM_LINE = re.compile(r"\s*[^\s;|]+\s+(qid|\d+):\S+(\s|$)")
_TABLE_KEYS = (
    *("label", "party", "group", "ignore", "numeric", "categorical"),
    *("delimiter", "decimal", "skip", "header", "columns", "missing", "sheet"),
)


class Loaded(NamedTuple):
    """An experiment's rows: one source to split, or one for each party; and any test rows."""

    train: Source | Sequence[Source]
    test: Sequence[Source]


def load(declared: DataSettings) -> Loaded:
    """Read the files that the `[data]` table names."""
    if not declared.train:
        raise InputError("data.train is required: a file, a list of files, or builtin:digits")
    files = (declared.train,) if isinstance(declared.train, str) else declared.train
    tests = (declared.test,) if isinstance(declared.test, str) else declared.test or ()
    contents = {file: read_rows(file, declared) for file in dict.fromkeys((*files, *tests))}
    if sheets := [rows for file in files if isinstance(rows := contents[file], Sheet)]:
        declared = _with_label(declared, sheets)
    sources = {file: _source(rows, declared) for file, rows in contents.items()}
    train, test = [sources[file] for file in files], [sources[file] for file in tests]
    if declared.party is not None:
        return _by_party(train, test, declared.party)
    return Loaded(train[0] if isinstance(declared.train, str) else train, test)


def read(location: str, declared: DataSettings) -> Source:
    """The rows of a file, or of a data set that scikit-learn bundles."""
    return _source(read_rows(location, declared), declared)


def read_rows(location: str, declared: DataSettings) -> Source | Sheet:
    """A file's content. A table's columns have no roles yet, so it need not have a label."""
    if location.startswith(BUILTIN):
        return _bundled(location.removeprefix(BUILTIN).replace("_", "-"))
    path = Path(location)
    limits.check_file(path)
    match declared.format or _format(path, declared):
        case "npz":
            return read_npz(path)
        case "idx":
            return read_idx(path)
        case "libsvm":
            from phalanx.data.libsvm import read_libsvm

            return read_libsvm(path, declared.encoding)
        case "xlsx":
            from phalanx.data.tables.workbook import read_workbook

            return read_workbook(path, declared)
        case "parquet":
            from phalanx.data.tables.parquet import read_parquet

            return read_parquet(path, declared)
        case "csv":
            from phalanx.data.tables.delimited import read_delimited

            return read_delimited(path, declared)


def _format(path: Path, declared: DataSettings) -> Format:
    name = plain_name(path)
    for kind, pattern in _NAMES.items():
        if re.search(pattern, name):
            return kind
    if name.endswith((".xls", ".ods", ".numbers", ".json", ".jsonl", ".zst")):
        raise InputError(f"{path}: Phalanx does not read this format; save it as CSV or xlsx")
    # Both kinds go by .txt, .data, .t or no suffix at all.
    with open_text(path, declared.encoding) as file:
        return "libsvm" if any(map(_LIBSVM_LINE.match, islice(file, 100))) else "csv"


def _source(rows: Source | Sheet, declared: DataSettings) -> Source:
    if isinstance(rows, Sheet):
        return Table.of(rows, declared)
    for key in _TABLE_KEYS:
        if getattr(declared, key) is not None:
            raise InputError(f"data.{key} is for tables, and {rows.origin} is not one")
    return rows


def _with_label(declared: DataSettings, sheets: Sequence[Sheet]) -> DataSettings:
    """The settings with the label named, so that tables may order their columns differently."""
    if isinstance(declared.label, str) or not all(sheet.headed for sheet in sheets):
        return declared
    votes = Counter(fold(sheet.names[label_position(sheet, declared)]) for sheet in sheets)
    label, count = votes.most_common(1)[0]
    if 2 * count <= len(sheets):
        raise InputError(
            f"the tables put different columns last ({', '.join(map(repr, votes))}); name the "
            "one to predict in data.label"
        )
    return declared.replace(label=label)


def _by_party(train: Sequence[Source], test: Sequence[Source], column: int | str) -> Loaded:
    if len(train) > 1 or len(test) > 1:
        raise InputError("data.party needs a single file, not one per party")
    parties, *tests = (s.by_party(column) for s in (*train, *test) if isinstance(s, Table))
    if tests and tests[0].keys() == parties.keys():
        test = list(tests[0].values())
    return Loaded(list(parties.values()), test)


def _bundled(name: str) -> Source:
    if name not in _BUNDLED:
        raise InputError(f"unknown data set {BUILTIN}{name}: {suggestion(name, _BUNDLED)}")
    from sklearn import datasets

    features, labels = getattr(datasets, f"load_{name.replace('-', '_')}")(return_X_y=True)
    return from_pair(features, labels, BUILTIN + name)
