"""The plan as parties receive it: numbers and the names of built-in parts, never code or paths."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveFloat

from phalanx.core.code import is_reference
from phalanx.core.errors import InputError
from phalanx.core.parts import Part, Trait
from phalanx.core.settings import Settings
from phalanx.protocols.plan import Plan
from phalanx.runners.network import wire
from phalanx.runners.network.authority import check_names

CUSTOM = "custom"
"""Stands for a part whose code each party must name for itself."""

_PATHS = {"data": ("train", "test", "party")}
_SIMULATED = ("split", "alpha")


class Welcome(Settings):
    """What a coordinator says first on every connection."""

    kind: str
    run: str = Field(pattern="^[0-9a-f]{32}$")
    party: NonNegativeInt
    names: tuple[str, ...]
    deadline: PositiveFloat
    plan: dict[str, Any]

    @classmethod
    def read(cls, message: wire.Message, name: str) -> "Welcome":
        try:
            welcome = cls(**message.header)
            check_names(welcome.names)
        except InputError as error:
            raise wire.WireError(f"its welcome is not valid: {error}") from None
        if welcome.names[welcome.party : welcome.party + 1] != (name,):
            raise wire.WireError("it took this party for another")
        return welcome


def offer_of(plan: Plan) -> dict[str, Any]:
    """What the coordinator sends. It refuses a plan that parties would have to refuse."""
    _check_method(plan)
    if plan.data.party is not None:
        raise InputError("data.party splits one file, but on a network each party brings its own")
    offer = {k: v for k, v in plan.table().items() if k in Plan.model_fields and k != "device"}
    private = (*_PATHS["data"], *_SIMULATED)
    offer["data"] = {key: value for key, value in offer["data"].items() if key not in private}
    for section, part in plan:
        if section in offer and isinstance(part, Part) and not _is_built_in(part):
            offer[section] = {**offer[section], "name": CUSTOM}
    check_offer(offer)
    return offer


def accept(offer: Mapping[str, Any], own: Mapping[str, Any], device: str) -> Plan:
    """The plan that a party will follow. `own` has the custom parts that it named, by section."""
    check_offer(offer)
    table = {**offer, "device": device}
    wanted = {section for section, spec in offer.items() if _is_custom(spec)}
    for section in sorted(wanted ^ own.keys()):
        flag = "--model " if section == "model" else f"--part {section}="
        if section in wanted:
            raise InputError(
                f"the experiment has a custom {section}, and code never comes from the "
                f"coordinator; name your own copy with {flag}FILE.py:NAME"
            )
        raise InputError(f"you named your own {section}, but the experiment has no custom one")
    for section in wanted:
        options = {key: value for key, value in offer[section].items() if key != "name"}
        if isinstance(own[section], str):
            table[section] = {**options, "name": own[section]}
        else:
            part = _family(section).make(own[section])
            table[section] = part.replace(**options) if options else part
    plan = Plan.make(table)
    _check_method(plan)
    return plan


def check_offer(offer: Mapping[str, Any]) -> None:
    check_no_code(offer)
    for section, spec in offer.items():
        if not isinstance(spec, dict):
            continue
        for key in _PATHS.get(section, ()):
            if key in spec:
                raise InputError(f"the coordinator may not name a party's files ({section}.{key})")
        if _is_custom(spec):
            # The party's own function might open whatever it is passed.
            shared = {"name", *_family(section).model_fields}
            for key in spec.keys() - shared:
                if any(_texts(spec[key])):
                    raise InputError(
                        f"on a network a custom {section} takes only numbers as settings, so "
                        f"{section}.{key} belongs in its file"
                    )


def check_no_code(settings: Any) -> None:
    for text in _texts(settings):
        if is_reference(text):
            raise InputError(f"{text!r} names code, which cannot be sent between members")


def _check_method(plan: Plan) -> None:
    if Trait.AUDITS in plan.method.offers():
        raise InputError(
            f"{plan.method.label} needs rows that all parties share, so it runs only in simulation"
        )


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _texts([*value, *value.values()])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)


def _is_custom(spec: Any) -> bool:
    return isinstance(spec, dict) and spec.get("name") == CUSTOM


def _is_built_in(part: Part) -> bool:
    return part.is_built_in() and "name" in vars(type(part))


def _family(section: str) -> type[Part]:
    for family in Part.__subclasses__():
        if family.section == section:
            return family
    raise InputError(f"{section} cannot be custom")
