"""The pieces that pages are made of, and their rendering. All text is escaped."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]


@dataclass(frozen=True)
class Section:
    """A heading, then any of a paragraph, tables, figures and preformatted text."""

    title: str
    text: str = ""
    tables: Sequence[Table] = ()
    figures: Sequence[Figure] = field(default_factory=list)
    code: str = ""


def panel(xlabel: str, ylabel: str, size: tuple[float, float] = (4.6, 3.2)) -> tuple[Figure, Axes]:
    """An empty plot in the house style. Its labels are plain text, never formulas."""
    figure = Figure(figsize=size)
    axes = figure.add_axes((0.85 / size[0], 0.55 / size[1], 1 - 1 / size[0], 1 - 0.7 / size[1]))
    axes.set_xlabel(xlabel, parse_math=False)
    axes.set_ylabel(ylabel, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.locator_params(nbins=5)
    return figure, axes


def render(title: str, lead: Sequence[str], sections: Sequence[Section]) -> str:
    """One HTML page that needs no other file and runs no script."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("phalanx.report"), autoescape=True, trim_blocks=True
    )
    environment.filters.update(picture=_picture, cell=_cell)
    return environment.get_template("page.html").render(title=title, lead=lead, sections=sections)


def _picture(figure: Figure) -> str:
    content = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "phalanx"}):
        figure.savefig(content, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(content.getvalue()).decode()


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.6g}"
    return f"{value:,}" if type(value) is int else str(value)
