"""AUROC and average precision, from counts of positives and negatives at each score."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from phalanx.core.messages import Arrays
from phalanx.kernels.jit import Array

_LOGIT_RANGE = 16.0
_CURVE_POINTS = 200


@dataclass(frozen=True)
class Ranking:
    """Counts at each of a rising sequence of scores. Counts from several sites add up."""

    scores: Array
    positives: Array
    negatives: Array

    @classmethod
    def of(cls, logits: Array, labels: Array, bins: int | None = None) -> Self:
        """Exact, or over `bins` fixed bins that say nothing of any single row's score."""
        if bins is None:
            return cls._tally(*np.unique(logits, return_inverse=True), labels, 1 - labels)
        edges = np.linspace(-_LOGIT_RANGE, _LOGIT_RANGE, bins + 1)
        return cls._tally(edges[:-1], np.searchsorted(edges[1:-1], logits), labels, 1 - labels)

    @classmethod
    def merge(cls, counts: Sequence[Arrays]) -> Self:
        scores, positives, negatives = (
            np.concatenate([count[name].numpy() for count in counts])
            for name in ("scores", "positives", "negatives")
        )
        return cls._tally(*np.unique(scores, return_inverse=True), positives, negatives)

    @classmethod
    def _tally(cls, scores: Array, slots: Array, positives: Array, negatives: Array) -> Self:
        size = len(scores)
        return cls(scores, np.bincount(slots, positives, size), np.bincount(slots, negatives, size))

    def arrays(self) -> Arrays:
        return {name: torch.from_numpy(array) for name, array in vars(self).items()}

    def auroc(self) -> float:
        beaten = np.cumsum(self.negatives) - self.negatives / 2
        return float(self.positives @ beaten / (self.positives.sum() * self.negatives.sum()))

    def average_precision(self) -> float:
        recall, _, precision = self._rates()
        return float(np.diff(recall, prepend=0) @ precision)

    def curves(self) -> dict[str, list[float]]:
        """The ROC and precision-recall curves, thinned for plotting."""
        rates = self._rates()
        picks = np.unique(np.linspace(0, len(rates[0]) - 1, _CURVE_POINTS).astype(int))
        names = ("recall", "false_positive_rate", "precision")
        return {
            name: rate[picks].round(5).tolist() for name, rate in zip(names, rates, strict=True)
        }

    def _rates(self) -> tuple[Array, Array, Array]:
        """Recall, false-positive rate and precision as the threshold falls."""
        used = (self.positives + self.negatives)[::-1] > 0
        hits, alarms = np.cumsum(self.positives[::-1][used]), np.cumsum(self.negatives[::-1][used])
        return hits / hits[-1], alarms / alarms[-1], hits / (hits + alarms)
