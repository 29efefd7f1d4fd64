"""AUROC and average precision as objectives, and on badly balanced data."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import expit, logit
from sklearn.metrics import average_precision_score, roc_auc_score

import phalanx
from phalanx import InputError
from phalanx.core.facts import Facts
from phalanx.kernels.surrogates import hinge_precision, square_auroc
from phalanx.objectives.auroc import Auroc
from tests.nested import set_up
from tests.problems import classification, scalar_model, weights

SCORES, LABELS = np.array([0.9, 0.6, 0.7, 0.2, 0.1]), np.array([1, 1, 0, 0, 0])


def precision(logits, labels, margin, anchors=None, first=0):
    logits, anchors = logits[None], anchors or len(labels)
    values, slopes = hinge_precision(logits, labels[None], logits.argsort(), anchors, first, margin)
    return values[0], slopes[0]


def test_the_auroc_saddle_has_a_closed_form():
    own = np.array([[0.75, 1 / 3, -5 / 12]])
    values, _, pulls = square_auroc(logit(SCORES)[None], LABELS[None], own, 0.4)
    pairs = (1 - SCORES[:2, None] + SCORES[2:]) ** 2
    assert values[0] == pytest.approx(-0.1364) == 0.4 * 0.6 * (pairs.mean() - 1)
    np.testing.assert_allclose(pulls, 0, atol=1e-12)


def test_published_precision_values():
    assert average_precision_score(LABELS, SCORES) == pytest.approx(5 / 6)
    for margin, value in ((1.0, -0.6278721818), (0.5, -0.7347535505), (0.1, -19 / 21)):
        assert precision(logit(SCORES), LABELS, margin)[0] == pytest.approx(value, abs=1e-10)
    slopes = precision(logit(SCORES), LABELS, 1.0)[1] / (SCORES * (1 - SCORES))
    expected = [-0.39003171, -0.28015943, 0.37885389, 0.16686728, 0.12446996]
    np.testing.assert_allclose(slopes, expected, atol=1e-8)


@given(st.integers(0, 10**6), st.sampled_from([0.01, 0.1, 1.0]), st.integers(1, 12), st.booleans())
def test_running_sums_match_autograd_over_all_pairs(seed, margin, anchors, apart):
    rng = np.random.default_rng(seed)
    logits, labels = rng.normal(size=14).round(1) * 2, rng.integers(2, size=14)
    first = anchors if apart else 0
    leaf = torch.tensor(logits, requires_grad=True)
    scores, ranked = leaf.sigmoid(), torch.from_numpy(labels[first:])
    hinge = (margin - scores[:anchors][labels[:anchors] == 1, None] + scores[first:]).relu() ** 2
    ratios = (hinge * ranked).sum(dim=1) / hinge.sum(dim=1).clamp(min=1e-30)
    expected = -ratios.sum() / max(len(ratios), 1)
    value, slopes = precision(logits, labels, margin, anchors, first)
    assert value == pytest.approx(expected.item(), abs=1e-8)
    np.testing.assert_allclose(slopes, torch.autograd.grad(expected, leaf)[0], 1e-6, 1e-7)


def site(share, rows=400, seed=0):
    rng = np.random.default_rng(seed)
    labels = (np.arange(rows) < share * rows).astype(int)
    return rng.normal(size=(rows, 4)) + labels[:, None] * [2, -1, 1, 0], labels


@pytest.mark.parametrize("method", ["fedsgda-m", "d-coda", "slate", "slate-m", "acc-fcsg-m", None])
@pytest.mark.parametrize("batch_size", [1, 16])
def test_sites_and_batches_without_positives_still_learn(method, batch_size):
    parties = [site(share, seed=i) for i, share in enumerate([0, 0.01, 0.3, 0.05, 0.1])]
    test = site(0.1, 1000, 9)
    objective = "auroc" if method in ("fedsgda-m", "d-coda") else "auprc"
    result = phalanx.train(
        "logistic",
        parties,
        method={"batch_size": batch_size} | ({"name": method} if method else {}),
        objective=objective,
        test=test,
        rounds=20 if method in ("fedsgda-m", "acc-fcsg-m") else 200,
        eval_every=200,
    )
    final, scores = result.history[-1], result.model(torch.from_numpy(test[0])).detach()
    assert final["loss"] < result.history[0]["loss"]
    assert final["test_auroc"] == pytest.approx(roc_auc_score(test[1], scores))
    assert final["test_average_precision"] == pytest.approx(
        average_precision_score(test[1], scores)
    )
    assert final["test_auroc"] > 0.9


@pytest.mark.parametrize("objective", ["auroc", "auprc"])
def test_logits_of_twenty_give_a_finite_loss_and_a_gradient(objective):
    rows = np.array([[1.0], [1.0], [-1.0], [-1.0]]), np.array([1, 0, 1, 0])
    model = scalar_model(20.0).float()
    uneven = rows[0][[0, 1, 2, 3, 3]], rows[1][[0, 1, 2, 3, 3]]
    first = phalanx.train(model, [uneven], objective=objective, rounds=1).history[0]
    assert 0 < abs(first["loss"]) < 1
    assert 0 < first["grad_norm"] < 1


def test_the_prior_is_everyones_and_a_liar_cannot_move_it_far():
    result = phalanx.train("logistic", [site(0.01), site(0.3)], method="local-sgda", rounds=0)
    assert result.settings["objective"]["prior"] == pytest.approx(0.155)
    shares = np.array([0.01, 0.02, 0.03, 0.04, 1e9])
    facts = Facts({"class_shares": np.column_stack([1 - shares, shares])}, 1, 5, 1, 1)
    assert Auroc().resolve(facts).prior == pytest.approx(0.03)


def test_auroc_at_its_inner_optimum_is_the_pairwise_loss_over_all_sites():
    parties = [site(0.01), site(0.3, seed=1)]
    x, y = map(np.concatenate, zip(*parties, strict=True))
    training = set_up(parties, model="logistic", objective="auroc")
    scores = expit(x @ [1, 0, 1, 0])
    a, b = scores[y == 1].mean(), scores[y == 0].mean()
    point = torch.tensor([1, 0, 1, 0, 0, a, b, b - a])
    value, gradient = training.runner.site.oracle.evaluate(point, np.arange(2))
    pairs = (1 - scores[y == 1, None] + scores[y == 0]) ** 2
    assert value == pytest.approx(0.155 * 0.845 * (pairs.mean() - 1))
    np.testing.assert_allclose(gradient[-3:], 0, atol=1e-12)


@pytest.mark.parametrize("objective", ["auroc", "auprc"])
def test_many_classes_need_a_positive_one(objective):
    parties = classification(classes=3)
    with pytest.raises(InputError, match=r"3 classes; name the positive ones in data\.positive"):
        phalanx.train("logistic", parties, objective=objective)
    named = phalanx.train("logistic", parties, objective=objective, data={"positive": 2}, rounds=50)
    assert named.history[-1]["loss"] < named.history[0]["loss"]


@pytest.mark.parametrize("method", ["fedsgda-m", "slate"])
def test_sparse_and_dense_rows_train_alike(method):
    dense = classification()
    results = [
        weights(phalanx.train("logistic", parties, method=method, rounds=3))
        for parties in (dense, [(sparse.csr_array(x), y) for x, y in dense])
    ]
    torch.testing.assert_close(*results)


def test_the_report_has_the_curves_the_classes_and_the_graph(tmp_path):
    parties = [(x, np.array(["<no>", "yes"])[y]) for x, y in classification()]
    phalanx.train("logistic", parties, method="slate", test=parties[0], rounds=2, out=tmp_path)
    page = (tmp_path / "report.html").read_text()
    for text in ('alt="precision"', 'alt="recall"', "&lt;no&gt;", 'alt="Topology"'):
        assert text in page
