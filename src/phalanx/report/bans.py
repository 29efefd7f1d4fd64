"""The report's section on peers that BTARD removed."""

from phalanx.report.page import Section, Table
from phalanx.report.record import Record


def bans_section(record: Record) -> Section | None:
    bans = record.summary.get("bans")
    if bans is None:
        return None
    if not bans:
        return Section("Bans", "No peer was banned.")
    return Section(
        "Bans",
        "A disputed message removes both peers, of whom one may be honest, and a withheld one "
        "may be a mere outage. Every other reason is a proven fault.",
        [
            Table(
                ["party", "round", "reason"], [(b["party"], b["round"], b["reason"]) for b in bans]
            )
        ],
    )
