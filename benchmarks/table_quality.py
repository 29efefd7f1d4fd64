"""Test AUROC on public tables under default settings, against scikit-learn on the pooled rows.

python -m benchmarks.table_quality [hospitals] [bank] [mammography]
"""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks.harness import data_path, print_table
from phalanx.core.random import Key
from phalanx.data.holdings import deal
from phalanx.data.read import Loaded, load
from phalanx.data.settings import DataSettings
from phalanx.experiment.schema import Experiment
from phalanx.experiment.simulate import prepare
from phalanx.experiment.training import Options

HOSPITALS = [f"processed.{name}.data" for name in ("cleveland", "hungarian", "switzerland", "va")]
# The files, their positive labels, and how pandas must be told to read them.
TABLES: dict[str, tuple[list[str], list[Any], dict[str, Any]]] = {
    "hospitals": (HOSPITALS, [1, 2, 3, 4], {"header": None, "na_values": "?"}),
    "bank": (["bank.csv"], ["yes"], {"sep": ";"}),
    "mammography": (["mammography.csv"], [1], {"header": None, "quotechar": "'"}),
}
ATTACKS = ["sign-flip", "ipm", "alie", "label-flip"]
SEEDS = range(5)


def settings_of(name: str) -> dict[str, Any]:
    files = [str(data_path(f"csv/{file}")) for file in TABLES[name][0]]
    train = files if len(files) > 1 else files[0]
    return {"train": train, "positive": TABLES[name][1], "test_fraction": 0.2}


def federated(name: str, data: Loaded, seed: int, **tables: Any) -> float:
    """Without an attack, the hospitals are four parties. Otherwise there are five."""
    parties = {"parties": {"count": 5}} if "attack" in tables else {}
    table = {"data": settings_of(name), "seed": seed, "eval_every": 1000, **parties, **tables}
    result = prepare(Experiment.make(table), data, Options()).run()
    return float(result.summary["final"]["test_auroc"])


def pooled(name: str, data: Loaded, seed: int) -> float:
    """The best of three penalties, on the split that a run with this seed makes."""
    files, positive, options = TABLES[name]
    frames = [pandas.read_csv(data_path(f"csv/{file}"), **options) for file in files]
    declared, count = DataSettings(**settings_of(name)), len(files)
    holdings = deal(data.train, data.test, declared, count, count, Key.from_seed(seed))
    train, test = (
        pandas.concat(frame.iloc[table.rows] for frame, table in zip(frames, side, strict=True))
        for side in (holdings.train, holdings.test)
    )
    encoder = make_column_transformer(
        (
            make_pipeline(SimpleImputer(), StandardScaler()),
            make_column_selector(dtype_include="number"),
        ),
        remainder=OneHotEncoder(handle_unknown="ignore"),
    )
    train, test = train.rename(columns=str), test.rename(columns=str)
    inputs, held = encoder.fit_transform(train.iloc[:, :-1]), encoder.transform(test.iloc[:, :-1])
    labels, truth = (side.iloc[:, -1].isin(positive) for side in (train, test))
    models = (LogisticRegression(C=c, max_iter=1000).fit(inputs, labels) for c in (0.1, 1, 10))
    return max(float(roc_auc_score(truth, model.decision_function(held))) for model in models)


def rows(names: list[str]) -> Iterator[list[object]]:
    for name in names:
        data = load(DataSettings(**settings_of(name)))
        scores = [
            [
                pooled(name, data, seed),
                federated(name, data, seed),
                *(federated(name, data, seed, attack=attack) for attack in ATTACKS),
            ]
            for seed in SEEDS
        ]
        yield [name, *(f"{mean:.4f}" for mean in np.mean(scores, axis=0))]


if __name__ == "__main__":
    print_table(["data", "pooled", "no attack", *ATTACKS], rows(sys.argv[1:] or list(TABLES)))
