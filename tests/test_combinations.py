"""Every cell trains, or is refused beforehand with a reason. None crashes or ignores a setting.

Each method meets every choice of every axis, and a seeded sample of the full product.
PHALANX_CROSSINGS sets the size of that sample. The runners' tests draw from the same cells.
"""

import math

import numpy as np
import pytest

import phalanx
from tests.combinations import CHOICES, METHODS, accepts, crossings, experiment
from tests.problems import classification, weights


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    [(features, labels)] = classification(parties=1, rows=660, features=30)
    path = tmp_path_factory.mktemp("combinations") / "rows.npz"
    np.savez(path, x=features, y=labels)
    return str(path)


def outcome(method, rows, chosen):
    """The resolved settings and what the run did, or `None` if it was refused."""
    seen = []
    table = experiment(method, rows, **chosen)
    if not accepts(method, **chosen):
        with pytest.raises(phalanx.InputError, match=r"\w+ \w+ \w+"):
            phalanx.run(table, callback=seen.append)
        assert not seen
        return None
    result = phalanx.run(table)
    last = result.history[-1]
    assert result.summary["status"] in ("finished", "budget-spent")
    assert weights(result).isfinite().all()
    assert weights(result).any()
    assert all(map(math.isfinite, result.summary["final"].values()))
    seconds = last.get("simulated_seconds")
    return result.settings, (weights(result).tolist(), last["bytes_up"], seconds)


def cells(method):
    yield from ({axis: name} for axis in CHOICES for name in CHOICES[axis])
    yield from crossings(method)


@pytest.mark.parametrize("method", METHODS)
def test_every_cell_trains_or_is_refused(method, rows):
    known = {}

    def recalled(chosen):
        key = frozenset(chosen.items())
        if key not in known:
            try:
                known[key] = outcome(method, rows, chosen)
            except BaseException as error:
                error.add_note(f"in the cell {chosen}")
                raise
        return known[key]

    assert recalled({}) is not None
    ignored = []
    for chosen in cells(method):
        for axis in chosen if (cell := recalled(chosen)) else ():
            other = recalled({a: name for a, name in chosen.items() if a != axis})
            if other is not None and cell[0][axis] != other[0].get(axis) and cell[1] == other[1]:
                ignored.append((axis, chosen))
    assert ignored == []
