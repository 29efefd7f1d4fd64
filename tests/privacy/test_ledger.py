import numpy as np
import pytest

from phalanx.core.errors import BudgetSpent, InputError
from phalanx.privacy import Privacy, accounting
from phalanx.privacy.budget import Budget
from phalanx.privacy.entropy import Entropy
from phalanx.privacy.ledger import Ledger
from phalanx.privacy.mechanism import Mechanism

STEP = Mechanism(1.0, 10.0)
TEN = accounting.epsilon({STEP: 10}, 1e-5) + 1e-9
"""The epsilon of exactly ten steps."""
ME = np.array([0])
LINE = b'{"format_version":1,"run":"a","rate":1.0,"noise":10.0,"steps":3}\n'


def budget(path, run="a", max_epsilon=None, planned=10, accounts=1):
    opened = Budget(Ledger(path, accounts), run, Privacy(epsilon=TEN), max_epsilon)
    opened.begin(STEP, planned)
    return opened


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ledger.jsonl"


def test_rejoining_does_not_reset_the_spend(path):
    budget(path).charge(ME, 3)
    assert path.read_bytes() == LINE
    assert path.stat().st_mode & 0o077 == 0
    again = budget(path)
    again.charge(ME, 7)
    before = path.read_bytes()
    with pytest.raises(BudgetSpent):
        again.charge(ME, 1)
    assert path.read_bytes() == before
    assert before.startswith(LINE)
    assert budget(path).spent() == pytest.approx(TEN)


def test_each_account_pays_for_its_own_rounds(path):
    budget(path, accounts=3).charge(np.array([0, 2]), 4)
    assert budget(path, accounts=3).left().tolist() == [6, 10, 6]


def test_the_floor_counts_every_run(path):
    floor = accounting.epsilon({STEP: 16}, 1e-5) + 1e-9
    budget(path, "a", floor).charge(ME, 10)
    with pytest.raises(InputError, match=r"above --max-epsilon .* is already spent"):
        budget(path, "b", floor)
    assert budget(path, "b", floor, planned=6).left().tolist() == [6]


def test_runs_at_the_same_time_share_the_floor(path):
    first, second = budget(path, "a", TEN), budget(path, "b", TEN)
    first.charge(ME, 6)
    second.charge(ME, 4)
    for either in (first, second):
        with pytest.raises(BudgetSpent):
            either.charge(ME, 1)


def test_the_floor_ignores_a_generous_delta(path):
    lenient = Budget(Ledger(path), "a", Privacy(epsilon=TEN, delta=1e-2), TEN)
    with pytest.raises(InputError, match="at delta = 1e-05"):
        lenient.begin(STEP, 20)


def test_a_run_without_noise_leaves_no_floor_to_meet(path):
    Ledger(path).note_unprotected()
    with pytest.raises(InputError, match="without noise"):
        budget(path, max_epsilon=50)
    assert budget(path).left().tolist() == [10]


def test_a_count_is_drawn_once_in_a_run(path):
    def count(run):
        return Budget(Ledger(path, 20), run, Privacy(epsilon=1)).count(np.full(20, 500), Entropy())

    first = count("a").tolist()
    assert first == count("a").tolist() != count("b").tolist()
    assert len(set(first)) > 5
    assert len(path.read_bytes().splitlines()) == 2


@pytest.mark.parametrize(
    "content",
    [
        LINE + LINE[:30],
        LINE + LINE[:5],
        LINE[:-1],
        b"\xef\xbb\xbf" + LINE.replace(b"\n", b"\r\n") + b"\r\n",
    ],
    ids=["torn", "torn early", "no newline", "saved on Windows"],
)
def test_a_crash_or_an_editor_loses_nothing(path, content):
    path.write_bytes(content)
    budget(path).charge(ME, 1)
    assert budget(path).left().tolist() == [6]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINE + LINE[:30] + b"\n" + LINE, "line 2"),
        (LINE.replace(b":3", b":-3"), "line 1"),
        (b"age,income", "line 1"),
        (b"[1]\n", "line 1"),
        (LINE.replace(b":1,", b":2,"), "newer version"),
    ],
)
def test_a_damaged_ledger_is_refused_and_left_alone(path, content, message):
    path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        Ledger(path)
    assert path.read_bytes() == content


def test_nothing_is_released_if_the_ledger_cannot_be_kept(path):
    opened = budget(path)
    opened.charge(ME, 1)
    path.unlink()
    with pytest.raises(InputError, match="removed"):
        opened.charge(ME, 1)
    with pytest.raises(InputError, match="cannot keep the ledger"):
        budget(path / "inside a file")
