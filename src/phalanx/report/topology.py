"""The report's section on a serverless run's graph."""

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from phalanx.report.page import Section, Table, panel
from phalanx.report.record import Record

_LAID_OUT = 100
_LABELLED = 40


def topology_section(record: Record) -> Section | None:
    """The graph, how fast it mixes, and how far apart the parties stayed."""
    topology = record.summary.get("topology")
    if topology is None:
        return None
    figure, axes = panel("round", "consensus error")
    errors = record.metrics["consensus_error"]
    shown = (errors > 0) & (errors < 1e100)
    axes.plot(record.metrics["round"][shown], errors[shown], marker=".", markersize=3)
    if shown.any():
        axes.set_yscale("log")
    drawn = [_drawing(record, topology["links"])] if topology["links"] else []
    rows = [
        ("directed links", topology["link_count"]),
        ("period, in rounds", topology["period"]),
        ("spectral gap", topology["spectral_gap"]),
    ]
    return Section(
        "Topology",
        "One period of mixing shrinks the parties' disagreement by at least the spectral gap. The "
        "consensus error is their models' mean squared distance from the model that was "
        "evaluated. Simulated attackers are red.",
        [Table(["", "value"], rows)],
        [*drawn, figure],
    )


def _drawing(record: Record, links: list[list[int]]) -> Figure:
    import networkx

    count = record.settings["parties"]["count"]
    graph = networkx.empty_graph(count)
    graph.add_edges_from(links)
    layout = networkx.kamada_kawai_layout if count <= _LAID_OUT else networkx.circular_layout
    places = np.array(list(layout(graph).values()))
    attacks = np.arange(count) >= record.first_attacker

    figure = Figure(figsize=(3.2, 3.2))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    axes.set_aspect("equal")
    axes.margins(0.08)
    axes.add_collection(LineCollection(list(places[list(graph.edges)]), colors="0.7", zorder=1))
    size = 160 if count <= _LABELLED else 10
    axes.scatter(places[:, 0], places[:, 1], size, np.where(attacks, "tab:red", "tab:blue"))
    for party, (x, y) in enumerate(places if count <= _LABELLED else []):
        axes.text(x, y, str(party), color="white", size=7, ha="center", va="center")
    return figure
