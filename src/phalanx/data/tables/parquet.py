"""Parquet files."""

import glob
import re
from itertools import chain
from pathlib import Path

import duckdb

from phalanx.core.errors import InputError
from phalanx.data.files import open_bytes
from phalanx.data.names import tidy
from phalanx.data.settings import DataSettings
from phalanx.data.tables.cells import Sheet, check_width
from phalanx.data.tables.notation import Notation
from phalanx.data.tables.scan import Scan, database

_NUMERIC = re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL\(.*\)")
_SAMPLE = 1000
_FILE = "read_parquet($file, hive_partitioning = false)"
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


def read_parquet(path: Path, declared: DataSettings) -> Sheet:
    """Numbers stay as they are, and every other type is read as its text."""
    file = {"file": glob.escape(str(path.resolve()))}
    with open_bytes(path), database() as connection:
        try:
            described = connection.execute(f"describe from {_FILE}", file).fetchall()
            check_width(len(described), str(path))
            found = [
                (position, tidy(name), _NUMERIC.fullmatch(kind) is not None)
                for position, (name, kind, *_) in enumerate(described, 1)
                if not _PANDAS_INDEX.fullmatch(name)
            ]
            cells = ", ".join(
                f"#{position}::{'double' if numeric else 'varchar'} as c{index}"
                for index, (position, _, numeric) in enumerate(found)
            )
            query = f"select 0 as record, {cells} from {_FILE}"
            head = connection.execute(f"{query} limit {_SAMPLE}", file).fetchall()
            samples = [
                None if numeric else {row[index] or "" for row in head}
                for index, (*_, numeric) in enumerate(found, 1)
            ]
            notation = Notation.of(declared, chain.from_iterable(filter(None, samples)))
            columns, records = Scan(connection, query, file, notation).read(samples)
        except duckdb.Error as error:
            cause = str(error).splitlines()[0]
            raise InputError(f"{path} is not a readable Parquet file: {cause}") from None
    names = [name for _, name, _ in found]
    return Sheet(str(path), names, columns, len(records), lambda row: f"row {row + 1}")
