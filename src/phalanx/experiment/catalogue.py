"""The built-in parts and their keys, read from the classes themselves."""

import inspect
import json
from typing import NamedTuple

from phalanx.aggregators import Aggregator
from phalanx.attacks import Attack
from phalanx.compressors import Compressor
from phalanx.core.parts import Part
from phalanx.core.settings import Settings
from phalanx.methods import Method
from phalanx.models import Model
from phalanx.objectives import Objective
from phalanx.protocols.gossip.topology import Topology
from phalanx.protocols.local.discounts import Discount
from phalanx.protocols.local.servers import Server
from phalanx.protocols.schedules import Schedule

FAMILIES: dict[str, type[Part]] = {
    "methods": Method,
    "aggregators": Aggregator,
    "attacks": Attack,
    "compressors": Compressor,
    "objectives": Objective,
    "models": Model,
    "schedules": Schedule,
    "servers": Server,
    "discounts": Discount,
    "topologies": Topology,
}


class Setting(NamedTuple):
    key: str
    default: str
    """As TOML; empty if the key is required, or its default depends on other things."""
    meaning: str

    @property
    def assignment(self) -> str:
        return f"{self.key} = {self.default}" if self.default else self.key


def summary_of(settings: type[Settings]) -> str:
    """The first paragraph of the class's docstring."""
    return " ".join((inspect.getdoc(settings) or "").split("\n\n")[0].split())


def keys_of(settings: type[Settings]) -> list[Setting]:
    """The class's documented keys."""
    keys = []
    for key, field in settings.model_fields.items():
        default = field.default.label if isinstance(field.default, Part) else field.default
        shown = json.dumps(default) if isinstance(default, str | int | float | tuple) else ""
        if field.description:
            keys.append(Setting(key, shown, " ".join(field.description.split())))
    return keys
