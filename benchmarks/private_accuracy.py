"""Test quality against epsilon, at default settings, with and without an attacker.

Five honest parties share the rows evenly; an attacker is a sixth. MNIST is its 10,000 test images,
of which 8,000 are trained on. Each cell is the mean and half range of three runs. Private runs
are not tuned; those without privacy take batches of 256 and the best of three step sizes.
"""

import numpy as np
from sklearn.datasets import load_svmlight_file

import phalanx
from benchmarks.harness import data_path, print_table
from phalanx.data.images import read_idx

IPM = {"name": "ipm", "factor": 10.0}
ATTACKS = {
    "no attacker": {},
    "ALIE": {"attack": "alie", "count": 6},
    "IPM": {"attack": IPM, "count": 6},
    "IPM, plain mean": {"attack": IPM, "count": 6, "aggregator": "mean"},
}


def score(model, rows, test, rounds, metric, seed=0, **settings):
    features, labels = rows
    shares = np.array_split(np.random.default_rng(seed).permutation(len(labels)), 5)
    result = phalanx.train(
        model,
        [(features[share], labels[share]) for share in shares],
        test=test,
        data={"features": features.shape[1], "classes": np.unique(labels).tolist()},
        rounds=rounds,
        eval_every=rounds,
        seed=seed,
        **settings,
    )
    return result.summary["final"][metric]


def cells(job, epsilon):
    if epsilon is None:
        methods = [{"name": "br-sgdm", "batch_size": 256, "lr": lr} for lr in (0.1, 0.3, 1.0)]
        settings = {"method": max(methods, key=lambda method: score(*job, method=method))}
    else:
        settings = {"privacy": {"epsilon": epsilon, "delta": 1e-5}}
    for attack in ATTACKS.values():
        try:
            scores = [score(*job, seed, **settings, **attack) for seed in range(3)]
        except phalanx.DivergenceError:
            yield "diverges"
        else:
            yield f"{np.mean(scores):.3f} ± {np.ptp(scores) / 2:.3f}"


def main():
    a9a = [
        load_svmlight_file(str(data_path(f"libsvm/{name}.bz2")), n_features=123)
        for name in ("a9a", "a9a.t")
    ]
    images = read_idx(data_path("mnist/t10k-images-idx3-ubyte.gz"))
    parts = np.split(np.random.default_rng(0).permutation(10_000), [8000])
    mnist = [(images.features[part].reshape(-1, 784), images.labels[part]) for part in parts]
    jobs = {
        "a9a, logistic: AUROC": ("logistic", *a9a, 1000, "test_auroc"),
        "MNIST, logistic: accuracy": ("logistic", *mnist, 300, "test_accuracy"),
        "MNIST, mlp: accuracy": ("mlp", *mnist, 300, "test_accuracy"),
    }
    rows = (
        [name, epsilon or "no privacy", *cells(job, epsilon)]
        for name, job in jobs.items()
        for epsilon in (1, 3, 8, None)
    )
    print_table(["job", "epsilon", *ATTACKS], rows)


if __name__ == "__main__":
    main()
