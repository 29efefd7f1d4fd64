"""Taking part in a run with one's own rows."""

import threading
import zlib
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from phalanx.core.errors import DivergenceError, InputError, RunError, suggestion
from phalanx.core.messages import Arrays
from phalanx.core.random import Key
from phalanx.data.arrays import from_python
from phalanx.data.holdings import Holdings, deal
from phalanx.data.read import BUILTIN, read
from phalanx.data.settings import DataSettings
from phalanx.data.source import Source
from phalanx.experiment.checkpoint import Checkpoint
from phalanx.experiment.consortium.serve import load_record
from phalanx.experiment.folder import FORMAT_VERSION, RunFolder
from phalanx.experiment.predictor import Predictor
from phalanx.experiment.process import deferred_interrupts, threads_for
from phalanx.experiment.result import Result
from phalanx.privacy.terms import LEDGER_NAME, Terms
from phalanx.protocols.plan import Plan
from phalanx.protocols.site import Site
from phalanx.runners.network import wire
from phalanx.runners.network.audit import Audit, printable
from phalanx.runners.network.identity import PARTY, Identity, Signer
from phalanx.runners.network.line import Line
from phalanx.runners.network.offer import accept
from phalanx.runners.network.party import Party, Welcome
from phalanx.runners.network.switchboard import Switchboard
from phalanx.runners.network.vetting import SCORE_BINS

_RECORD = "member.safetensors"
_KEPT = 2
_READING = {"format", "encoding", "delimiter", "decimal", "skip", "header", "columns", "sheet"}


@dataclass(frozen=True)
class Contribution:
    """What a party brings. Nothing that a coordinator says can add to it."""

    data: Any
    test: Any
    parts: Mapping[str, Any]
    """Its own copies of the experiment's custom parts, by section."""
    device: str = "cpu"
    reading: Mapping[str, Any] = field(default_factory=dict)
    """Keys of the `[data]` table that describe its own files."""
    terms: Terms = field(default_factory=Terms)

    def __post_init__(self) -> None:
        for key in self.reading.keys() - _READING:
            raise InputError(f"a party cannot set data.{key}: {suggestion(key, _READING)}")
        DataSettings(**self.reading)
        for rows in (self.data, self.test):
            named = isinstance(rows, str | PathLike) and not str(rows).startswith(BUILTIN)
            if named and not Path(rows).is_file():
                raise InputError(f"{rows}: no such file")

    def holdings(self, plan: Plan, key: Key) -> Holdings:
        """The rows, read as the plan declares. They fill every party's span; only one is used."""
        declared = plan.data.replace(**self.reading)
        if self.test is not None:
            declared = declared.replace(test_fraction=None)

        def source(rows: Any, origin: str) -> Source:
            if isinstance(rows, str | PathLike):
                return read(str(rows), declared)
            return from_python(rows, origin)

        test = [] if self.test is None else [source(self.test, "test")]
        own = deal([source(self.data, "data")], test, declared, 1, 1, key)
        count = plan.parties.count
        return replace(own, starts=own.starts.repeat(count), counts=own.counts.repeat(count))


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
        hello = {} if listen is None else {"listen": board.listen(listen)}
        line = Line(board, Audit(folder.path), address, hello)
        line.stop = stop or interrupted
        party = Party(line, home)
        with home.threads:
            outcome = party.run()
        try:
            return home.finish(party, outcome)
        finally:
            line.send({"kind": "reply"})


