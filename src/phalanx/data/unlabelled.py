"""New rows to predict for, in any form that training takes. They need no labels."""

import math
from dataclasses import replace
from os import PathLike, fspath
from typing import Any

import numpy as np

from phalanx.core.errors import InputError
from phalanx.data.arrays import as_matrix, is_frame
from phalanx.data.names import fold
from phalanx.data.read import read_rows
from phalanx.data.schema import Schema
from phalanx.data.settings import DataSettings
from phalanx.data.source import Matrix, Numbers, Source
from phalanx.data.tables.cells import Sheet, numbered
from phalanx.data.tables.encode import encode
from phalanx.data.tables.kinds import numbers_of

_ORIGIN = "the input"
_OF_ONE_FILE = ("format", "encoding", "delimiter", "skip", "header", "sheet")


def encode_new(rows: Any, schema: Schema, trained: DataSettings, given: DataSettings) -> Matrix:
    """The model's inputs for a file, a data frame or a matrix.

    `trained` is how the training files were read, and `given` what is said about these rows.
    """
    content = _content(rows, schema, trained, given)
    if isinstance(content, Sheet):
        if schema.columns:
            return encode(_named(content, schema), np.arange(content.length), schema)
        columns = [numbers_of(content, position) for position in range(len(content.names))]
        content = Numbers(np.column_stack(columns), np.zeros(content.length), content.origin)
    elif isinstance(content, Numbers) and content.indexed:
        # Like an unseen category, an index that training never met has no weight.
        kept = content.features[:, : schema.index_base + math.prod(schema.shape)]
        content = replace(content, features=kept)
    return content.encode(schema)


def _content(
    rows: Any, schema: Schema, trained: DataSettings, given: DataSettings
) -> Source | Sheet:
    stated = given.table()
    shared = DataSettings(missing=trained.missing, decimal=trained.decimal, label=schema.label)
    if isinstance(rows, str | PathLike):
        # A new file may be laid out otherwise, so the run's keys settle only what it leaves open.
        layout = {
            key: value for key in _OF_ONE_FILE if (value := getattr(trained, key)) is not None
        }
        try:
            content = read_rows(fspath(rows), shared.replace(**stated))
            if layout and schema.columns and isinstance(content, Sheet):
                _named(content, schema)
        except InputError:
            if not layout:
                raise
            content = read_rows(fspath(rows), shared.replace(**layout | stated))
        return content
    if not schema.columns and not is_frame(rows):
        features = as_matrix(rows, _ORIGIN)
        return Numbers(features, np.zeros(features.shape[0]), _ORIGIN)
    import pandas

    from phalanx.data.tables.frames import read_frame

    return read_frame(pandas.DataFrame(rows), shared.replace(**stated), _ORIGIN)


def _named(sheet: Sheet, schema: Schema) -> Sheet:
    """The sheet under the training tables' names, by position if either side has no header."""
    features = [column.name for column in schema.columns]
    unnamed = all(name == numbered(index) for index, name in enumerate(schema.header))
    found = all(sheet.find(name) is not None for name in features)
    if not schema.header or (sheet.headed and (found or not unnamed)):
        for name in features:
            sheet.position(name, "which the model takes")
        return sheet
    label = fold(schema.label or "")
    layouts = [schema.header, [name for name in schema.header if fold(name) != label], features]
    # Empty columns at the end may be missing values, or only a trailing separator.
    least = max((i + 1 for i, cells in enumerate(sheet.columns) if not cells.is_empty), default=0)
    fitting = [list(names) for names in layouts if least <= len(names) <= len(sheet.names)]
    if (
        len({tuple(map(names.index, features)) for names in fitting if {*features} <= {*names}})
        != 1
    ):
        raise InputError(
            f"{sheet.origin}: cannot match its {len(sheet.names)} columns by position with the "
            f"{len(schema.header)} of training; give it a header row: {', '.join(features)[:200]}"
        )
    return replace(sheet, names=fitting[0], columns=sheet.columns[: len(fitting[0])])
