"""Both halves of evaluation. Sites send sums and counts, and the coordinator forms the metrics."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phalanx.core.messages import Arrays, Request, Statement
from phalanx.data.schema import Schema
from phalanx.kernels.jit import Indices
from phalanx.objectives.oracle import Oracle
from phalanx.protocols.coordinator import Coordinator
from phalanx.protocols.evaluation.ranking import Ranking

_OWN = "total_"
"""Prefixes the sums behind an objective's own test metrics."""


def evaluate(coordinator: Coordinator) -> tuple[dict[str, float], dict[str, Any]]:
    """The current model's metrics, and the curves and breakdowns behind them."""
    state = coordinator.state
    model: Arrays = {name: state[name] for name in ("point", "buffers") if name in state}
    statements = coordinator.channel.survey(Request("evaluate", coordinator.round, model))
    metrics: dict[str, float] = {
        "sample_gradients": sum(int(statement.arrays["samples"]) for statement in statements)
    }
    # Private parties withhold these, and on a network nobody may have answered.
    if statements and all("loss" in statement.arrays for statement in statements):
        metrics["loss"] = float(party_mean(statements, "loss"))
    if statements and all("gradient" in statement.arrays for statement in statements):
        metrics["grad_norm"] = float(party_mean(statements, "gradient").norm())
    tests = coordinator.channel.survey(Request("test", coordinator.round, model))
    if not tests:
        return metrics, {}
    scores, details = _test_metrics([statement.arrays for statement in tests])
    if len(tests) > 1:
        details["test_by_party"] = [
            {"party": int(s.parties[0]), "rows": int(s.arrays["rows"].sum())}
            | _test_metrics([s.arrays])[0]
            for s in tests
        ]
    return metrics | scores, details


def objective_at(coordinator: Coordinator, point: Tensor) -> tuple[float, Tensor]:
    """The honest parties' mean objective at any point of a model without buffers, and its slope."""
    request = Request("evaluate", coordinator.round, {"point": point})
    statements = coordinator.channel.survey(request)
    return float(party_mean(statements, "loss")), party_mean(statements, "gradient")


def party_mean(statements: Sequence[Statement], name: str) -> Tensor:
    """The mean over the parties of a quantity that each statement averages over its own."""
    parties = sum(len(statement.parties) for statement in statements)
    total = torch.zeros_like(statements[0].arrays[name], dtype=torch.float64)
    for statement in statements:  # in place: a gradient may take hundreds of megabytes
        total.add_(statement.arrays[name], alpha=len(statement.parties) / parties)
    return total


def test_statements(
    oracle: Oracle, point: Tensor, schema: Schema, parties: Indices, bins: int | None
) -> list[Statement]:
    """One statement for each source of test rows. With `bins`, scores leave as a histogram."""
    shares = oracle.shares
    statements = []
    for source in range(len(shares.starts)):
        rows = shares.rows_of(source)
        outputs, labels = oracle.outputs(point, rows).cpu(), shares.targets(rows).cpu()
        outputs = outputs.reshape(len(rows), -1)
        if schema.task == "classes" or _looks_like_classes(outputs, labels):
            counts = _class_counts(outputs, labels, bins)
        elif schema.task == "numbers":
            errors = (outputs.double() - labels.reshape(outputs.shape)).square().mean(dim=1)
            counts = {"rows": torch.tensor([len(rows)]), "squared_error": errors.sum()}
        else:
            loss, _ = oracle.evaluate(point, np.array([source]))
            counts = {"rows": torch.tensor([len(rows)]), "loss": torch.tensor(loss * len(rows))}
        for name, mean in oracle.test_means(point, source).items():
            counts[_OWN + name] = torch.tensor(mean * len(rows), dtype=torch.float64)
        statements.append(
            Statement(np.array([source]) if len(shares.starts) > 1 else parties, counts)
        )
    return statements


def _looks_like_classes(outputs: Tensor, labels: Tensor) -> bool:
    """Under a user's own loss: whole-number labels, with an output for each."""
    whole = labels.ndim == 1 and not labels.is_floating_point()
    return whole and int(labels.min()) >= 0 and max(int(labels.max()), 1) < outputs.shape[1]


def _class_counts(outputs: Tensor, labels: Tensor, bins: int | None) -> Arrays:
    classes = max(outputs.shape[1], 2)
    single = outputs.shape[1] == 1
    predicted = (outputs[:, 0] > 0).long() if single else outputs.argmax(dim=1)
    counts = {
        "rows": labels.bincount(minlength=classes),
        "correct": labels[predicted == labels].bincount(minlength=classes),
    }
    if classes == 2:
        logits = outputs[:, 0] if single else outputs[:, 1] - outputs[:, 0]
        counts |= Ranking.of(logits.double().numpy(), labels.numpy(), bins).arrays()
    return counts


def _test_metrics(counts: Sequence[Arrays]) -> tuple[dict[str, float], dict[str, Any]]:
    def total(name: str) -> Tensor:
        return torch.stack([count[name] for count in counts]).sum(dim=0).double()

    rows = total("rows")
    metrics = {
        "test_" + name.removeprefix(_OWN): float(total(name) / rows.sum())
        for name in counts[0]
        if name.startswith(_OWN)
    }
    for name, metric in (("squared_error", "test_mse"), ("loss", "test_loss")):
        if name in counts[0]:
            return {metric: float(total(name) / rows.sum())} | metrics, {}
    metrics = {"test_accuracy": float(total("correct").sum() / rows.sum())} | metrics
    if len(rows) > 2:
        metrics["test_worst_class_accuracy"] = float((total("correct") / rows)[rows > 0].min())
    details: dict[str, Any] = {"class_accuracy": (total("correct") / rows).tolist()}
    if "scores" in counts[0] and rows.all():
        ranking = Ranking.merge(counts)
        metrics["test_auroc"] = ranking.auroc()
        metrics["test_average_precision"] = ranking.average_precision()
        details["ranking"] = ranking.curves()
    return metrics, details
