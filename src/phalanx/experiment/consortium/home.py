"""A party's run folder: its key, its recent states, and in the end the model."""

import secrets
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from phalanx.core.errors import DivergenceError, InputError, RunError
from phalanx.core.messages import Arrays
from phalanx.core.random import Key
from phalanx.experiment.checkpoint import Checkpoint
from phalanx.experiment.consortium.contribution import Contribution
from phalanx.experiment.consortium.records import load_record
from phalanx.experiment.folder import FORMAT_VERSION, RunFolder
from phalanx.experiment.predictor import Predictor
from phalanx.experiment.process import threads_for
from phalanx.experiment.result import Result
from phalanx.protocols.plan import Plan
from phalanx.protocols.site import Site
from phalanx.runners.network import wire
from phalanx.runners.network.audit import printable
from phalanx.runners.network.identity import Identity, Signer
from phalanx.runners.network.offer import Welcome, accept
from phalanx.runners.network.party import Party
from phalanx.runners.network.vetting import SCORE_BINS

_RECORD = "member.safetensors"
_KEPT = 2


class PartyFolder:
    """Holds the party to one run, one plan and one set of rows, however often it is resumed."""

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
        self.token = secrets.token_hex(16)
        """Lets a resumed party take over from a connection that its crash left open."""
        if self._record is not None:
            self._key, self.token = Key(bytes.fromhex(self._record["key"])), self._record["token"]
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
        self._fingerprint = holdings.fingerprint()
        if record is not None and record["fingerprint"] != self._fingerprint:
            raise InputError(f"cannot resume {self.folder.path}: the data has changed since")
        signer = Signer(self.member, welcome.run, welcome.names)
        terms = replace(self.contribution.terms, identity=signer, resumed=record is not None)
        hosted = np.array([welcome.party])
        return Site(plan, holdings, hosted, self._key, score_bins=SCORE_BINS, terms=terms)

    def begin(self, welcome: Welcome, site: Site) -> None:
        self.folder.begin(self._own(site.plan).table(), site.schema)
        self._record = {
            "run": welcome.run,
            "agreed": _agreed(welcome),
            "key": self._key.secret.hex(),
            "token": self.token,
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
            "final": final if site.guard is None else final | site.guard.account(),
        }
        model = site.model.export(arrays["point"], arrays.get("buffers"))
        self.folder.write_model(model)
        self.folder.write_json("summary.json", summary)
        plan = self._own(site.plan)
        predictor = Predictor(model, site.schema, plan.data)
        return Result(model, [], summary, plan.table(), self.folder.path, predictor)

    def _own(self, plan: Plan) -> Plan:
        """The plan with this party's way of reading files, which `predict` then follows."""
        return plan.replace(data=plan.data.replace(**self.contribution.reading))


def _agreed(welcome: Welcome) -> dict[str, Any]:
    """What may not change when a coordinator resumes."""
    plan = {key: value for key, value in welcome.plan.items() if key != "rounds"}
    return {"names": list(welcome.names), "party": welcome.party, "plan": plan}