class PartyFolder:
    """A party's run folder: its key, its recent states, and in the end the model."""

    def __init__(
        self,
        folder: RunFolder,
        resume: bool,
        member: Identity,
        contribution: Contribution,
        key: Key | None,
        listen: str | None,
    ) -> None:
        self.folder, self.contribution, self.listen = folder, contribution, listen
        self.member = member
        self.threads = ExitStack()
        saved = load_record(folder, _RECORD, resume)
        self._record = None if saved is None else saved.record
        self._key = key or Key.from_system()
        if self._record is not None:
            self._key = Key(bytes.fromhex(self._record["key"]))
        self._fingerprint = 0

    def open_site(self, welcome: Welcome) -> Site:
        record = self._record
        if record is not None and record["run"] != welcome.run:
            raise InputError(
                f"the coordinator has started another run than the one in {self.folder.path}; "
                "join it with a new --out folder"
            )
        if record is not None and record["agreed"] != _agreed(welcome):
            raise wire.WireError("it changed the plan in the middle of the run")
        plan = accept(welcome.plan, self.contribution.parts, self.contribution.device)
        if plan.parties.count != len(welcome.names):
            raise wire.WireError("its plan and its list of parties disagree")
        if (plan.topology is None) != (self.listen is None):
            raise InputError(
                f"{plan.method.label} is serverless: give --listen HOST:PORT for your neighbours"
                if self.listen is None
                else f"only serverless parties listen, and {plan.method.label} has a coordinator"
            )
        holdings = self.contribution.holdings(plan, self._key)
        checksums = [source.fingerprint() for source in (*holdings.train, *holdings.test)]
        self._fingerprint = zlib.crc32(str(checksums).encode())
        if record is not None and record["fingerprint"] != self._fingerprint:
            raise InputError(f"cannot resume {self.folder.path}: the data has changed since")
        signer = Signer(self.member, welcome.run, welcome.names)
        terms = replace(self.contribution.terms, identity=signer)
        hosted = np.array([welcome.party])
        return Site(plan, holdings, hosted, self._key, score_bins=SCORE_BINS, terms=terms)

    def begin(self, welcome: Welcome, site: Site) -> None:
        self.folder.begin(site.plan.table(), site.schema)
        self._record = {
            "run": welcome.run,
            "agreed": _agreed(welcome),
            "key": self._key.secret.hex(),
            "fingerprint": self._fingerprint,
        }
        Checkpoint({}, self._record).save(self.folder, _RECORD)
        self.threads.enter_context(threads_for(site.model.size))

    def save(self, states: dict[int, Arrays], agreed: bool) -> None:
        """The coordinator may die before its checkpoint is written, so the one before is kept."""
        kind = "state" if agreed else "parting"
        older = sorted(self.folder.path.glob(f"{kind}-*"), key=lambda p: p.stat().st_mtime_ns)
        names = {f"{kind}-{tag}.safetensors": arrays for tag, arrays in states.items()}
        for name, arrays in names.items():
            Checkpoint(arrays, {}).save(self.folder, name)
        older = [path for path in older if path.name not in names]
        for path in older[: max(len(older) + len(names) - _KEPT, 0)]:
            path.unlink()

    def load(self, tag: int) -> Arrays | None:
        for kind in ("state", "parting") if 0 < tag < 2**63 else ():
            name = f"{kind}-{tag}.safetensors"
            if (saved := Checkpoint.load(self.folder, self.contribution.device, name)) is not None:
                return saved.arrays
        return None

    def finish(self, party: Party, outcome: wire.Message) -> Result:
        """Write the model that the coordinator sent, or raise why there is none."""
        status = printable(str(outcome.header.get("status")), 40)
        if "point" not in outcome.arrays:
            error = DivergenceError if status == "diverged" else RunError
            raise error(f"the run {status}; the coordinator has the details")
        site, arrays = party.site, outcome.tensors(self.contribution.device)
        try:
            final = {printable(k, 40): float(v) for k, v in outcome.get("final", dict).items()}
            rounds = outcome.get("rounds", int)
        except (wire.WireError, TypeError, ValueError, OverflowError):
            raise RunError("the coordinator's account of the run is not valid") from None
        summary = {
            "format_version": FORMAT_VERSION,
            "status": status,
            "rounds": rounds,
            "final": final,
        }
        model = site.model.export(arrays["point"], arrays.get("buffers"))
        self.folder.write_model(model)
        self.folder.write_json("summary.json", summary)
        predictor = Predictor(model, site.schema, site.plan.data)
        return Result(model, [], summary, site.plan.table(), self.folder.path, predictor)


def _agreed(welcome: Welcome) -> dict[str, Any]:
    """What may not change when a coordinator resumes."""
    plan = {key: value for key, value in welcome.plan.items() if key != "rounds"}
    return {"names": list(welcome.names), "party": welcome.party, "plan": plan}
