"""The report's account of what a private run protects."""

from phalanx.report.page import Section, Table, panel
from phalanx.report.record import Record

_LABELS = {
    "unit": "unit",
    "neighbours": "neighbouring data sets differ by",
    "spent": "epsilon spent",
    "budget": "epsilon allowed",
    "delta": "delta",
    "trusted": "who must be trusted",
    "covers": "the guarantee covers",
    "withheld": "withheld",
    "outside": "not covered",
    "noise_multiplier": "noise multiplier",
    "sampling_rate": "sampling rate",
    "clip": "clip",
    "masking": "secure aggregation",
    "limit": "masked coordinates are clipped to",
    "resolution": "fixed-point resolution",
}


def privacy_section(record: Record) -> Section | None:
    if "privacy" not in record.summary:
        return None
    terms = record.summary["privacy"] | {"spent": record.summary["final"].get("epsilon")}
    rows = [(label, terms[key]) for key, label in _LABELS.items() if terms.get(key) is not None]
    figures = []
    if "epsilon" in record.metrics:
        figure, axes = panel("round", "epsilon spent")
        axes.plot(record.metrics["round"], record.metrics["epsilon"])
        axes.axhline(terms["budget"], color="grey", linestyle="--")
        figures.append(figure)
    return Section("Privacy", tables=[Table(["", ""], rows)], figures=figures)
