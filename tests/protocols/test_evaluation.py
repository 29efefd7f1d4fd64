import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import phalanx
from phalanx.protocols.evaluation.ranking import Ranking
from tests.problems import classification


@given(seed=st.integers(0, 1000), decimals=st.integers(0, 3), cut=st.integers(1, 59))
def test_ranking_metrics_agree_with_scikit_learn_across_sites_and_ties(seed, decimals, cut):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(60) % 4 == 0).astype(int)
    scores = (labels + rng.normal(size=60)).round(decimals)
    halves = [slice(cut), slice(cut, None)]
    ranking = Ranking.merge([Ranking.of(scores[half], labels[half]).arrays() for half in halves])
    assert ranking.auroc() == pytest.approx(metrics.roc_auc_score(labels, scores))
    precision = metrics.average_precision_score(labels, scores)
    assert ranking.average_precision() == pytest.approx(precision)


def test_reported_metrics_describe_the_returned_model():
    *parties, (features, labels) = classification(parties=6)
    result = phalanx.train(
        "logistic", parties, test=(features, labels), attack="label-flip", rounds=50
    )
    scores = result.model(torch.tensor(features)).detach()[:, 0]
    honest = [
        metrics.log_loss(y, result.model(torch.tensor(x)).detach().sigmoid())
        for x, y in parties[:4]
    ]
    final = result.summary["final"]
    assert final["loss"] == pytest.approx(np.mean(honest))
    assert final["test_accuracy"] == pytest.approx(metrics.accuracy_score(labels, scores > 0))
    assert final["test_auroc"] == pytest.approx(metrics.roc_auc_score(labels, scores))


def test_costs_are_counted_exactly():
    parties = classification(features=19)
    method = {"p": 1e-12, "batch_size": 4}
    last = phalanx.train(
        "logistic", parties, method=method, compressor="rand-k", rounds=11
    ).history[-1]
    assert last["bytes_up"] == 5 * (20 * 8 + 10 * (2 * 8 + 8))
    assert last["bytes_down"] == 5 * 11 * 20 * 8
    assert last["sample_gradients"] == 5 * (40 + 10 * 2 * 4)


def test_the_liar_stands_out():
    attack = {"name": "ipm", "factor": 100}
    table = phalanx.train("logistic", classification(), attack=attack, rounds=40).summary[
        "suspicion"
    ]
    distances = [row["distance"] for row in table]
    assert distances[4] > 3 * max(distances[:4])
