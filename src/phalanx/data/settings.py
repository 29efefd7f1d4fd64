"""The `[data]` table."""

from collections.abc import Mapping
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat

from phalanx.core import limits
from phalanx.core.settings import Settings

Label = int | float | str
Scale = Literal["none", "unit-rows", "standard"]
Task = Literal["classes", "numbers", "raw"]
"""What labels mean to an objective. Raw labels reach a user's loss as they were given."""
Format = Literal["csv", "xlsx", "parquet", "libsvm", "idx", "npz"]
ColumnName = int | str
"""A column's name, or its position: 0 is the first and -1 the last."""

MISSING = ("", "NA", "N/A", "#N/A", "NaN", "null", "?")


class DataSettings(Settings):
    """Where the rows are, how they are dealt, and what is declared about them."""

    section = "data"

    train: str | tuple[str, ...] | None = None
    """One file to split, a list with one file per party, or `builtin:NAME`."""
    test: str | tuple[str, ...] | None = None
    """One file of test rows, or one per party."""
    test_fraction: float | None = Field(default=None, gt=0, lt=1)
    """The share of rows to hold out for testing, in place of `test`."""
    split: Literal["replicate", "iid", "dirichlet"] = "iid"
    """How a single file is dealt among the honest parties."""
    alpha: PositiveFloat = 0.5
    """The concentration of a Dirichlet split; smaller is more uneven."""

    label: ColumnName | None = None
    """The column to predict: a name, or a position counted from 0. Default: the last."""
    positive: tuple[Label | bool, ...] | Label | bool | None = None
    """The label values that count as positive; all others are negative."""
    party: ColumnName | None = None
    """The column that says which party holds each row of a single file."""
    group: ColumnName | None = None
    """Rows that share a value in this column stay on one side of the test split."""
    ignore: tuple[ColumnName, ...] | ColumnName | None = None
    """Columns to leave out."""

    scale: Scale | None = None
    """How features are scaled. Default: `standard` for tables, which the bundled sets but
    `digits` are, and otherwise `none`."""
    classes: tuple[Label | bool, ...] | None = None
    """The label values, if declared rather than learned from the parties."""
    features: int | None = Field(default=None, gt=0, le=limits.FEATURES)
    """The number of features, if declared rather than learned from the parties."""
    index_base: Literal[0, 1] | None = None
    """The first index of LIBSVM files. Default: 0 if any file uses it, otherwise 1."""
    numeric: dict[str, tuple[float, PositiveFloat]] | tuple[ColumnName, ...] | None = None
    """Columns of numbers: a list, or a table that declares `name = [centre, deviation]`."""
    categorical: dict[str, tuple[Label | bool, ...]] | tuple[ColumnName, ...] | None = None
    """Columns of categories: a list, or a table that declares `name = [categories]`."""
    declared: bool = False
    """Take the whole encoding from this table, so that the parties send no summaries."""

    format: Format | None = None
    """The files' format; `csv` stands for any delimiter. Default: by each file's name."""
    encoding: str | None = None
    """The encoding of text files, such as `cp1252` or `utf-16`. Default: UTF-8."""
    delimiter: str | None = Field(default=None, min_length=1, max_length=1)
    """The character between cells. Default: a comma, semicolon, tab or bar, as detected."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. Default: whichever the file's first thousand rows show."""
    skip: NonNegativeInt | None = Field(default=None, lt=1000)
    """How many lines stand above the table. Default: any title lines."""
    header: bool | None = None
    """Whether the table's first row names its columns. Default: as that row shows."""
    columns: tuple[str, ...] | None = None
    """Names for the columns of files that have no header. Default: `column0`, `column1`, ..."""
    missing: tuple[Label, ...] | None = None
    """What stands for a missing value, besides an empty cell. Default: NA, N/A, #N/A, NaN,
    null and ?, in any letter case."""
    sheet: str | None = None
    """The sheet of an xlsx file. Needed if several hold rows."""

    @property
    def positives(self) -> tuple[Label, ...]:
        return _several(self.positive)

    @property
    def ignored(self) -> tuple[ColumnName, ...]:
        if self.ignore is None:
            return ()
        return self.ignore if isinstance(self.ignore, tuple) else (self.ignore,)

    @property
    def scalings(self) -> Mapping[str, tuple[float, float]]:
        """The declared centre and deviation of numeric columns."""
        return self.numeric if isinstance(self.numeric, dict) else {}

    @property
    def categories(self) -> Mapping[str, tuple[Label, ...]]:
        """The declared categories of categorical columns."""
        return self.categorical if isinstance(self.categorical, dict) else {}


def _several(given: tuple[Label, ...] | Label | None) -> tuple[Label, ...]:
    if given is None:
        return ()
    return given if isinstance(given, tuple) else (given,)
