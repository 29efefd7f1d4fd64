"""Private runs between members that talk over TLS on loopback."""

import numpy as np
import pytest
import torch

import phalanx
from phalanx.core.errors import InputError
from phalanx.core.random import Key
from phalanx.privacy import accounting
from phalanx.privacy.ledger import Ledger
from phalanx.protocols.private.masking import Masker
from tests.consortium import NAMES, PATIENCE, until
from tests.private_runs import DECLARED
from tests.problems import classification, weights

NINE = [*NAMES, "fay", "gus", "hal", "ivy"]
SHARES = classification(9, rows=200)
MASKED = {"secure_aggregation": True}
PRIVATE = {"data": DECLARED, "rounds": 8, "privacy": {"epsilon": 3.0}}
STAGES = ["refresh", "mask-share", "mask-send", "mask-reveal"]
ONE_FULL_STEP = {"rounds": 1, "method": {"name": "vr-marina", "lr": 1.0}}


def gradient_at_zero(share):
    features, labels = (np.asarray(array, float) for array in share)
    return np.column_stack([features, np.ones(len(labels))]).T @ (0.5 - labels) / len(labels)


def among_nine(consortium, table):
    phalanx.provision(consortium.identities, (), NINE[5:])
    consortium.serve(table, parties=NINE)
    for name, share in zip(NINE, SHARES, strict=True):
        consortium.join(name, share, require_secure_aggregation=True)
    return consortium.result()


def ledger_of(consortium, name):
    return Ledger(consortium.identities / name / "ledger.jsonl")


def rounds_paid(consortium, name):
    """The releases in a party's ledger, less its noisy count."""
    return ledger_of(consortium, name).spend().total() - 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_masked_sums_survive_a_death_at_every_stage(consortium, tamper, dtype):
    def dies_at(stage):
        def change(line, request, header, arrays):
            if request.get("name") == stage:
                raise KeyboardInterrupt

        return change

    for name, stage in zip(NINE, STAGES, strict=False):
        tamper(name, dies_at(stage))
    table = {**ONE_FULL_STEP, "dtype": dtype, "privacy": MASKED | {"limit": 0.125}}
    result = among_nine(consortium, table)
    # The last to die had sent its vector by then.
    gradients = np.array([gradient_at_zero(share) for share in SHARES[3:]])
    assert (np.abs(gradients) > 0.125).all(axis=0).any()
    error = weights(result).numpy() + gradients.clip(-0.125, 0.125).mean(axis=0)
    assert np.abs(error).max() <= result.summary["privacy"]["resolution"] + np.finfo(dtype).eps


@pytest.mark.parametrize("stage", STAGES)
def test_every_connection_may_break_at_any_stage(consortium, tamper, stage):
    broken = set()

    def change(line, request, header, arrays):
        if request.get("name") == stage and line not in broken:
            broken.add(line)
            line.board.drop(line.link, ConnectionResetError())

    for name in NAMES:
        tamper(name, change)
    consortium.serve({**ONE_FULL_STEP, "privacy": MASKED}, 3)
    consortium.join_all(SHARES[:3])
    expected = -np.mean([gradient_at_zero(share) for share in SHARES[:3]], axis=0)
    assert weights(consortium.result()).numpy() == pytest.approx(expected, abs=1e-9)
    assert len(broken) == 3


@pytest.mark.parametrize("garbage", ["payload", "status", "shape"])
def test_garbage_spoils_only_its_own_bucket(consortium, tamper, garbage):
    def change(line, request, header, arrays):
        if request.get("name") != "mask-send":
            return None
        if garbage == "shape":
            return header, arrays | {"payload": arrays["payload"][1:]}
        return header, arrays | {garbage: arrays[garbage] + 7}

    tamper("ann", change)
    robust = {"aggregator": "median", "parties": {"byzantine": 1}, "privacy": MASKED}
    result = among_nine(consortium, ONE_FULL_STEP | robust)
    others = [gradient_at_zero(share) for party, share in enumerate(SHARES) if party % 3]
    assert weights(result).numpy() == pytest.approx(-np.mean(others, axis=0), abs=1e-9)


