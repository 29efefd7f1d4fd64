"""The report's section on a run between organisations."""

from phalanx.report.page import Section, Table
from phalanx.report.record import Record

_COLUMNS = {
    "party": "party",
    "name": "name",
    "replies": "replies",
    "mean_seconds": "mean seconds",
    "late": "late",
    "missing": "missing",
    "malformed": "malformed",
}


def network_section(record: Record) -> Section | None:
    if "network" not in record.summary:
        return None
    rows = [[party[key] for key in _COLUMNS] for party in record.summary["network"]["parties"]]
    return Section(
        "Attendance",
        "Every loss and test metric on this page is self-reported: each party computed it on rows "
        "that nobody else saw, and a dishonest one can distort it. Test scores came as histograms "
        "with fixed bins. The coordinator itself observed this table; audit.jsonl has the events.",
        [Table(list(_COLUMNS.values()), rows)] if rows else [],
    )
