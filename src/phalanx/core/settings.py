"""Frozen, validated settings. One class is the Python API, the TOML schema and the reference."""

import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from phalanx.core.errors import InputError, suggestion

Fraction = Annotated[float, Field(gt=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]


class Settings(BaseModel):
    """One table of an experiment file."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )
    section: ClassVar[str] = ""
    """The table's name, which prefixes its keys in messages."""

    def __init__(self, /, **values: Any) -> None:
        fields = type(self).model_fields
        for key, value in values.items():
            if key not in fields:
                raise InputError(self._unknown(key))
            if isinstance(value, bool) and "bool" not in str(fields[key].annotation):
                raise InputError(f"{self._path(key)} cannot be {str(value).lower()}")
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise InputError(self._explain(error)) from None

    @classmethod
    def make(cls, spec: Any) -> Self:
        """The settings that `spec` gives: an instance, or a table of keys."""
        if isinstance(spec, cls):
            return spec
        if not isinstance(spec, Mapping):
            raise InputError(f"{cls.section} must be a table of keys, not {reprlib.repr(spec)}")
        return cls(**spec)

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some keys changed."""
        given = {key: getattr(self, key) for key in self.model_fields_set}
        return type(self)(**(given | changes))

    def table(self) -> dict[str, Any]:
        """The settings as plain TOML values. A Python object appears as its name."""
        return {key: _plain(value) for key, value in self if value is not None}

    @classmethod
    def _path(cls, key: str) -> str:
        return f"{cls.section}.{key}" if cls.section else key

    @classmethod
    def _unknown(cls, key: str) -> str:
        return f"unknown key {cls._path(key)}: {suggestion(key, cls.model_fields)}"

    @classmethod
    def _explain(cls, error: ValidationError) -> str:
        problems = error.errors()
        first = problems[0]
        if isinstance(cause := first.get("ctx", {}).get("error"), InputError):
            return str(cause)
        path = cls._path(str(first["loc"][0])) if first["loc"] else cls.section
        if first["type"] == "missing":
            return f"{path} is required"
        # A union reports one problem for each of its members.
        wanted = dict.fromkeys(
            problem["msg"]
            .removeprefix("Input should be ")
            .removeprefix("Value error, ")
            .replace("a valid tuple", "a list in square brackets")
            for problem in problems
            if problem["loc"][:1] == first["loc"][:1]
        )
        return f"{path} = {reprlib.repr(first['input'])} is not valid: expected " + ", or ".join(
            wanted
        )


def _plain(value: Any) -> Any:
    if isinstance(value, Settings):
        return value.table()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, str | int | float):
        return value
    return f"<Python object {getattr(value, '__name__', type(value).__name__)}>"
