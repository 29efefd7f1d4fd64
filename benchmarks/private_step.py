"""One private step (Poisson sample, clip, noise, update) beside each of Opacus's modes.

Ours is a whole round of `phalanx.train` with one party, its budget check included. Opacus gets
its rows by indexing a dense tensor, with no data loader, and its noise from the ordinary generator.
"""

import warnings

import numpy as np
import opacus
import torch
from sklearn.datasets import load_svmlight_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import phalanx
from benchmarks.harness import data_path, print_table, seconds, side_by_side
from phalanx.data.images import read_idx
from phalanx.models import Cnn, Mlp

MODES = ("hooks", "functorch", "ew", "ghost")


def ours(build, features, labels, batch, steps):
    settings = {
        "data": {"features": features.shape[1], "classes": np.unique(labels).tolist()},
        "method": {"name": "sgd", "lr": 0.1, "batch_size": batch},
        "privacy": {"epsilon": 100, "noise_multiplier": 1.0, "rows": len(labels)},
        "dtype": "float32",
        "rounds": steps,
        "eval_every": steps,
    }

    def timer():
        summary = phalanx.train(build(), [(features, labels)], **settings).summary
        assert summary["rounds"] == steps
        return summary["train_seconds"] / steps

    return timer


def theirs(build, features, labels, batch, steps, mode):
    rows = torch.as_tensor(features if isinstance(features, np.ndarray) else features.toarray())
    rows, labels, model = rows.float(), torch.as_tensor(labels).long(), build()
    criterion = nn.CrossEntropyLoss()
    made = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        criterion=criterion,
        data_loader=DataLoader(TensorDataset(rows, labels), batch_size=batch),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        grad_sample_mode=mode,
    )
    model, optimiser = made[:2]
    criterion = made[2] if mode == "ghost" else criterion
    rng = np.random.default_rng(0)

    def step():
        # The same law as a coin for each row, at a fraction of the cost.
        size = rng.binomial(len(rows), batch / len(rows))
        chosen = torch.from_numpy(rng.choice(len(rows), size, replace=False, shuffle=False))
        optimiser.zero_grad()
        criterion(model(rows[chosen]), labels[chosen]).backward()
        optimiser.step()

    step()
    return lambda: seconds(step, max(steps // 5, 1))


def compare(name, build, features, labels, batch, steps):
    job = build, features, labels, batch, steps
    peers = {mode: theirs(*job, mode) for mode in MODES}
    # One reading weeds out the slow modes.
    best = sorted(MODES, key=lambda mode: peers[mode]())[:2]
    times = side_by_side({"ours": ours(*job), **{mode: peers[mode] for mode in best}})
    mode = min(best, key=times.get)
    return name, batch, times["ours"] * 1e3, times[mode] * 1e3, mode, times[mode] / times["ours"]


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    features, labels = load_svmlight_file(str(data_path("libsvm/a9a.bz2")))
    a9a = features, (labels > 0).astype(int)
    images = read_idx(data_path("mnist/t10k-images-idx3-ubyte.gz"))
    mnist = images.features.reshape(-1, 784), images.labels
    jobs = [
        *(("a9a, linear", lambda: nn.Linear(123, 2), *a9a, b, 500) for b in (32, 256)),
        ("MNIST, linear", lambda: nn.Linear(784, 10), *mnist, 256, 100),
        *(("MNIST, 784-100-10", lambda: Mlp().build((784,), 10), *mnist, b, 50) for b in (32, 256)),
        ("MNIST, CNN", lambda: Cnn().build((784,), 10), *mnist, 64, 5),
    ]
    header = ["job", "expected batch", "Phalanx (ms)", "Opacus (ms)", "its fastest mode", "ratio"]
    print_table(header, (compare(*job) for job in jobs))


if __name__ == "__main__":
    main()
