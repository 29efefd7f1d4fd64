"""Figures that compare defences under attacks."""

import math
import os
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, NullLocator

from phalanx.report.cells import LR, Group, Values, grouped, higher_is_better, identity

COSTS = {
    "round": "rounds",
    "sample_gradients": "sample gradients",
    "bytes_up": "bytes sent",
    "simulated_seconds": "simulated seconds",
}
_TITLES = {"gap": "f - f*", "grad_norm": "gradient norm"}
# By key, or else by section. Keys that say how a method is run belong with the method.
_ROLES = {"attack": "attack"} | dict.fromkeys(
    ("method", "aggregator", "rounds", "clock.concurrency", "clock.deadline"), "defence"
)
_PANELS_ACROSS = 5
_DASHES = ("-", "--", ":", "-.")


@dataclass(frozen=True)
class Comparison:
    """The groups that share a problem, by the labels of their defence and their attack."""

    title: str
    groups: dict[tuple[str, str], Group]

    @property
    def defences(self) -> list[str]:
        return list(dict.fromkeys(defence for defence, _ in self.groups))

    @property
    def attacks(self) -> list[str]:
        return list(dict.fromkeys(attack for _, attack in self.groups))

    @property
    def costs(self) -> list[str]:
        """Simulated time is among them only for runs on a clock."""
        runs = [group.runs[0] for group in self.groups.values()]
        return [cost for cost in COSTS if any(run.curve(cost) is not None for run in runs)]

    def transposed(self) -> "Comparison":
        """The same groups, with attacks drawn where defences would be."""
        return Comparison(self.title, {(a, d): group for (d, a), group in self.groups.items()})


def comparisons(groups: Sequence[Group]) -> list[Comparison]:
    """Methods and aggregators are defences; every key that is not an attack's makes a problem."""
    problems = list(grouped(groups, lambda group: identity(_role(group, "problem"))).values())
    titles = _labels([_role(members[0], "problem") for members in problems])
    found = []
    for title, members in zip(titles, problems, strict=True):
        defences = _labels([_role(group, "defence") for group in members], "default")
        attacks = _labels([_role(group, "attack") for group in members], "no attack")
        if len(set(attacks)) == 1:
            attacks = [_setting(members[0], "attack") or "no attack"] * len(members)
        if len(set(defences)) == 1:
            defences = [_setting(members[0], "method")] * len(members)
        keys = zip(defences, attacks, strict=True)
        found.append(Comparison(title, dict(zip(keys, members, strict=True))))
    return found


def _setting(group: Group, section: str) -> str:
    record = group.runs[0].record
    return "" if record is None else str(record.settings.get(section, {}).get("name", ""))


def _role(group: Group, role: str) -> Values:
    return {
        key: value
        for key, value in group.values.items()
        if key != LR and (_ROLES.get(key) or _ROLES.get(key.partition(".")[0], "problem")) == role
    }


def _labels(tables: Sequence[Values], empty: str = "") -> list[str]:
    """A short text for each table, from the keys that tell it from the others."""
    keys = list(dict.fromkeys(key for table in tables for key in table))
    # Names go first, and a further key only if those before it leave two tables alike.
    chosen: list[str] = []
    for key in sorted(keys, key=lambda key: not key.endswith(".name")):
        if _distinct(tables, [*chosen, key]) > _distinct(tables, chosen):
            chosen.append(key)
    paths = {str(table[key]) for table in tables for key in chosen if os.sep in str(table.get(key))}
    folder = os.path.commonprefix(list(paths)).rpartition(os.sep)[0] + os.sep  # noqa: RUF071

    def word(key: str, value: Any) -> str:
        text = str(value).removeprefix(folder)
        if key in ("method.name", "aggregator.name", "attack.name"):
            return text
        return f"{key.removesuffix('.name').rpartition('.')[2]}={text}"

    return [
        ", ".join(word(key, table[key]) for key in chosen if key in table) or empty
        for table in tables
    ]


def _distinct(tables: Sequence[Values], keys: Sequence[str]) -> int:
    return len({identity({key: table.get(key) for key in keys}) for table in tables})


