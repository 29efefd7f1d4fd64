"""A small table with every kind of column, and ways to write and encode it."""

import csv
import io

import numpy as np
from scipy import sparse

from phalanx.core.random import Key
from phalanx.data.holdings import deal
from phalanx.data.read import load
from phalanx.data.schema import agree
from phalanx.data.settings import DataSettings

HEADER = ["age", "dose", "ward", "smoker", "outcome"]


def patients(rows=60, seed=0):
    """Rows of text. Some doses are missing, and the outcome depends on age and ward."""
    rng = np.random.default_rng(seed)
    table = []
    for row in range(rows):
        age, ward = int(rng.integers(20, 90)), ("east", "Süd wing", "west")[row % 3]
        dose = "" if row % 7 == 3 else str(round(rng.normal(1500, 900), 2))
        ill = (age - 55) / 10 + (ward == "east") + rng.logistic() > 0
        table.append([str(age), dose, ward, str(row % 2 == 0), "yes" if ill else "no"])
    return table


def text(rows, header=HEADER, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n", **dialect}).writerows(
        [header, *rows] if header else rows
    )
    return buffer.getvalue()


def write(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def changed(rows, column, change):
    return [[change(c) if i == column else c for i, c in enumerate(row)] for row in rows]


def set_up(train, byzantine=0, task="classes", **settings):
    """The holdings and the schema of one party for each file."""
    declared = DataSettings(train=train if isinstance(train, list) else [train], **settings)
    data = load(declared)
    count = len(data.train)
    holdings = deal(data.train, data.test, declared, count, count, Key.from_seed(0))
    told = holdings.summaries(declared, task)
    schema = agree(told["train"], told["test"], declared, task, byzantine)
    holdings.check_labels(schema, declared)
    return holdings, schema


def encoded(train, **settings):
    """Every training row's inputs, with its label as the last column."""
    holdings, schema = set_up(train, **settings)
    for source in holdings.test:
        source.encode(schema)
    return np.vstack(
        [
            np.column_stack([dense(s.encode(schema)), schema.encode_labels(s.labels, s.origin)])
            for s in holdings.train
        ]
    )


def dense(matrix):
    return matrix.toarray() if sparse.issparse(matrix) else matrix
