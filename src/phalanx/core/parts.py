"""Named, interchangeable parts: methods, aggregators, attacks and so on."""

import importlib
import pkgutil
import reprlib
from collections.abc import Mapping
from enum import Enum
from functools import cache
from typing import Any, ClassVar, Self

from phalanx.core.code import is_reference, load_reference
from phalanx.core.errors import InputError, suggestion
from phalanx.core.settings import Settings


class Trait(Enum):
    """Something that one part offers and another needs. The value completes "... needs"."""

    FULL_GRADIENTS = "exact gradients over a party's whole data"
    UNBIASED_BATCHES = "unbiased batch gradients"
    PER_EXAMPLE_GRADIENTS = "a gradient for each row"
    IMPORTANCE_SAMPLING = "a known smoothness for each row, which only linear models have"
    SADDLE = "an objective with a maximised block"
    DUAL_STEP = "a minimax method, which has a step size for the maximised block"
    NEIGHBOURS = "a serverless method"
    AUDITS = "a method whose parties check each other"
    UNBIASED_COMPRESSOR = "an unbiased compressor"


class Part(Settings):
    """Settings with a `name`, by which an experiment file picks one member of a family.

    A family is a direct subclass that sets `section` and `package`. Every module of that package
    is searched for members, so a new part is one class in one file.
    """

    name: ClassVar[str]
    package: ClassVar[str]

    def offers(self) -> frozenset[Trait]:
        return frozenset()

    def needs(self) -> frozenset[Trait]:
        return frozenset()

    @classmethod
    def is_built_in(cls) -> bool:
        """A user's subclass is not, though it inherits a name."""
        return cls.__module__.startswith("phalanx.")

    @classmethod
    def members(cls) -> dict[str, type[Self]]:
        """The built-in parts of this family, by name."""
        _import_modules(cls.package)
        found: dict[str, type[Self]] = {}
        pending = [cls]
        while pending:
            member = pending.pop()
            pending += member.__subclasses__()
            if "name" in vars(member) and member.is_built_in():
                found[member.name] = member
        return dict(sorted(found.items()))

    @classmethod
    def make(cls, spec: Any) -> Self:
        """The part that `spec` gives: an instance, a name, or a table with a `name` key."""
        if isinstance(spec, cls):
            return spec
        options = dict(spec) if isinstance(spec, Mapping) else {"name": spec}
        name = options.pop("name", None)
        if name is None:
            raise InputError(f"{cls.section}.name is required: {suggestion('', cls.members())}")
        if not isinstance(name, str):
            raise InputError(f"{cls.section} must be a name or a part, not {reprlib.repr(name)}")
        if is_reference(name):
            return cls.from_code(name, options)
        if name.startswith("<Python object"):
            raise InputError(f"the {cls.section} was {name}; repeat or resume this run from Python")
        members = cls.members()
        if name not in members:
            raise InputError(f"unknown {cls.section} {name!r}: {suggestion(name, members)}")
        return members[name](**options)

    @classmethod
    def from_code(cls, reference: str, options: dict[str, Any]) -> Self:
        """The user's own part, named as `FILE.py:CLASS`."""
        found = load_reference(reference)
        if not (isinstance(found, type) and issubclass(found, cls)):
            raise InputError(f"{reference} must be a subclass of {cls.package}.{cls.__name__}")
        # Naming it by its reference lets the resolved experiment file find it again.
        named = type(found.__name__, (found,), {"name": reference, "__module__": found.__module__})
        part: Self = named(**options)
        return part

    @property
    def label(self) -> str:
        """The name for messages and files; a user's class need not set one."""
        return str(getattr(type(self), "name", type(self).__name__))

    def table(self) -> dict[str, Any]:
        return {"name": self.label, **super().table()}

    @classmethod
    def _unknown(cls, key: str) -> str:
        owner = getattr(cls, "name", cls.__name__)
        advice = suggestion(key, [*cls.model_fields, "name"])
        return f"unknown key {cls._path(key)} for {owner}: {advice}"


@cache
def _import_modules(package: str) -> None:
    for module in pkgutil.iter_modules(getattr(importlib.import_module(package), "__path__", [])):
        importlib.import_module(f"{package}.{module.name}")
