"""Choose the reader for a file by its name."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from phalanx.core.errors import InputError, suggestion
from phalanx.data.arrays import from_pair
from phalanx.data.files import plain_name
from phalanx.data.images import read_idx, read_npz
from phalanx.data.settings import DataSettings
from phalanx.data.source import Source

BUILTIN = "builtin:"
_BUNDLED = ("breast-cancer", "diabetes", "digits", "iris", "wine")


class Loaded(NamedTuple):
    """An experiment's rows: one source to split, or one for each party; and any test rows."""

    train: Source | Sequence[Source]
    test: Sequence[Source]


def load(declared: DataSettings) -> Loaded:
    """Read the files that the `[data]` table names."""
    if not declared.train:
        raise InputError("data.train is required: a file, a list of files, or builtin:digits")
    tests = (declared.test,) if isinstance(declared.test, str) else declared.test or ()
    if isinstance(declared.train, str):
        return Loaded(read(declared.train, declared), [read(file, declared) for file in tests])
    train, test = ([read(file, declared) for file in files] for files in (declared.train, tests))
    return Loaded(train, test)


def read(location: str, declared: DataSettings) -> Source:
    """The rows of a file, or of a data set that scikit-learn bundles."""
    if location.startswith(BUILTIN):
        return _bundled(location.removeprefix(BUILTIN).replace("_", "-"))
    path = Path(location)
    name = plain_name(path)
    if name.endswith(".npz"):
        return read_npz(path)
    if re.search(r"[-._]idx\d", name):
        return read_idx(path)
    from phalanx.data.libsvm import read_libsvm  # scikit-learn is slow to import

    return read_libsvm(path)


def _bundled(name: str) -> Source:
    if name not in _BUNDLED:
        raise InputError(f"unknown data set {BUILTIN}{name}: {suggestion(name, _BUNDLED)}")
    from sklearn import datasets

    features, labels = getattr(datasets, f"load_{name.replace('-', '_')}")(return_X_y=True)
    return from_pair(features, labels, BUILTIN + name)