def heat_map(comparison: Comparison, metric: str) -> Figure:
    """Each defence's final mean under each attack; lighter is better."""
    defences, attacks = comparison.defences, comparison.attacks
    values = np.full((len(defences), len(attacks)), np.nan)
    left = 0.3 + 0.08 * max(map(len, defences))
    width, height = left + 0.95 * len(attacks) + 0.2, 1.1 + 0.36 * len(defences)
    figure = Figure(figsize=(max(width, 3.0), height))
    size = figure.get_figwidth()
    axes = figure.add_axes(
        (left / size, 0.7 / height, (width - left - 0.2) / size, 1 - 1.1 / height)
    )
    cells = {(defences.index(d), attacks.index(a)): g for (d, a), g in comparison.groups.items()}
    for position, group in cells.items():
        values[position] = group.final(metric)[0]
    finite = values[np.isfinite(values)] if np.isfinite(values).any() else np.ones(1)
    norm = (LogNorm if _spans_decades(finite) else Normalize)(finite.min(), finite.max())
    colours = matplotlib.colormaps["viridis" if higher_is_better(metric) else "viridis_r"]
    axes.pcolormesh(values, norm=norm, cmap=colours.with_extremes(bad="#e8ecf1"))
    for (row, column), group in cells.items():
        value = values[row, column]
        text = "diverged" if group.diverged else "" if math.isnan(value) else f"{value:.3g}"
        dark = math.isfinite(value) and colours(norm(value))[1] < 0.6
        colour = "white" if dark else "black"
        axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", size=9, color=colour)
    names = [textwrap.fill(attack, 12) for attack in attacks]
    axes.set_xticks(np.arange(len(attacks)) + 0.5, names, size=9, parse_math=False)
    axes.set_yticks(np.arange(len(defences)) + 0.5, defences, size=9, parse_math=False)
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.set_title(f"final {metric_title(metric)}", size=10, y=1.0, parse_math=False)
    return figure


def curves(comparison: Comparison, metric: str, cost: str) -> Figure:
    """A panel for each attack: each defence's mean against `cost`, over its range of seeds."""
    attacks, defences = comparison.attacks, comparison.defences
    down = math.ceil(len(attacks) / _PANELS_ACROSS)
    across = math.ceil(len(attacks) / down)
    width = max(0.9 + 2.3 * across, 5.0)
    columns = max(min(int(width / (0.6 + 0.075 * max(map(len, defences)))), len(defences)), 1)
    legend = 0.1 + 0.21 * math.ceil(len(defences) / columns)
    height = (2.7 if len(attacks) > 1 else 3.6) * down + legend
    figure = Figure(figsize=(width, height))
    margins = {"left": 0.8 / width, "right": 1 - 0.2 / width, "top": 1 - 0.3 / height}
    layout = {**margins, "bottom": (legend + 0.5) / height, "wspace": 0.1, "hspace": 0.42}
    panels = figure.subplots(down, across, sharey=True, squeeze=False, gridspec_kw=layout).flat
    styles: dict[str, dict[str, Any]] = {
        name: {"color": f"C{index % 10}", "linestyle": _DASHES[index // 10 % 4], "linewidth": 1.3}
        for index, name in enumerate(defences)
    }
    shown = [np.empty(0)]
    for (defence, attack), group in comparison.groups.items():
        xs, ys = group.curves(cost), group.curves(metric)
        if xs is not None and ys is not None:
            # A run that blew up would squash all the others.
            with np.errstate(invalid="ignore"):
                kept = (np.abs(ys) <= 1e3 * max(abs(ys[0, 0]), 1)).all(axis=0) | (metric in COSTS)
            axes, x, ys = panels[attacks.index(attack)], xs.mean(axis=0)[kept], ys[:, kept]
            axes.plot(x, ys.mean(axis=0), **styles[defence])
            if len(ys) > 1:
                colour = styles[defence]["color"]
                axes.fill_between(x, ys.min(axis=0), ys.max(axis=0), color=colour, alpha=0.15, lw=0)
            shown.append(ys.ravel())
    if metric == "gap" or _spans_decades(np.concatenate(shown)):
        panels[0].set_yscale("log")
        panels[0].yaxis.set(major_locator=LogLocator(numticks=6), minor_locator=NullLocator())
    for index, axes in enumerate(list(panels)):
        if index < len(attacks):
            _dress(
                axes, attacks[index], COSTS[cost], "" if index % across else metric_title(metric)
            )
        else:
            axes.remove()
    handles = [Line2D([], [], **styles[name]) for name in defences]
    key = figure.legend(handles, defences, loc="lower center", ncols=columns, frameon=False)
    for text in key.get_texts():
        text.set(parse_math=False, size=9)
    return figure


def _dress(axes: Axes, title: str, xlabel: str, ylabel: str) -> None:
    # Fixed positions spare Matplotlib from measuring every label, which is most of its time.
    axes.set_title(title, size=10, y=1.0, parse_math=False)
    axes.set_xlabel(xlabel, size=9)
    axes.xaxis.set_label_coords(0.5, -0.3 / axes.bbox.height * axes.figure.dpi)
    axes.set_ylabel(ylabel, size=9, parse_math=False)
    axes.yaxis.set_label_coords(-0.58 / axes.bbox.width * axes.figure.dpi, 0.5)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.locator_params(axis="x", nbins=3)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def _spans_decades(values: Any) -> bool:
    return bool(len(values) and values.min() > 0 and values.max() > 100 * values.min())


def metric_title(metric: str) -> str:
    return _TITLES.get(metric, metric.replace("_", " "))
