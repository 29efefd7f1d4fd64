"""Keeping users' text inert in the CSV files that Phalanx writes."""

from typing import Any


def inert(cell: Any) -> Any:
    """A spreadsheet would run text that begins like a formula.

    >>> inert("=1+1"), inert(" @x"), inert("yes"), inert(-1)
    ("'=1+1", "' @x", 'yes', -1)
    """
    if not isinstance(cell, str):
        return cell
    risky = cell.startswith(("\t", "\r")) or cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if risky else cell
