"""Matching the names of columns, classes and categories, however each site spells them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from phalanx.data.settings import Label
from phalanx.kernels.jit import Indices

NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?", re.ASCII)
_TRUTH = {"true": 1, "false": 0}


def tidy(text: str) -> str:
    """`text` without surrounding spaces or single quotes, and with accents in one form."""
    text = unicodedata.normalize("NFC", text).strip().strip("\0\ufeff")
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] == "'" else text


def fold(text: str) -> str:
    """What is left of `text` when letter case, letter width and spacing are set aside."""
    return " ".join(unicodedata.normalize("NFKC", tidy(text)).casefold().split())


def plain_label(value: Label) -> Label:
    """One spelling for each label.

    >>> [plain_label(value) for value in (1.0, True, "1", "'1.0'", " Yes")]
    [1, 1, 1, 1, 'Yes']
    """
    if isinstance(value, str):
        value = tidy(value)
        if len(value) > 100 or not NUMBER.fullmatch(value):
            return value
        value = int(value) if value.isdigit() else float(value)
    return int(value) if value % 1 == 0 else value


def label_key(value: Label) -> Label:
    """Equal for labels that mean the same: `Yes` and `yes.`, or `1`, `1.0` and `true`."""
    if isinstance(value := plain_label(value), str):
        folded = fold(value).rstrip(". ") or value
        return _TRUTH.get(folded, folded)
    return value


def in_order(labels: Iterable[Label]) -> tuple[Label, ...]:
    """Numbers by size, then text alphabetically."""

    def rank(label: Label) -> tuple[bool, Label, str]:
        key = label_key(label)
        return isinstance(key, str), key, str(label)

    return tuple(sorted(labels, key=rank))


def positions(values: Iterable[Label], known: Sequence[Label]) -> Indices:
    """Where each value is in `known`, or -1. Letter case counts only if `known` has both."""
    exact = {plain_label(label): index for index, label in enumerate(known)}
    loose = {label_key(label): index for index, label in enumerate(known)}
    found = [exact.get(plain_label(value), loose.get(label_key(value), -1)) for value in values]
    return np.array(found, np.int64)


def listed(labels: Sequence[Label]) -> str:
    """The first few labels, for a message."""
    return ", ".join(map(repr, labels[:12])) + (", ..." if len(labels) > 12 else "")
