"""One of five parties attacks. Plain averaging fails, robust SGD stalls, Byz-VR-MARINA converges.

Run it with `make demo`. It trains logistic regression on scikit-learn's breast cancer data, and
writes its plot to the given path, by default runs/demo.png.
"""

import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import normalize, scale

import phalanx
from phalanx.report.page import panel

L2 = 0.01
CONTENDERS = {
    "SGD, plain average": {"method": "sgd", "aggregator": "mean"},
    "SGD, robust rule": {"method": "sgd"},
    "Momentum SGD, robust rule": {"method": "br-sgdm"},
    "Byz-VR-MARINA": {"method": "byz-vr-marina"},
}

features, labels = load_breast_cancer(return_X_y=True)
features = normalize(scale(features))
rows = features, labels

# The true minimum comes from an independent solver.
solved = LogisticRegression(C=1 / (L2 * len(labels)), solver="newton-cholesky", tol=1e-14)
solved.fit(features, labels)
minimum = log_loss(labels, solved.predict_proba(features)) + L2 / 2 * np.sum(solved.coef_**2)

figure, axes = panel("round", "loss above the minimum", size=(7, 4))
print("Five parties hold the same rows. One sends -5 times the others' mean.\n")
print(f"{'method':<28}{'loss above minimum':>20}{'accuracy':>10}")
for name, settings in CONTENDERS.items():
    try:
        result = phalanx.train(
            "logistic",
            [rows] * 5,
            objective={"l2": L2},
            attack={"name": "ipm", "factor": 5},
            byzantine=1,
            rounds=2000,
            test=rows,
            **settings,
        )
    except phalanx.DivergenceError as error:
        result = error.result
    gap = (result.metrics["loss"] - minimum).clip(lower=1e-16)
    print(f"{name:<28}{gap.iloc[-1]:>20.1e}{result.summary['final']['test_accuracy']:>10.1%}")
    axes.semilogy(result.metrics["round"], gap, label=name)

axes.legend(frameon=False, loc="lower left")
plot = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/demo.png")
plot.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(plot, dpi=110)
print(f"\nPlot: {plot}")