def test_a_masked_round_that_is_replayed_draws_new_batches(consortium, monkeypatch):
    held, begin = [], Masker.begin

    def spy(self, request, parties, vectors):
        held.append((request.round, int(parties[0]), vectors.clone()))
        return begin(self, request, parties, vectors)

    monkeypatch.setattr(Masker, "begin", spy)
    table = {"rounds": 3, "method": "sgd", "privacy": MASKED}
    replay(consortium, table, back_to=1, lost_after=2, restarting=["bob"])
    for party in range(3):
        first, again = (vector for round, who, vector in held if (round, who) == (1, party))
        assert not torch.allclose(first, again)


def replay(consortium, table, back_to, lost_after, restarting=()):
    """Three parties, whose coordinator crashes and resumes from an earlier checkpoint."""
    table = {**table, "eval_every": 1}

    def crash(row):
        if row["round"] == back_to:
            consortium.training._checkpoint()
        if row["round"] == lost_after:
            raise SystemExit

    consortium.serve(table, 3, callback=crash)
    consortium.join_all(SHARES[:3])
    assert isinstance(consortium.coordinator.exception(PATIENCE), SystemExit)
    for name in restarting:
        consortium.leave(name)
        consortium.join(name, SHARES[NAMES.index(name)], resume=True)
    consortium.serve(table, 3, resume=True)
    return consortium.result()


def test_resuming_resets_no_ledger_and_replayed_rounds_are_charged(consortium):
    summary = replay(consortium, PRIVATE, back_to=2, lost_after=5, restarting=["bob"]).summary
    assert (summary["status"], summary["rounds"]) == ("budget-spent", 5)
    for name in NAMES[:3]:
        spent = accounting.epsilon(ledger_of(consortium, name).spend(), 1e-5)
        final = consortium.parties[name].result(PATIENCE).summary["final"]
        assert rounds_paid(consortium, name) == 8
        assert 2.98 < spent == summary["final"]["epsilon"] == final["epsilon_all_runs"] <= 3


def test_rejoining_from_an_empty_folder_resets_no_ledger(consortium, tamper):
    def dies_unheard(line, request, header, arrays):
        if request.get("round") == 3 and rounds_paid(consortium, "ann") == 4:
            raise KeyboardInterrupt

    tamper("ann", dies_unheard)
    consortium.serve(PRIVATE, 3)
    consortium.join_all(SHARES[:3])
    assert isinstance(consortium.parties["ann"].exception(PATIENCE), KeyboardInterrupt)
    until(lambda: consortium.events("left", "ann"))
    consortium.join("ann", SHARES[0], out="afresh")
    summary = consortium.result().summary
    assert (summary["status"], rounds_paid(consortium, "ann")) == ("budget-spent", 8)
    assert summary["rounds"] < 8
    assert summary["final"]["epsilon"] <= 3


@pytest.mark.parametrize(
    "table",
    [
        {},
        {"method": {"name": "fednova", "local_steps": 2}, "model": {"name": "mlp", "hidden": [3]}},
        {"privacy": {"epsilon": 3.0, "unit": "party"}},
    ],
    ids=["record", "local steps", "party"],
)
def test_only_what_the_ledger_holds_depends_on_the_rows(consortium, tamper, table):
    """Three very different tables give the same messages, but for the noisy arrays."""
    transcripts = {name: [] for name in NAMES[:3]}

    def record(line, request, header, arrays):
        name, told = line.board.identity.member.name, {}
        for key, array in (arrays or {}).items():
            told[key] = array.shape if key in ("values", "rows") else array.tolist()
        transcripts[name].append((request.get("name"), header, told))
        releases = sum(bool({"values", "rows"} & sent[2].keys()) for sent in transcripts[name])
        assert releases <= ledger_of(consortium, name).spend().total()

    data = {"classes": ["no", "yes"], "numeric": {"age": [50, 10]}, "categorical": {"ward": ["a"]}}
    consortium.serve({**PRIVATE, "data": data, "rounds": 3, "eval_every": 1, **table}, 3)
    for name, rows, scale in zip(NAMES, (40, 90, 700), (1, 1e4, 0), strict=False):
        path = consortium.folder / f"{name}.csv"
        cells = (f"{i * scale},{name[i % 2]},{'yes' if i < 30 else 'no'}\n" for i in range(rows))
        path.write_text("age,ward,ill\n" + "".join(cells))
        tamper(name, record)
        consortium.join(name, path, test=path, max_epsilon=3)
    assert set(consortium.result().summary["final"]) == {"parties_evaluated", "epsilon"}
    for party in consortium.parties.values():
        party.result(PATIENCE)
    assert transcripts["ann"] == transcripts["bob"] == transcripts["cy"]
    assert sum("values" in told for *_, told in transcripts["ann"]) == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-epsilon", "2"], "sets privacy.epsilon = 3"),
        (["--require-secure-aggregation"], "requires secure aggregation"),
        (["--max-epsilon", "0"], "must be positive"),
    ],
)
def test_join_refuses_an_experiment_below_its_floor(consortium, command, flags, message):
    consortium.serve(PRIVATE, 3)
    np.savez("rows.npz", x=SHARES[0][0], y=SHARES[0][1])
    identity = consortium.identities / "ann"
    done = command(
        "join", consortium.address, "--identity", identity, "--data=rows.npz", "--out=ann", *flags
    )
    assert done.returncode == 2
    assert message in done.stderr
    assert not (identity / "ledger.jsonl").exists()
    assert consortium.events("joined") == []


