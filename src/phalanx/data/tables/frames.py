"""pandas data frames."""

import numpy as np
import pandas

from phalanx.core.errors import InputError
from phalanx.data.names import tidy
from phalanx.data.settings import DataSettings
from phalanx.data.tables.cells import Cells, Sheet, check_width, numbered
from phalanx.data.tables.notation import Notation


def read_frame(frame: pandas.DataFrame, declared: DataSettings, origin: str) -> Sheet:
    """The frame's columns, under the same rules as a file's. Its index is not read."""
    check_width(frame.shape[1], origin)
    notation = Notation.of(declared)
    headed = not all(isinstance(name, int) for name in frame.columns)
    names = [tidy(str(name)) if headed else numbered(name) for name in frame.columns]
    columns = []
    for name, (_, series) in zip(names, frame.items(), strict=True):
        if series.dtype.kind in "biuf":
            numbers = series.to_numpy(np.float64, na_value=np.nan)
            if (infinite := np.isinf(numbers)).any():
                row = infinite.argmax() + 1
                raise InputError(f"{origin}, row {row}, column {name!r}: the number is infinite")
            columns.append(Cells.of(numbers, None, (), notation))
        else:
            # Objects may be unhashable; other types are quicker to name once for each value.
            cells = series.map(str, na_action="ignore") if series.dtype == object else series
            codes, values = pandas.factorize(cells)
            columns.append(Cells.of(None, codes, list(map(str, values)), notation))
    return Sheet(origin, names, columns, len(frame), lambda row: f"row {row + 1}", headed)
