"""Test AUROC of the nested and serverless methods on w7a, when 4 of 20 parties attack.

The model is logistic, and each run takes 1,000 steps. Every other setting is the default.
"""

import statistics
from collections.abc import Iterator

from sklearn.datasets import load_svmlight_files

import phalanx
from benchmarks.harness import data_path, print_table

ATTACKS = ["sign-flip", "label-flip", "ipm", "alie"]
WITH_A_SERVER = [
    ("local-sgda", "auroc"),
    ("fedsgda-m", "auroc"),
    ("codasca", "auroc"),
    ("fcsg", "auprc"),
    ("acc-fcsg-m", "auprc"),
]
SERVERLESS = [
    ("clipped-gossip", "clipped"),
    ("monna", "nearest"),
    ("d-psgd", "weighted"),
    *((name, rule) for name in ("slate", "d-coda") for rule in ("clipped", "nearest")),
]

features, labels, *test = load_svmlight_files(
    [data_path("libsvm/w7a.bz2"), data_path("libsvm/w7a.t.bz2")]
)
parties = [(features[i::20], labels[i::20]) for i in range(20)]


def auroc(
    attack: str | None, rounds: int, factor: float | None = None, **settings: object
) -> float:
    """The mean over three seeds. A run that diverges counts as chance."""
    strength = {} if factor is None else {"factor": factor}

    def one(seed: int) -> float:
        try:
            return phalanx.train(
                "logistic",
                parties,
                attack=attack and {"name": attack, "count": 4, **strength},
                test=tuple(test),
                rounds=rounds,
                eval_every=rounds,
                eval_parties=1,
                seed=seed,
                **settings,
            ).summary["final"]["test_auroc"]
        except phalanx.DivergenceError:
            return 0.5

    return round(statistics.mean(map(one, range(3))), 3)


def with_a_server() -> Iterator[list[object]]:
    for method, objective in WITH_A_SERVER:
        job = {"method": method, "objective": objective, "rounds": 100}
        defended = [auroc(attack, byzantine=4, **job) for attack in (None, *ATTACKS)]
        strong = [auroc("ipm", factor=10, byzantine=byzantine, **job) for byzantine in (4, 0)]
        yield [method, objective, *defended, *strong]


def serverless() -> Iterator[list[object]]:
    for name, rule in SERVERLESS:
        job = {"method": {"name": name, "mixing": rule}, "topology": "complete", "rounds": 1000}
        job["byzantine"] = 0 if rule == "weighted" else 4
        yield [name, rule, *(auroc(attack, **job) for attack in (None, *ATTACKS, "dissensus"))]


if __name__ == "__main__":
    header = ["method", "objective", "none", *ATTACKS, "ipm, factor 10", "the same, undefended"]
    print_table(header, with_a_server())
    print()
    print_table(["method", "mixing", "none", *ATTACKS, "dissensus"], serverless())
