"""What every member of a run knows in advance."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import torch
from pydantic import Field, NonNegativeInt

from phalanx.aggregators.base import Aggregator, a_fifth, default_defence
from phalanx.compressors.base import DENSE, Compressor, Dense
from phalanx.core import limits
from phalanx.core.errors import InputError
from phalanx.core.parts import Part, Trait
from phalanx.core.settings import Settings
from phalanx.data.settings import DataSettings
from phalanx.models.base import Model
from phalanx.objectives.base import Objective
from phalanx.privacy.settings import Privacy
from phalanx.protocols.gossip.topology import Topology
from phalanx.protocols.method import Method
from phalanx.protocols.private.rules import checked_private, maskable_attackers


class Parties(Settings):
    """The head count."""

    section = "parties"

    count: int = Field(5, gt=0, le=limits.PARTIES)
    """Everyone, attackers included. Default: 5, or one per file."""
    byzantine: NonNegativeInt = 0
    """How many bad parties to tolerate. Default: a fifth of those in a round, if the method or
    aggregator is robust."""


class Plan(Settings):
    """The settings that the coordinator and the parties share. Build one with `make`."""

    rounds: NonNegativeInt = 1000
    """How many rounds to train for."""
    dtype: Literal["float32", "float64"]
    """Default: float64 for linear models and float32 for networks."""
    device: str = "cpu"
    """Where tensors live: `cpu`, `cuda` or `cuda:N`."""
    data: DataSettings
    parties: Parties
    model: Model
    objective: Objective
    method: Method
    aggregator: Aggregator
    compressor: Compressor
    topology: Topology | None = None
    privacy: Privacy | None = None

    @classmethod
    def make(cls, spec: Any) -> Self:
        """The plan for a table of tables, with defaults filled in; refuses what cannot work."""
        if isinstance(spec, cls):
            return spec
        for key in spec:
            if key not in cls.model_fields:
                raise InputError(cls._unknown(key))
        plan = cls(**cls.with_defaults({k: v for k, v in spec.items() if v is not None}))
        return plan.checked()

    @classmethod
    def with_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Turn each table into its part, choosing each default in the light of those before."""
        data = DataSettings.make(given.get("data", {}))
        if data.train == ():
            raise InputError("data.train is an empty list; name a file for each party")
        if data.alpha != DataSettings.model_fields["alpha"].default and data.split != "dirichlet":
            raise InputError('data.alpha needs data.split = "dirichlet"')
        model = Model.make(_named(given.get("model"), "logistic"))
        privacy = Privacy.optional(given.get("privacy"))
        bundled_table = str(data.train).startswith("builtin:") and data.train != "builtin:digits"
        if bundled_table and data.scale is None and not (privacy and privacy.noisy):
            data = data.replace(scale="standard")
        compressor = Compressor.make(given.get("compressor", DENSE))
        compressed = type(compressor) is not Dense
        # Under compression and attack, the first version's errors add up between full rounds.
        marina = "byz-vr-marina-2" if compressed else "byz-vr-marina"
        suits = model.is_linear and privacy is None
        default = _default_method(given.get("objective"), marina if suits else None)
        method = Method.make(_named(given.get("method"), default))
        own = method.default_objective != Method.default_objective
        usual = method.default_objective if own else model.default_objective
        objective = Objective.make(_named(given.get("objective"), usual))

        parties = Parties.make(given.get("parties", {}))
        if "count" not in parties.model_fields_set and isinstance(data.train, tuple):
            parties = parties.replace(count=len(data.train))
        rule = method.aggregator(given.get("aggregator"))
        robust = method.robust or parties.byzantine > 0
        fallback = default_defence(model.is_linear) if robust else Aggregator.make("mean")
        aggregator = Aggregator.make(_named(rule, fallback.table()))
        if "byzantine" not in parties.model_fields_set and (method.robust or aggregator.robust):
            heard = min(method.cohort_size(parties.count), parties.count)
            most = maskable_attackers(heard) if privacy and privacy.secure_aggregation else heard
            parties = parties.replace(byzantine=min(a_fifth(heard), most))
        topology = None
        if "topology" in given or Trait.NEIGHBOURS in method.offers():
            graph = "complete" if aggregator.robust and parties.byzantine else "ring"
            topology = Topology.make(_named(given.get("topology"), graph))
        return {
            "dtype": model.default_dtype,
            **given,
            "data": data,
            "parties": parties,
            "model": model,
            "objective": objective,
            "method": method,
            "aggregator": aggregator,
            "compressor": compressor if compressed else DENSE,
            "topology": topology,
            "privacy": privacy,
        }

    def checked(self) -> Self:
        """This plan with its aggregator resolved, if its parts can work together."""
        _check_device(self.device)
        if self.parties.byzantine >= self.parties.count:
            raise InputError(
                f"parties.byzantine = {self.parties.byzantine} leaves no honest party among "
                f"{self.parties.count}"
            )
        parts = [part for _, part in self if isinstance(part, Part)]
        offered = frozenset().union(*(part.offers() for part in parts))
        for part in parts:
            for trait in sorted(part.needs() - offered, key=str):
                raise InputError(f"{part.label} needs {trait.value}{self._way_out(trait)}")
        if self.method.lr == "theory" and (not self.method.analysed or Trait.SADDLE in offered):
            names = ", ".join(name for name, kind in Method.members().items() if kind.analysed)
            raise InputError(f'method.lr = "theory" is for minimising with one of {names}')
        self.method.check(self)
        if self.privacy is not None:
            return checked_private(self, self.privacy)
        inputs = self.method.inputs(self)
        return self.replace(aggregator=self.aggregator.resolve(inputs, self.parties.byzantine))

    def _way_out(self, trait: Trait) -> str:
        """The nearest setting that offers `trait`."""
        families: list[type[Part]] = [Compressor, Objective, Model, Method]
        for family in families:
            names = [
                name
                for name, member in family.members().items()
                if trait in member.model_construct().offers()
            ]
            if names:
                current = getattr(self, family.section).label
                return f"; set {family.section}.name to {' or '.join(names)}, not {current}"
        return ""

    @property
    def torch_dtype(self) -> torch.dtype:
        return torch.float64 if self.dtype == "float64" else torch.float32


def _default_method(spec: Any, preferred: str | None) -> str:
    """For a run that names none: `preferred`, if the `[objective]` offers it full gradients."""
    if spec is None or (isinstance(spec, Mapping) and "name" not in spec):
        spec = Method.default_objective
    objective = Objective.make(spec)
    exact = Trait.FULL_GRADIENTS in objective.offers()
    return preferred if preferred and exact else objective.default_method


def _named(spec: Any, default: str | dict[str, Any]) -> Any:
    """`spec`, unless it is absent or a table without a name: then it adjusts the default."""
    if spec is None or (isinstance(spec, Mapping) and "name" not in spec):
        return {**(default if isinstance(default, dict) else {"name": default}), **(spec or {})}
    return spec


def _check_device(name: str) -> None:
    kind, _, index = name.partition(":")
    if name == "cpu":
        return
    if kind != "cuda" or not (index or "0").isdigit():
        raise InputError(f'device = "{name}" is not valid: expected cpu, cuda or cuda:N')
    if int(index or 0) >= torch.cuda.device_count():
        raise InputError(f'device = "{name}", but PyTorch finds no such GPU here')
