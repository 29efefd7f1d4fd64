"""Opening data files, compressed or not."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from phalanx.core.errors import InputError

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def plain_name(path: Path) -> str:
    """The file's name in lower case, without a compression suffix."""
    return (path.stem if path.suffix.lower() in _OPENERS else path.name).lower()


def read_bytes(path: Path) -> bytes:
    """The file's content, decompressed if its suffix says so."""
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            content: bytes = file.read()
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    return content


def read_text(path: Path) -> str:
    """The file's content as UTF-8 text."""
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
