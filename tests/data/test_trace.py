import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from phalanx.core.errors import InputError
from phalanx.data.trace import Windows, read_trace


def read(tmp_path, text, period=None):
    (tmp_path / "trace.csv").write_bytes(text.encode())
    return read_trace(tmp_path / "trace.csv", 3, period)


@pytest.mark.parametrize(
    "text",
    [
        "party,speed,start,end\n0,1.5,,\n2,4,1,2\n2,,5,\n",
        "\\ufeffDevices\r\n\r\nParty;Start;End;Speed\r\n2;5;;4\r\n0;;;1,5\r\n2;1;2;4\r\n;;;\r\n",
    ],
)
def test_a_trace_is_read_however_it_was_saved(tmp_path, text):
    trace = read(tmp_path, text.replace("\\ufeff", "\N{ZERO WIDTH NO-BREAK SPACE}"))
    assert [array.tolist() for array in trace.figures["speed"]] == [[0, 2], [1.5, 4]]
    assert trace.windows.lists(np.arange(3)).tolist() == [False, False, True]
    assert trace.windows.next(np.full(4, 2), np.array([0, 1.5, 2, 99])).tolist() == [1, 1.5, 5, 99]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("party,speed\n0,1\n3,1\n", "line 3: party is 3, but the 3 parties are numbered 0 to 2"),
        ("party,speed\n0,1\n1.5,1\n", "party is 1.5"),
        ("party,speed\n0,1\n,1\n", "party is empty"),
        ("party,speed\n0,1\nalice,1\n", "line 3.*'alice' is not a known party"),
        ("party,speed\n0,1\n1,fast\n", "'fast' is not a number"),
        ("party,sped\n0,1\n", "did you mean 'speed'"),
        ("speed,latency\n1,2\n", "needs a party column"),
        ("0,1\n1,2\n", "needs a header"),
        ("party,speed\n0,0\n", "must be above 0"),
        ("party,latency\n0,-1\n", "cannot be negative"),
        ("party,speed\n0,1\n0,2\n", "line 3.*gives that party another"),
        ("party,start,end\n0,5,4\n", "before the start"),
        ("", "trace.csv"),
    ],
)
def test_a_bad_trace_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "message"),
    [("party,start\n0,11\n", "period is only 10"), ("party,speed\n0,1\n", "no start or end")],
)
def test_a_trace_must_fit_its_period(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text, period=10)


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 9), st.integers(1, 6)), min_size=1),
    st.sampled_from([None, 15]),
)
def test_overlapping_windows_agree_with_a_search_second_by_second(spans, period):
    owners, starts, lengths = np.array(spans).T
    windows = Windows.of(owners, starts.astype(float), (starts + lengths).astype(float), period)
    for party in range(3):
        seconds = np.arange(60)
        into = seconds[:, None] % (period or 99)
        online = ((owners == party) & (starts <= into) & (into < starts + lengths)).any(axis=1)
        expected = [min(seconds[online & (seconds >= t)], default=np.inf) for t in range(40)]
        assert windows.next(np.full(40, party), np.arange(40.0)).tolist() == expected
