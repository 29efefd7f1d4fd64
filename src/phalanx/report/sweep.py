"""The report of a sweep: a page, two tables and the figures as PDF."""

import csv
import io
import json
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from phalanx.core.spreadsheets import inert
from phalanx.report.cells import LR, Group, Run, best_groups, choose_metric, metric_names
from phalanx.report.comparison import Comparison, comparisons, curves, heat_map
from phalanx.report.page import Section, Table, render

_MOST_PANELS = 300
_MOST_LINES = 40
_MOST_ROWS = 2000


def sweep_files(name: str, runs: Sequence[Run], metric: str | None = None) -> dict[str, bytes]:
    """The report's files, by their paths in the sweep's folder."""
    metric = choose_metric(runs, metric)
    groups = best_groups(runs, metric)
    best = best_table(groups, metric)
    files = {"runs.csv": _csv(tidy_table(runs)), "best.csv": _csv(best)}
    counts = Counter(run.status for run in runs)
    lead = [
        f"{len(runs):,} runs: "
        + ", ".join(f"{n:,} {status}" for status, n in counts.items())
        + ".",
        "Each setting is shown at the step size with the lowest mean final training loss. Lines "
        "are means over seeds and bands are their range. runs.csv lists every run, best.csv "
        "holds the last table, and figures/ holds each figure as PDF.",
    ]
    sections, panels = [], 0
    for number, comparison in enumerate(comparisons(groups), 1):
        # A lone defence's attacks are easier to compare in one panel.
        lone = len(comparison.defences) == 1 and len(comparison.attacks) <= _MOST_LINES
        drawn = comparison.transposed() if lone else comparison
        panels += len(drawn.attacks) * len(drawn.costs)
        if panels > _MOST_PANELS or len(drawn.defences) > _MOST_LINES:
            lead.append("The sweep is too large to draw in full; the tables are complete.")
            break
        figures = _figures(drawn, metric)
        files |= {f"figures/sweep-{number}-{kind}.pdf": _pdf(f) for kind, f in figures.items()}
        title = f"{number}. {comparison.title}" if comparison.title else "Defences and attacks"
        sections.append(Section(title, _caveat(comparison), figures=list(figures.values())))
    if groups:
        cut = "Its first rows; best.csv has them all." if len(groups) > _MOST_ROWS else ""
        sections.append(
            Section("Best step sizes", cut, [Table(best.header, best.rows[:_MOST_ROWS])])
        )
    if problems := [run for run in runs if run.status not in ("finished", "not run")]:
        rows = [(run.status, run.folder, run.message) for run in problems[:_MOST_ROWS]]
        table = Table(["status", "folder", "cause"], rows)
        sections.append(Section("Runs that did not finish", tables=[table]))
    return files | {"report.html": render(f"Phalanx sweep: {name}", lead, sections).encode()}


def tidy_table(runs: Sequence[Run]) -> Table:
    """A row for each run: its swept settings, how it ended, and its final metrics."""
    keys, metrics = _keys(runs), metric_names(runs)
    rows = [
        [
            *(_shown(run.values.get(key)) for key in keys),
            run.status,
            *(_shown(run.final(name)) for name in metrics),
            run.folder,
            run.message,
        ]
        for run in runs
    ]
    return Table([*keys, "status", *metrics, "folder", "message"], rows)


def best_table(groups: Sequence[Group], metric: str) -> Table:
    """A row for each setting: its best step size, and the mean and spread over seeds there."""
    keys = sorted(_keys(groups), key=lambda key: key == LR)
    rows = [
        [
            *(_shown(group.values.get(key)) for key in keys),
            len(group.runs),
            group.diverged,
            *map(_shown, group.final(metric)),
        ]
        for group in groups
    ]
    return Table([*keys, "seeds", "diverged", f"{metric} mean", f"{metric} sd"], rows)


def _keys(items: Sequence[Run] | Sequence[Group]) -> list[str]:
    return list(dict.fromkeys(key for item in items for key in item.values))


def _shown(value: Any) -> Any:
    if isinstance(value, float):
        if math.isnan(value):
            return None
        return int(value) if 1e3 < value < 1e15 and not value % 1 else value
    return json.dumps(value) if isinstance(value, list | bool) else value


def _figures(comparison: Comparison, metric: str) -> dict[str, Figure]:
    by_cost = {c.replace("_", "-"): curves(comparison, metric, c) for c in comparison.costs}
    return {"heat-map": heat_map(comparison, metric), **by_cost}


def _caveat(comparison: Comparison) -> str:
    records = {key: group.runs[0].record for key, group in comparison.groups.items()}
    outside = [d for (d, _), r in records.items() if r and not r.summary["within_guarantee"]]
    names = "all" if set(outside) == set(comparison.defences) else "; ".join(dict.fromkeys(outside))
    return f"Defences that face more attackers than they tolerate: {names}." if outside else ""


def _csv(table: Table) -> bytes:
    text = io.StringIO()
    rows = [[inert(value) for value in row] for row in [table.header, *table.rows]]
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


def _pdf(figure: Figure) -> bytes:
    content = io.BytesIO()
    # Publishers refuse the Type 3 fonts that Matplotlib writes by default.
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(content, format="pdf", metadata={"CreationDate": None})
    return content.getvalue()
