"""An attacker who reads every message tries to tell which parties hold a planted row.

Each party is one trial of the whole run. Any test with these error rates proves
`epsilon >= log((true positives - delta) / false positives)` (Jagielski, Ullman and Oprea, 2020).
"""

import numpy as np
import pytest
import torch
from scipy import stats

from phalanx.privacy.entropy import Entropy
from tests.private_runs import prepared, tap

TRIALS, ROUNDS, EPSILON, DELTA = 500, 12, 2.0, 1e-5


def scores(**privacy):
    """For the parties with the planted row and for the others: their messages, summed along it."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(2 * TRIALS, 9, 6))
    features[:, :, -1] = 0
    features[:, 0] = [0, 0, 0, 0, 0, 1e6]
    labels = np.arange(9) % 2
    parties = [(x[i >= TRIALS :], labels[i >= TRIALS :]) for i, x in enumerate(features)]
    training = prepared(
        parties,
        rounds=ROUNDS,
        eval_every=ROUNDS,
        method={"name": "sgd", "lr": 1e-15, "batch_size": 6},
        privacy={"epsilon": EPSILON, "delta": DELTA, **privacy},
    )
    seen = tap(training)
    summary = training.run().summary
    assert summary["final"]["epsilon"] <= EPSILON
    totals = torch.stack([replies.vectors[:, 5] for _, replies in seen]).sum(dim=0).numpy()
    return totals[:TRIALS], totals[TRIALS:], summary["privacy"]


def lower_bound(planted, others, thresholds):
    """By Clopper-Pearson limits that all hold together but for one time in a million."""
    risk = 1e-6 / (2 * len(thresholds))
    bounds = [0.0]
    for threshold in thresholds:
        hits, alarms = (planted > threshold).sum(), (others > threshold).sum()
        if hits and alarms < TRIALS:
            found = stats.beta.ppf(risk, hits, TRIALS - hits + 1)
            mistaken = stats.beta.isf(risk, alarms + 1, TRIALS - alarms)
            bounds.append(np.log(max(found - DELTA, 1e-300) / mistaken))
    return max(bounds)


THRESHOLDS = [0.1, 1, 3, 6, 10]


def test_the_audit_stays_under_the_claim_and_finds_the_stated_noise():
    planted, others, terms = scores(rows=8)
    assert lower_bound(planted, others, THRESHOLDS) < EPSILON
    deviation = terms["noise_multiplier"] * ROUNDS**0.5 / 6
    assert others.std() == pytest.approx(deviation, rel=0.17)
    assert planted.mean() - others.mean() == pytest.approx(ROUNDS * 0.75 / 6, abs=0.33 * deviation)


def test_the_audit_of_noise_on_whole_updates():
    planted, others, terms = scores(unit="party", noise_at="party")
    assert lower_bound(planted, others, THRESHOLDS) < EPSILON
    assert others.std() == pytest.approx(2 * terms["noise_multiplier"] * ROUNDS**0.5, rel=0.17)


@pytest.mark.parametrize("privacy", [{"rows": 8}, {"unit": "party", "noise_at": "party"}])
def test_the_audit_catches_a_build_without_noise(monkeypatch, privacy):
    def noiseless(self, values, deviation, scale=1.0):
        values *= scale

    monkeypatch.setattr(Entropy, "add_noise", noiseless)
    planted, others, _ = scores(**privacy)
    assert lower_bound(planted, others, THRESHOLDS) > 1.5 * EPSILON
