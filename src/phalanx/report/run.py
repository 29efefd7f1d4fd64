"""The report of one run."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import tomli_w

from phalanx.report.bans import bans_section
from phalanx.report.classes import class_section, ranking_section
from phalanx.report.network import network_section
from phalanx.report.page import Section, Table, panel, render
from phalanx.report.participation import simulated_time, staleness
from phalanx.report.parties import columns_section, parties_section
from phalanx.report.privacy import privacy_section
from phalanx.report.record import Record
from phalanx.report.topology import topology_section

_CURVES = {
    "gap": "f - f*",
    "loss": "loss",
    "grad_norm": "gradient norm",
    "test_accuracy": "test accuracy",
    "test_worst_class_accuracy": "test accuracy of the worst class",
    "test_adversarial_accuracy": "test accuracy under attack",
    "test_adapted_accuracy": "test accuracy after adaptation",
    "test_adapted_loss": "test loss after adaptation",
    "test_auroc": "test AUROC",
    "test_average_precision": "test average precision",
    "test_mse": "test mean squared error",
    "test_loss": "test loss",
}


def render_run(path: Path) -> str:
    """The page for the run folder at `path`."""
    record = Record.read(path)
    summary = record.summary
    outcome = (
        f"{summary['status'].replace('-', ' ').capitalize()} after {summary['rounds']:,} rounds."
    )
    lead = [outcome, *filter(None, [summary.get("message"), summary["guarantee"]])]
    if "drawn_round" in summary:
        lead.append(f"The model and its results are those of round {summary['drawn_round']:,}.")
    sections = [section for build in _SECTIONS if (section := build(record)) is not None]
    return render(f"Phalanx run: {path.resolve().name}", lead, sections)


def _results(record: Record) -> Section:
    costs = [
        (name, int(record.metrics[name][-1]))
        for name in ("sample_gradients", "bytes_up", "bytes_down")
    ]
    rows = [*record.summary["final"].items(), *costs, ("seconds", record.summary["train_seconds"])]
    return Section("Results", tables=[Table(["metric", "value"], rows)])


def _convergence(record: Record) -> Section:
    figures = []
    for name, label in _CURVES.items():
        values = record.gap() if name == "gap" else record.metrics.get(name)
        if values is None:
            continue
        shown = np.abs(values) < 1e100
        figure, axes = panel("round", label)
        axes.plot(record.metrics["round"][shown], values[shown], marker=".", markersize=3)
        positive = values[shown & (values > 0)]
        if len(positive) and positive.max() > 100 * positive.min():
            axes.set_yscale("log")
            axes.minorticks_off()
        figures.append(figure)
    return Section("Convergence", figures=figures)


def _suspicion(record: Record) -> Section | None:
    parties = record.summary["suspicion"]
    if not parties:
        return None
    rows = [
        (
            party["party"],
            party["distance"] and round(party["distance"], 2),
            party["rejected"],
            "simulated attacker" if party["party"] >= record.first_attacker else "",
        )
        for party in parties
    ]
    return Section(
        "Which party is lying?",
        "Each party's distance from the aggregate, as a multiple of the median party's, over a "
        "sample of rounds. A rejected reply proves a fault. A large distance does not: a party "
        "with unusual data also sits far away, and a careful attacker sits close.",
        [Table(["party", "distance", "rejected replies", ""], rows)],
    )


def _settings(record: Record) -> Section:
    return Section("Settings", code=tomli_w.dumps(record.settings))


_SECTIONS: list[Callable[[Record], Section | None]] = [
    _results,
    network_section,
    _convergence,
    privacy_section,
    ranking_section,
    class_section,
    simulated_time,
    staleness,
    parties_section,
    topology_section,
    bans_section,
    _suspicion,
    columns_section,
    _settings,
]
