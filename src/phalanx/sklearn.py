"""Phalanx as a scikit-learn classifier."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from phalanx.core.errors import InputError
from phalanx.data.arrays import from_pair
from phalanx.data.read import Loaded
from phalanx.data.source import Source
from phalanx.data.split import rows_by_owner
from phalanx.data.summary import CROWD
from phalanx.experiment.schema import Experiment
from phalanx.experiment.simulate import prepare
from phalanx.experiment.training import Options
from phalanx.kernels.jit import Array

_PARTS = ("model", "method", "objective", "aggregator", "attack", "compressor")


class FederatedClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A classifier trained across simulated parties, some of whom may attack.

    A part (model, method, objective, aggregator, attack or compressor) is an object, its name,
    or a dictionary with a `name` and settings, as in `phalanx.train`.

    Args:
        rounds: How many rounds to train for.
        parties: The head count, attackers included. Default: one party for each group, or 5
            among whom the rows are dealt at random. Attackers beyond the groups reuse their rows.
        byzantine: How many bad parties to tolerate. Default: a fifth, under a robust method.
        scale: `standard`, `unit-rows` or `none`. Default: `standard`, agreed from the parties'
            summaries, if any party has the ten rows that a summary needs.
        random_state: Fixes every draw.

    Attributes:
        classes_: The labels, in the order of `predict_proba`.
        result_: The run, with its `model` and `metrics`.

    >>> from sklearn.datasets import load_breast_cancer
    >>> X, y = load_breast_cancer(return_X_y=True)
    >>> hospital = np.arange(len(y)) % 5
    >>> FederatedClassifier(attack="ipm").fit(X, y, groups=hospital).score(X, y) > 0.95
    True
    """

    def __init__(
        self,
        model: Any = "logistic",
        *,
        method: Any = None,
        objective: Any = None,
        aggregator: Any = None,
        attack: Any = None,
        compressor: Any = None,
        rounds: int = 1000,
        parties: int | None = None,
        byzantine: int | None = None,
        scale: str | None = None,
        random_state: Any = 0,
    ) -> None:
        self.model = model
        self.method = method
        self.objective = objective
        self.aggregator = aggregator
        self.attack = attack
        self.compressor = compressor
        self.rounds = rounds
        self.parties = parties
        self.byzantine = byzantine
        self.scale = scale
        self.random_state = random_state

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Train. `groups` names each row's party; in sorted order, the last ones attack."""
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=(np.float64, np.float32))
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise InputError("y holds one class, and classification needs at least two")
        whole = from_pair(X, labels, "X")
        shares = [whole] if groups is None else _by_group(whole, groups)
        count = self.parties or (min(5, len(y)) if groups is None else len(shares))
        scalable = max(len(share.labels) for share in shares) >= CROWD
        heads = {} if self.byzantine is None else {"byzantine": self.byzantine}
        experiment = Experiment.make(
            {
                **{part: getattr(self, part) for part in _PARTS},
                "rounds": self.rounds,
                "eval_every": max(self.rounds // 10, 1),
                "seed": int(check_random_state(self.random_state).randint(2**31 - 1)),
                "parties": {"count": count, **heads},
                "data": {
                    "classes": range(len(self.classes_)),
                    "scale": self.scale or ("standard" if scalable else "none"),
                },
            }
        )
        data = Loaded(whole if groups is None else shares, [])
        self.result_ = prepare(experiment, data, Options()).run()
        return self

    def decision_function(self, X: Any) -> Array:
        """Logits: `[n]` for the second of two classes, and otherwise `[n, classes]`."""
        rows = self._checked(X)
        logits = self.result_.predictor.outputs(rows)
        if logits.shape[1] > 2:
            return logits
        return logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]

    def predict_proba(self, X: Any) -> Array:
        """`[n, classes]`."""
        rows = self._checked(X)
        return self.result_.predictor.predict_proba(rows)

    def predict(self, X: Any) -> Array:
        """The likeliest label of each row."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[likeliest])

    def _checked(self, X: Any) -> Any:
        check_is_fitted(self, "result_")
        return validate_data(self, X, accept_sparse="csr", reset=False)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _by_group(whole: Source, groups: Any) -> list[Source]:
    check_consistent_length(whole.labels, groups)
    owners = np.unique(column_or_1d(groups), return_inverse=True)[1]
    return [whole.take(rows) for rows in rows_by_owner(owners)]
