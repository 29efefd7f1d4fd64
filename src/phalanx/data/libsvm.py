"""LIBSVM files: a label, then `index:value` pairs, on each line."""

import io
from pathlib import Path

import numpy as np
from scipy import sparse
from sklearn.datasets import load_svmlight_file

from phalanx.core.errors import InputError
from phalanx.data.files import read_text
from phalanx.data.source import Matrix, Numbers
from phalanx.kernels.jit import Array


def read_libsvm(path: Path, encoding: str | None = None) -> Numbers:
    """Indices stay as written: a file alone cannot tell whether they count from 0 or from 1."""
    lines = read_text(path, encoding).splitlines()
    try:
        features, labels = _parse(lines)
    except (ValueError, OverflowError) as error:
        number = _first_bad_line(lines)
        raise InputError(
            f"{path}, line {number + 1}: expected 'label index:value ...' with rising indices "
            f"and finite numbers, got {lines[number][:60]!r} ({str(error)[:100]})"
        ) from None
    return Numbers(features, labels, str(path), indexed=True)


def _parse(lines: list[str]) -> tuple[Matrix, Array]:
    features, labels = load_svmlight_file(io.BytesIO("\n".join(lines).encode()), zero_based=True)
    if not (np.isfinite(features.data).all() and np.isfinite(labels).all()):
        raise ValueError("a number is NaN or infinite")
    return sparse.csr_array(features), labels


def _first_bad_line(lines: list[str]) -> int:
    """Found by bisection, because the parser does not say where it failed."""
    low, high = 0, len(lines)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            _parse(lines[low:middle])
        except (ValueError, OverflowError):
            high = middle
        else:
            low = middle
    return low
