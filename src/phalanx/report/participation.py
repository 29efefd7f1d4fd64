"""Report sections on simulated time, staleness and who took part."""

import numpy as np

from phalanx.report.page import Section, Table, panel
from phalanx.report.record import Record

_HEADLINES = {
    "test_accuracy": "test accuracy",
    "test_mse": "test mean squared error",
    "loss": "loss",
}


def simulated_time(record: Record) -> Section | None:
    name = next((name for name in _HEADLINES if name in record.metrics), None)
    if name is None or "simulated_seconds" not in record.metrics:
        return None
    values = record.metrics[name]
    shown = np.abs(values) < 1e100
    progress, axes = panel("simulated seconds", _HEADLINES[name])
    axes.plot(record.metrics["simulated_seconds"][shown], values[shown], marker=".", markersize=3)

    participation, count = record.summary["participation"], record.settings["parties"]["count"]
    parties, speeds, replies = np.array(
        [(party["party"], party["speed"], party["replies"]) for party in participation["parties"]]
    ).T
    shares, axes = panel("party's speed (row gradients a second)", "replies used")
    honest = parties < record.first_attacker
    axes.scatter(speeds[honest], replies[honest], s=12, label="honest")
    if not honest.all():
        axes.scatter(speeds[~honest], replies[~honest], s=18, marker="x", label="attacker")
        axes.legend()
    axes.set_ylim(0, 1.1 * max(replies.max(), 1))
    text = (
        f"The run used {participation['replies']:,} replies, from {participation['heard']:,} of "
        f"the {count:,} parties. Where fast parties reply more often, their data weighs more."
    )
    if len(parties) < count:
        text += f" The plot shows {len(parties)} parties, evenly spaced in order of speed."
    return Section("Simulated time and participation", text, figures=[progress, shares])


def staleness(record: Record) -> Section | None:
    counts = np.array(record.summary.get("staleness", []))
    if not counts.sum():
        return None
    figure, axes = panel("staleness (rounds)", "updates")
    axes.stairs(counts, np.arange(len(counts) + 1) - 0.5, fill=True)
    quantiles = np.searchsorted(counts.cumsum(), np.array([0.5, 0.9, 1]) * counts.sum())
    return Section(
        "Staleness",
        "How many rounds passed between a party fetching the model and its update being used.",
        [Table(["median", "90th percentile", "most"], [quantiles.tolist()])],
        [figure],
    )
