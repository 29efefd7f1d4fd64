"""Reading and writing the compiler's files."""

import json
from pathlib import Path
from typing import TypeVar

from phalanx.core.errors import InputError
from phalanx.core.settings import Settings

_Kind = TypeVar("_Kind", bound=Settings)

LARGEST_FILE = 4 * 2**20
_LONGEST_CAUSE = 300


def read_settings(kind: type[_Kind], path: Path, noun: str) -> _Kind:
    """The validated content of a JSON file, which may come from a stranger."""
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
        if len(content) > LARGEST_FILE:
            raise InputError(f"it is larger than {LARGEST_FILE // 2**20} MiB")
        table = json.loads(content)
        if not isinstance(table, dict) or "format_version" not in table:
            raise InputError("it has no format_version")
        if (version := table["format_version"]) != 1:
            raise InputError(
                f"its format_version is {version!r:.20}, not the number 1; "
                "a later Phalanx may have written it"
            )
        return kind(**table)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        text = "it is not JSON: " * (not isinstance(error, InputError)) + str(error)
        cause = "".join(c if c.isprintable() else "?" for c in text[:_LONGEST_CAUSE])
        raise InputError(f"{path} is not a usable {noun}: {cause}") from None


def write_file(path: Path, content: str | bytes) -> Path:
    """Replace the file whole, or leave the old one."""
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is not an ordinary file")
    partial = path.parent / f".{path.name}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content.encode() if isinstance(content, str) else content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    return path
