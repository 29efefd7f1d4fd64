"""Taking part in a run with one's own rows."""

import threading
from collections.abc import Mapping
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any

from phalanx.core.random import Key
from phalanx.experiment.consortium.contribution import Contribution
from phalanx.experiment.consortium.home import PartyFolder
from phalanx.experiment.folder import RunFolder
from phalanx.experiment.process import deferred_interrupts
from phalanx.experiment.result import Result
from phalanx.privacy.terms import LEDGER_NAME, Terms
from phalanx.runners.network.audit import Audit
from phalanx.runners.network.identity import PARTY, Identity
from phalanx.runners.network.line import Line
from phalanx.runners.network.party import Party
from phalanx.runners.network.switchboard import Switchboard


def join(
    address: str,
    *,
    identity: str | PathLike[str],
    data: Any,
    out: str | PathLike[str],
    test: Any = None,
    model: Any = None,
    parts: Mapping[str, Any] | None = None,
    reading: Mapping[str, Any] | None = None,
    listen: str | None = None,
    device: str = "cpu",
    max_epsilon: float | None = None,
    require_secure_aggregation: bool = False,
    ledger: str | PathLike[str] | None = None,
    resume: bool = False,
    stop: threading.Event | None = None,
    key: Key | None = None,
) -> Result:
    """Take part in the run at `HOST:PORT` until it ends, and write its model to `out`.

    Args:
        identity: This party's identity folder.
        data: A file, a `(features, labels)` pair or a `Dataset`; and so is `test`.
        model: If the experiment's model is custom: an `nn.Module`, or `FILE.py:FUNCTION`.
        parts: The same for any other custom part, such as `{"objective": loss}`.
        reading: Keys of `[data]` that differ for this party's files, such as `delimiter`.
        listen: `HOST:PORT` at which neighbours reach this party in a serverless run.
        max_epsilon: The most that all the runs in the ledger may spend, by this party's own noise.
        ledger: The record of what has been released. Default: `ledger.jsonl` in `identity`.
        stop: Set it from any thread to leave as Ctrl-C does, with `KeyboardInterrupt`.
        key: Replaces the key from the operating system, for tests only.
    """
    own = {**(parts or {}), **({} if model is None else {"model": model})}
    folder = RunFolder(Path(out))
    member = Identity(Path(identity), PARTY)
    accounts = member.folder / LEDGER_NAME if ledger is None else Path(ledger)
    terms = Terms(accounts, max_epsilon, require_secure_aggregation)
    contribution = Contribution(data, test, own, device, reading or {}, terms)
    home = PartyFolder(folder, resume, member, contribution, key, listen)
    with closing(Switchboard(member)) as board, deferred_interrupts() as interrupted:
        hello = {"token": home.token, "listen": listen and board.listen(listen)}
        line = Line(board, Audit(folder.path), address, hello)
        line.stop = stop or interrupted
        party = Party(line, home)
        with home.threads:
            outcome = party.run()
        try:
            return home.finish(party, outcome)
        finally:
            line.send({"kind": "reply"})
