"""A step for 20 parties, beside a plain PyTorch loop and beside LibAUC on one machine.

LibAUC asks for many packages that its losses do not need, so install it apart with `--no-deps`,
beside tqdm, and put it on PYTHONPATH.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from libauc.losses import APLoss
from libauc.optimizers import SOAP
from sklearn.datasets import load_svmlight_file
from torch import Tensor, nn

import phalanx
from benchmarks.harness import data_path, print_table, seconds, side_by_side
from benchmarks.plain_loop import Loop, Rows, auroc_loss, precision_loss
from phalanx.data.images import read_idx

PARTIES, BATCH, ANCHORS, MARGIN, LR, LOCAL_STEPS = 20, 20, 2, 0.1, 0.02, 10
W7A = "libsvm/w7a.bz2"
METHODS = {
    "slate": {},
    "slate-m": {"momentum": 0.9},
    "acc-fcsg-m": {"momentum": 0.9, "local_steps": LOCAL_STEPS},
    "fedsgda-m": {"momentum": 0.9, "local_steps": LOCAL_STEPS},
}


def network(features: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, 1))


def sampler(labels: Tensor, anchors: int) -> Callable[[], Tensor]:
    """Draws a batch's row numbers, with `anchors` positives first."""
    positives = labels.nonzero()[:, 0]

    def draw() -> Tensor:
        rows = torch.randint(len(labels), (BATCH,))
        if anchors:
            rows[:anchors] = positives[torch.randint(len(positives), (anchors,))]
        return rows

    return draw


def plain_loop(parties: list[Rows], hidden: int, method: str) -> Callable[[], None]:
    features = parties[0][0].shape[1]
    start = nn.utils.parameters_to_vector(network(features, hidden).parameters()).detach()
    anchors, loss = ANCHORS, precision_loss(ANCHORS, MARGIN)
    if method == "fedsgda-m":
        anchors, loss = 0, auroc_loss(float(parties[0][1].mean()))
        start = torch.cat([start, torch.zeros(3)])
    loop = Loop(start, [features, hidden, 1], PARTIES, loss, LR, **METHODS[method])
    samplers = [sampler(labels, anchors) for _, labels in parties]

    def step() -> None:
        drawn = [draw() for draw in samplers]
        loop.step([(x[rows], y[rows]) for (x, y), rows in zip(parties, drawn, strict=True)])

    return step


def libauc(rows: Rows, mode: str) -> Callable[[], None]:
    """One batch of 20, without a data loader."""
    features, labels = rows
    model, draw = network(features.shape[1], 28), sampler(labels, ANCHORS)
    loss = APLoss(len(labels), margin=MARGIN, device="cpu")
    optimiser = SOAP(model.parameters(), LR, mode, momentum=0, weight_decay=0, device="cpu")

    def step() -> None:
        batch = draw()
        optimiser.zero_grad()
        loss(model(features[batch]).sigmoid(), labels[batch], batch).backward()
        optimiser.step()

    return step


def through_python(parties: list[Rows], hidden: int, method: str, steps: int) -> float:
    rounds = steps // METHODS[method].get("local_steps", 1)
    result = phalanx.train(
        network(parties[0][0].shape[1], hidden),
        parties,
        objective="auroc" if method == "fedsgda-m" else {"name": "auprc", "margin": MARGIN},
        method={"name": method, "lr": LR, "batch_size": BATCH, **METHODS[method]},
        rounds=rounds,
        eval_every=rounds,
        eval_parties=1,
    )
    return result.summary["train_seconds"] / steps


def through_command(steps: int = 1000) -> float:
    overrides = [f"data.train={data_path(W7A)}", f"parties.count={PARTIES}", f"rounds={steps}"]
    overrides += ["model.name=mlp", "model.hidden=[28]", "method.name=slate"]
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "phalanx", "run", *overrides, f"method.batch_size={BATCH}"]
        subprocess.run([*command, "--out", out], check=True, capture_output=True)
        return json.loads(Path(out, "summary.json").read_text())["train_seconds"] / steps


def dealt(rows: Rows) -> list[Rows]:
    return [(rows[0][i::PARTIES].clone(), rows[1][i::PARTIES].clone()) for i in range(PARTIES)]


def beside_the_loop(jobs: list[tuple[str, Rows, int, list[str]]]) -> Iterator[list[object]]:
    for label, rows, hidden, methods in jobs:
        parties = dealt(rows)
        for method in methods:
            timers = {
                "loop": partial(seconds, plain_loop(parties, hidden, method), 20),
                "ours": partial(through_python, parties, hidden, method, 100),
            }
            loop, ours = side_by_side(timers).values()
            yield [
                f"{label}, {rows[0].shape[1]}-{hidden}-1",
                method,
                1e3 * loop,
                1e3 * ours,
                loop / ours,
            ]


def beside_libauc(rows: Rows) -> Iterator[list[object]]:
    timers = {
        f"LibAUC's SOAP, {mode}": partial(seconds, libauc(rows, mode), 300)
        for mode in ("sgd", "adam")
    }
    for method in ("slate", "slate-m"):
        timers[f"{method}, Python"] = partial(through_python, dealt(rows), 28, method, 300)
    times = side_by_side(timers) | {"slate, command": through_command()}
    return ([name, 1e3 * time, time / times["LibAUC's SOAP, sgd"]] for name, time in times.items())


def libsvm(name: str) -> Rows:
    features, labels = load_svmlight_file(data_path(name))
    return torch.tensor(features.toarray()).float(), torch.tensor(labels > 0).float()


if __name__ == "__main__":
    torch.set_num_threads(1)
    w7a, digits = libsvm(W7A), read_idx(data_path("mnist/t10k-images-idx3-ubyte.gz"))
    mnist = torch.tensor(digits.features).flatten(1), torch.tensor(digits.labels == 8).float()
    jobs = [
        ("w7a", w7a, 28, list(METHODS)),
        ("phishing", libsvm("libsvm/phishing.bz2"), 16, ["slate"]),
        ("MNIST", mnist, 100, ["slate"]),
    ]
    print_table(["job", "method", "loop (ms)", "Phalanx (ms)", "speed-up"], beside_the_loop(jobs))
    print()
    print_table(["step on w7a", "time (ms)", "in LibAUC's steps"], beside_libauc(w7a))
