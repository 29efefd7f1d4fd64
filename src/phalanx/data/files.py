"""Opening data files, compressed or not."""

import bz2
import codecs
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from phalanx.core.errors import InputError


def _open_zip(path: Path, mode: str) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not _is_clutter(name)]
        if len(names) != 1:
            raise InputError(f"{path} holds {len(names)} files; unpack it and name the one to read")
        return archive.open(names[0])


def _is_clutter(member: str) -> bool:
    return member.endswith("/") or Path(member).name.startswith(".")


_OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip,
}


def plain_name(path: Path) -> str:
    """The file's name in lower case, without a compression suffix."""
    if path.suffix.lower() == ".zip":
        with open_bytes(path) as member:
            return Path(member.name).name.lower()
    return (path.stem if path.suffix.lower() in _OPENERS else path.name).lower()


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The file, decompressed if its suffix says so."""
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            yield file
    except (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[IO[str]]:
    """The file as text, with every kind of line end read as a newline."""
    try:
        codec = codecs.lookup(encoding or "utf-8").name
    except LookupError:
        raise InputError(f"data.encoding = {encoding!r} is not a known encoding") from None
    with open_bytes(path) as file:
        try:
            yield io.TextIOWrapper(file, "utf-8-sig" if codec == "utf-8" else codec)
        except UnicodeError:
            raise InputError(
                f"{path} is not {encoding or 'UTF-8'} text; save it as UTF-8, or set "
                'data.encoding, for example to "cp1252" or "utf-16"'
            ) from None


def read_bytes(path: Path) -> bytes:
    with open_bytes(path) as file:
        return file.read()


def read_text(path: Path, encoding: str | None = None) -> str:
    with open_text(path, encoding) as file:
        return file.read()
