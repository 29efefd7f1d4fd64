"""Coordinating a run whose parties are on other machines."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np

from phalanx.aggregators.defence import Defence
from phalanx.core.errors import InputError, PhalanxError
from phalanx.core.memory import nest, unnest
from phalanx.core.messages import Statement
from phalanx.core.random import Key
from phalanx.experiment.checkpoint import Checkpoint
from phalanx.experiment.consortium.records import load_record
from phalanx.experiment.consortium.supervision import Supervised
from phalanx.experiment.file import table_of, with_value
from phalanx.experiment.folder import RunFolder
from phalanx.experiment.result import Result
from phalanx.experiment.schema import Experiment
from phalanx.experiment.training import Options, Row
from phalanx.runners.network import audit
from phalanx.runners.network.deadlines import Deadlines
from phalanx.runners.network.identity import COORDINATOR, Identity
from phalanx.runners.network.lobby import Lobby
from phalanx.runners.network.offer import offer_of
from phalanx.runners.network.runner import Network, Survey
from phalanx.runners.network.settings import NetworkSettings
from phalanx.runners.network.switchboard import Switchboard

_RECORD = "set-up.safetensors"


def serve(
    experiment: str | PathLike[str] | Mapping[str, Any],
    overrides: Sequence[str] = (),
    *,
    identity: str | PathLike[str],
    listen: str,
    out: str | PathLike[str],
    resume: bool = False,
    callback: Callable[[Row], object] | None = None,
    key: Key | None = None,
) -> Result:
    """Coordinate an experiment file, or the same tables as a dictionary, until it ends.

    Args:
        identity: The coordinator's identity folder.
        listen: `HOST:PORT`.
        callback: Gets each row of metrics; returning `True` stops the run.
        key: Replaces the key from the operating system, to repeat a simulation's draws. Whoever
            knows it can foresee them, so it is for tests only.
    """
    table = table_of(experiment, overrides)
    options = Options(RunFolder(Path(out)), resume, callback=callback)
    with Server(table, Path(identity), listen, options, key) as server:
        return server.prepare().run()


class Server:
    """Listens from construction, at `address`. `prepare` waits for the parties and sets up."""

    def __init__(
        self,
        table: Mapping[str, Any],
        identity: Path,
        listen: str,
        options: Options,
        key: Key | None = None,
    ) -> None:
        folder = options.folder
        assert folder is not None
        self.folder, self.options = folder, options
        saved = load_record(folder, _RECORD, options.resume)
        member = Identity(identity, COORDINATOR)
        settings = NetworkSettings.make(table.get("network") or {})
        names = _names(settings, member, saved)
        self.experiment = experiment = _experiment(table, names)
        self._record: dict[str, Any] = {
            "run": secrets.token_hex(16),
            "key": (key or Key.from_system()).secret.hex(),
            "parties": names,
            "offer": offer_of(experiment),
        }
        if saved is not None:
            self._record = {name: saved.record[name] for name in self._record}
        self.key = Key(bytes.fromhex(self._record["key"]))
        self.defence = Defence(experiment.aggregator, experiment.parties.byzantine, self.key)

        self.board = Switchboard(member)
        # A resumed run repeats its first offer, though `experiment` may now have every value filled
        # in. The checkpoint refuses settings that differ.
        offer = self._record["offer"] | {"rounds": experiment.rounds}
        welcome = {"run": self._record["run"], "plan": offer, "deadline": settings.deadline}
        lobby = Lobby(self.board, audit.Audit(folder.path), names, welcome)
        self.runner = Network(experiment, Deadlines(settings, lobby, self.defence.least))
        self._resumed = saved is not None
        if saved is not None:
            self.runner.set_up = _surveys(saved)
        try:
            self.address = self.board.listen(listen)
        except InputError:
            self.board.close()
            raise

    def prepare(self) -> Supervised:
        runner, deadlines = self.runner, self.runner.deadlines
        # A resumed run sets up from its record, so it needs the parties only afterwards.
        if not self._resumed:
            deadlines.assemble()
        present = deadlines.present()
        try:
            training = Supervised(self.experiment, runner, self.defence, self.key, self.options)
        except PhalanxError:
            # The cause may quote one party's summary, so the others are not told it.
            if not self._resumed:
                runner.finish({"status": "failed in set-up"}, {})
            raise
        runner.setting_up = False
        if not self._resumed:
            _recorded(self._record, runner.set_up).save(self.folder, _RECORD)
            training.checkpoint_start()
        # A party whose file does not fit the encoding gets the time to mend it.
        if self._resumed or deadlines.present() < present:
            deadlines.assemble()
        return training

    def stop(self) -> None:
        """From any thread: end as Ctrl-C does, with a checkpoint and `KeyboardInterrupt`."""
        self.runner.deadlines.interrupted.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.board.close()


def _names(settings: NetworkSettings, member: Identity, saved: Checkpoint | None) -> list[str]:
    """The parties, in the order that numbers them."""
    known = member.roster.parties if saved is None else saved.record["parties"]
    names = list(known if settings.parties is None else settings.parties)
    if saved is not None and names != known:
        raise InputError(f"cannot resume with other parties: the run had {', '.join(known)}")
    for name in names:
        if name not in known or names.count(name) > 1:
            raise InputError(
                f"network.parties has {name!r} twice or without a valid certificate; "
                f"the parties are {', '.join(known)}"
            )
    if not names:
        raise InputError("there are no parties; add some with phalanx provision --parties")
    if (settings.least or 0) > len(names):
        raise InputError(f"network.least is {settings.least}, but there are {len(names)} parties")
    return names


def _experiment(table: Mapping[str, Any], names: Sequence[str]) -> Experiment:
    heads = table.get("parties", {})
    if isinstance(heads, Mapping) and heads.get("count", len(names)) != len(names):
        raise InputError(
            f"parties.count is {heads['count']}, but there are {len(names)} parties "
            f"({', '.join(names)}); leave it out, or choose among them with network.parties"
        )
    for key in ("clock", "eval_parties"):
        if key in table:
            raise InputError(f"{key} is for simulations; remove it")
    experiment = Experiment.make(with_value(table, "parties.count", len(names)))
    if experiment.attackers:
        raise InputError("attacks are for simulations; remove [attack], or set attack.count=0")
    return experiment.replace(clock=None)


def _recorded(record: dict[str, Any], surveys: Sequence[Survey]) -> Checkpoint:
    arrays = {
        f"{position}/{s.parties[0]}": s.arrays
        for position, (_, statements) in enumerate(surveys)
        for s in statements
    }
    settings = [(asked, {int(s.parties[0]): s.settings for s in told}) for asked, told in surveys]
    return Checkpoint(nest(**arrays), {**record, "surveys": settings})


def _surveys(saved: Checkpoint) -> list[Survey]:
    def statement(position: int, party: str, settings: dict[str, Any]) -> Statement:
        arrays = unnest(saved.arrays, f"{position}/{party}")
        return Statement(np.array([int(party)]), arrays, settings)

    return [
        (asked, [statement(position, *answer) for answer in told.items()])
        for position, (asked, told) in enumerate(saved.record["surveys"])
    ]
