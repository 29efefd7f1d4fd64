"""The `[data]` table."""

from typing import Literal

from pydantic import Field, PositiveFloat

from phalanx.core import limits
from phalanx.core.settings import Settings

Label = int | float | str
Scale = Literal["none", "unit-rows", "standard"]


class DataSettings(Settings):
    """Where the rows are, how they are dealt, and what is declared about them."""

    section = "data"

    train: str | tuple[str, ...] | None = None
    """One file to split, a list with one file per party, or `builtin:NAME`."""
    test: str | tuple[str, ...] | None = None
    """One file of test rows, or one per party."""
    test_fraction: float | None = Field(None, gt=0, lt=1)
    """The share of rows to hold out for testing, in place of `test`."""
    positive: tuple[Label, ...] | Label | None = None
    """The label values that count as positive; all others are negative."""
    features: int | None = Field(None, gt=0, le=limits.FEATURES)
    """The number of features, if declared rather than learned from the parties."""
    classes: tuple[Label, ...] | None = None
    """The label values, if declared rather than learned from the parties."""
    split: Literal["replicate", "iid", "dirichlet"] = "iid"
    """How a single file is dealt among the honest parties."""
    alpha: PositiveFloat = 0.5
    """The concentration of a Dirichlet split; smaller is more uneven."""
    scale: Scale | None = None
    """How features are scaled. Default: `standard` for tables, otherwise `none`."""
