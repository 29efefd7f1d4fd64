"""How a table writes its numbers and its missing values."""

import math
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from phalanx.data.names import NUMBER, fold, plain_label, tidy
from phalanx.data.settings import MISSING, DataSettings

_OTHER_MARK = {".": ",", ",": "."}
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
"""One and a bit, or a thousand and some."""
_WRITTEN_WITH = {
    mark: re.compile(rf"[+-]?(\d*|\d{{1,3}}([{other} ']\d{{3}})+)([{mark}]\d+)?([eE][+-]?\d+)?")
    for mark, other in _OTHER_MARK.items()
}
_NUMBER_LIKE = re.compile(r"[-+(]?[$€£¥]? ?(\d+([., ']\d{3})*)?[.,]?\d+ ?[-%$€£¥)]?")


@dataclass(frozen=True)
class Notation:
    """One file's way with numbers."""

    decimal: str | None
    """`None` if nothing settles it. A point is then assumed, and commas are refused."""
    missing: frozenset[str]
    missing_numbers: tuple[float, ...]

    @classmethod
    def of(cls, declared: DataSettings, sample: Iterable[str] = ()) -> Self:
        """The declared notation, or else the decimal mark that the cells of `sample` prove."""
        decimal: str | None = declared.decimal
        if decimal is None:
            cells = list(sample)
            marks = (m for m in ".," if any(m in cell and _proves(cell, m) for cell in cells))
            decimal = next(marks, None)
        markers = list(map(plain_label, MISSING if declared.missing is None else declared.missing))
        texts = frozenset(fold(marker) for marker in ("", *markers) if isinstance(marker, str))
        return cls(decimal, texts, tuple(m for m in markers if not isinstance(m, str)))

    def number(self, text: str) -> float | None:
        """What `text` says: a number, NaN if it is missing, or `None` if it is only text.

        >>> Notation.of(DataSettings(), ["12,5"]).number("1.234,5")
        1234.5
        """
        if fold(text) in self.missing:
            return math.nan
        text = _plain(text)
        if self.decimal is not None and _WRITTEN_WITH[self.decimal].fullmatch(text):
            text = re.sub(f"[{_OTHER_MARK[self.decimal]} ']", "", text).replace(",", ".")
        elif self.decimal == ",":
            return None
        return float(text) if len(text) < 100 and NUMBER.fullmatch(text) else None


def resembles_number(text: str) -> bool:
    """Whether a person would take `text` for a number, as with `1,234`, `(5)` or `12%`."""
    return len(text) < 40 and _NUMBER_LIKE.fullmatch(_plain(text)) is not None


def _proves(text: str, mark: str) -> bool:
    text = _plain(text)
    return bool(_WRITTEN_WITH[mark].fullmatch(text)) and not _EITHER.fullmatch(text)


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", tidy(text)).replace("\N{MINUS SIGN}", "-")
