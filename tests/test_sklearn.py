import numpy as np
import pytest
import sklearn
from sklearn.datasets import load_breast_cancer
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import scale
from sklearn.utils.estimator_checks import check_estimator

from phalanx.sklearn import FederatedClassifier

X, Y = load_breast_cancer(return_X_y=True)
SITES = np.array(list("abcde"))[np.arange(len(Y)) % 5]


def test_check_estimator():
    results = check_estimator(FederatedClassifier(rounds=30), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 50


def test_it_finds_scikit_learns_minimum():
    rows, labels, l2 = scale(X[:565, :5]), Y[:565], 0.1
    ours = FederatedClassifier(objective={"l2": l2}, aggregator="mean", scale="none", rounds=3000)
    truth = LogisticRegression(C=1 / (l2 * 565), tol=1e-10).fit(rows, labels)
    found = ours.set_params(method={"lr": 0.1}).fit(rows, labels, groups=SITES[:565])
    np.testing.assert_allclose(found.predict_proba(rows), truth.predict_proba(rows), atol=1e-5)


def test_groups_are_parties_in_a_pipeline():
    """The fifth site's labels are all wrong, which only its being one party lets a rule ignore."""
    labels = np.where(np.where(SITES == "e", 1 - Y, Y), "benign", "malignant")
    model = FederatedClassifier(aggregator={"bucket_size": 1}, rounds=300)
    pipeline = make_pipeline(PCA(8), model)
    confidence = [
        pipeline.fit(X, labels, federatedclassifier__groups=groups).predict_proba(X)[Y == 1, 0]
        for groups in (SITES, None)
    ]
    assert confidence[0].mean() > confidence[1].mean() + 0.1
    assert set(pipeline.predict(X)) == {"benign", "malignant"}


def test_groups_are_routed_in_cross_validation():
    with sklearn.config_context(enable_metadata_routing=True):
        model = FederatedClassifier(rounds=100).set_fit_request(groups=True)
        scores = cross_val_score(model, X, Y, cv=GroupKFold(5), params={"groups": SITES})
    assert scores.mean() > 0.9
    with pytest.raises(ValueError, match="inconsistent"):
        model.fit(X, Y, groups=SITES[:-1])
