"""The audit log: who joined, who was refused, and whose replies were late or malformed."""

import datetime
import json
import logging
from collections import Counter
from pathlib import Path

from phalanx.core.errors import RunError

NAME = "audit.jsonl"
LOGGER = logging.getLogger("phalanx.network")
LOGGER.addHandler(logging.NullHandler())

_IN_FULL, _SHOWN = 100, 3
_LONGEST = 400


def printable(text: str, longest: int = _LONGEST) -> str:
    """Text from the wire, cut short and unable to move a terminal's cursor or forge a line.

    >>> print(printable("a\\n\\x1b[2Jb"))
    a\\n\\x1b[2Jb
    """
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:longest])


class Audit:
    """Appends one JSON object a line, and repeats it to the `phalanx.network` logger.

    So that nobody can fill the disk, a member's event is written the first hundred times and
    then whenever its count doubles.
    """

    def __init__(self, folder: Path | None) -> None:
        self.path = None if folder is None else folder / NAME
        self.counts: Counter[tuple[str | None, str]] = Counter()

    def note(
        self, event: str, member: str | None = None, reason: str = "", round: int | None = None
    ) -> None:
        self.counts[member, event] += 1
        count = self.counts[member, event]
        doubled = count.bit_count() == 1
        if count > _IN_FULL and not doubled:
            return
        reason = printable(reason)
        if count <= _SHOWN or doubled:
            when = "" if round is None else f" in round {round}"
            times = f" ({count} times)" if count > _SHOWN else ""
            who = "" if member is None else f"{printable(member)}: "
            LOGGER.info("%s%s%s%s%s", who, event, when, times, reason and f": {reason}")
        if self.path is None:
            return
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        entry = {"time": now, "event": event, "member": member, "round": round}
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a") as file:
                file.write(json.dumps(entry | {"reason": reason, "count": count}) + "\n")
        except OSError as error:
            raise RunError(f"cannot write {self.path}: {error.strerror}") from None
