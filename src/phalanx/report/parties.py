"""The report's sections on the parties' own results, and on how their tables were encoded."""

from typing import Any

from phalanx.report.page import Section, Table
from phalanx.report.record import Record

_METRICS = {
    "test_auroc": "AUROC",
    "test_average_precision": "average precision",
    "test_accuracy": "accuracy",
    "test_mse": "mean squared error",
    "test_loss": "loss",
}
_MOST_ROWS = 200


def parties_section(record: Record) -> Section | None:
    """The shared model on each party's test rows, beside the party's model trained alone."""
    summary = record.summary
    parties, tests = summary.get("parties", []), summary.get("test_by_party", [])
    metrics = {key: label for key, label in _METRICS.items() if key in summary["final"]}
    alone = any("alone" in party for party in parties)
    tables = []
    if tests:
        owners = {party["test_set"]: party for party in parties if "test_set" in party}
        sides = (", together", ", alone") if alone and owners else ("",)
        rows = []
        for test in tests[:_MOST_ROWS]:
            owner = owners.get(test["party"], {})
            results = (test, owner.get("alone_on_own_rows", {}))[: len(sides)]
            scores = [_rounded(result.get(key)) for key in metrics for result in results]
            rows.append([owner.get("name", test["party"]), test["rows"], *scores])
        names = [label + side for label in metrics.values() for side in sides]
        tables.append(Table(["tested on the rows of", "test rows", *names], rows))
    if alone:
        trained = [(party["name"], party["rows"], party.get("alone", {})) for party in parties]
        rows = [
            [name, count, *(_rounded(result.get(key)) for key in metrics)]
            for name, count, result in [("everyone together", None, summary["final"]), *trained]
        ]
        names = [f"{label} on all test rows" for label in metrics.values()]
        tables.append(Table(["trained by", "training rows", *names], rows[:_MOST_ROWS]))
    text = "A ranking metric is blank where the test rows hold a single class."
    if alone:
        text += (
            " A party alone trains on its own rows, without attackers, for as many rounds and "
            "with the same model and columns. Its row is blank if that run failed."
        )
    return Section("Parties", text, tables) if tables else None


def columns_section(record: Record) -> Section | None:
    """What became of each column of the tables."""
    columns = record.schema.get("columns")
    if not columns:
        return None
    rows = [
        (column["name"], None, None, ", ".join(map(str, column["categories"])))
        if column["categories"]
        else (column["name"], column["centre"], column["deviation"], None)
        for column in columns[:_MOST_ROWS]
    ]
    text = [f"{len(columns):,} columns make {record.schema['shape'][0]:,} features."]
    if label := record.schema.get("label"):
        text.append(f"The label is {label!r}.")
    table = Table(["column", "centre", "deviation", "categories"], rows)
    return Section("Columns", " ".join([*text, *record.schema["notes"]]), [table])


def _rounded(value: Any) -> Any:
    return None if value is None else float(f"{value:.3g}")