def test_the_floor_counts_earlier_runs_before_anything_leaves(consortium, monkeypatch):
    def run(number):
        """Runs of one consortium are told apart by the coordinator's key."""
        monkeypatch.setattr(Key, "from_seed", lambda seed: Key(bytes([number]) * 32))
        consortium.out = consortium.folder / f"run {number}"
        consortium.serve(PRIVATE, 1)
        return consortium.join("ann", SHARES[0], out=f"ann {number}", max_epsilon=5)

    for number, (low, high) in enumerate([(2.98, 3), (3.8, 4.6)]):
        assert low < run(number).result(PATIENCE).summary["final"]["epsilon_all_runs"] <= high
        assert 2.98 < consortium.result().summary["final"]["epsilon"] <= 3
    before = ledger_of(consortium, "ann").path.read_bytes()
    with pytest.raises(InputError, match=r"above --max-epsilon 5.* is already spent"):
        run(2).result(PATIENCE)
    assert ledger_of(consortium, "ann").path.read_bytes() == before


def test_a_liar_cannot_set_the_reported_epsilon(consortium, tamper):
    def boast(line, request, header, arrays):
        if request.get("name") == "budget":
            return header, {"epsilon": np.array(np.inf), "left": np.zeros(1)}
        return None

    tamper("ann", boast)
    consortium.serve(PRIVATE)
    consortium.join_all(SHARES)
    summary = consortium.result().summary
    assert summary["status"] == "finished"
    assert 2.98 < summary["final"]["epsilon"] <= 3


def test_secret_cohorts_leave_no_trace_even_when_absent(consortium):
    """Every round moves the model, whoever was drawn, and the summary counts no replies."""
    method = {"name": "fedavg", "cohort": 1, "local_steps": 1}
    table = {"data": DECLARED, "rounds": 20, "eval_every": 1, "method": method}

    def leave(row):
        if row["round"] == 1:
            for name in NAMES[1:]:
                consortium.leave(name)

    consortium.serve(table | {"privacy": {"epsilon": 3.0, "unit": "party"}}, callback=leave)
    consortium.join_all(SHARES)
    assert (consortium.result().metrics["epsilon"].diff()[1:] > 0).all()
    assert consortium.result().summary["network"] == {"parties": []}


@pytest.mark.parametrize("privacy", [None, {"epsilon": 3.0}])
def test_a_dry_run_refuses_labels_that_the_plan_does_not_declare(
    consortium, command, tmp_path, privacy
):
    np.savez(tmp_path / "rows.npz", x=SHARES[0][0], y=SHARES[0][1] + 5)
    consortium.serve({"data": DECLARED, "privacy": privacy})
    identity = consortium.identities / "ann"
    done = command(
        "join", consortium.address, "--identity", identity, "--data=rows.npz", "--dry-run"
    )
    assert done.returncode == 2
    assert "not among the training classes" in done.stderr
