"""What a run returns."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from phalanx.experiment.predictor import Predictor

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, repr=False)
class Result:
    """A trained model and the record of its training."""

    model: nn.Module
    """In evaluation mode."""
    history: list[dict[str, float]]
    """One row for each evaluation."""
    summary: dict[str, Any]
    """The content of `summary.json`. `status` says why the run stopped."""
    settings: dict[str, Any]
    """Every setting, resolved."""
    out: Path | None
    predictor: Predictor
    """Applies `model` to new rows, encoded as the training rows were."""

    @cached_property
    def metrics(self) -> "pandas.DataFrame":
        """`history` as a data frame."""
        import pandas

        return pandas.DataFrame(self.history)

    def __repr__(self) -> str:
        summary = self.summary
        return f"Result({summary['status']}, rounds={summary['rounds']}, final={summary['final']})"
