import json
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import phalanx
from phalanx.core.errors import InputError
from phalanx.experiment.checkpoint import Checkpoint
from phalanx.experiment.folder import RunFolder
from phalanx.experiment.schema import Experiment
from phalanx.methods import Method
from phalanx.objectives import Objective
from phalanx.privacy.entropy import Entropy
from phalanx.protocols.private.rules import METHODS
from tests.private_runs import DECLARED, prepared, tap
from tests.problems import classification, weights

PRIVATE = {"epsilon": 3.0}
MASKED = {"secure_aggregation": True}
PARTY = {"epsilon": 3.0, "unit": "party"}


def train(parties=None, model="logistic", **settings):
    defaults = {"data": DECLARED, "privacy": PRIVATE, "rounds": 8, "eval_every": 4}
    return phalanx.train(model, parties or classification(rows=200), **(defaults | settings))


def test_a9a_at_epsilon_3_with_default_settings(public_data):
    data = {"train": public_data("libsvm/a9a.bz2"), "test": public_data("libsvm/a9a.t.bz2")}
    data |= {"features": 123, "classes": [-1, 1]}
    result = phalanx.run({"data": data, "eval_every": 1000, "privacy": PRIVATE})
    assert result.summary["final"]["test_auroc"] >= 0.89
    assert result.summary["final"]["epsilon"] <= 3


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "sgd", "compressor": {"name": "rand-k", "fraction": 0.5}},
        {"attack": "label-flip", "aggregator": "trimmed-mean"},
        {"method": {"name": "scaffold", "local_steps": 2}},
        {"model": {"name": "mlp", "hidden": [8]}, "attack": "alie"},
        {"method": "sgd", "privacy": PRIVATE | MASKED},
    ],
    ids=["compressed", "attacked", "scaffold", "network", "masked"],
)
def test_record_level_runs_learn(settings):
    *parties, test = classification(6, rows=2000)
    final = train(parties, test=test, rounds=30, eval_every=30, **settings).summary["final"]
    assert final["test_auroc"] > 0.7
    assert 2.9 < final["epsilon"] <= 3


@pytest.mark.parametrize("unit", ["record", "party"])
@pytest.mark.parametrize("method", Method.members())
def test_every_method_is_refused_or_pays_for_each_noisy_release(monkeypatch, method, unit):
    privacy = {"epsilon": 3.0, "unit": unit, "noise_at": "party", "noise_multiplier": 30.0}
    privacy |= {"rows": 32} if unit == "record" else {}
    if method not in METHODS[f"{unit}-level privacy"]:
        with pytest.raises(InputError, match=f"does not cover {method};"):
            Experiment.make({"data": DECLARED, "method": method, "privacy": privacy})
        return
    draws = []

    def blank(self, sums, deviation, scale=1.0):
        draws.append(deviation)
        return torch.ones_like(sums)

    # With every noisy release replaced by a constant, nothing else may follow the rows.
    monkeypatch.setattr(Entropy, "noised", blank)
    sent = []
    for rows in (classification(rows=40), classification(rows=90, seed=1)):
        draws.clear()
        training = prepared(rows, method=method, privacy=privacy, rounds=2, eval_every=2)
        seen = tap(training)
        summary = training.run().summary
        assert len(draws) == training.runner.site.guard.budget.released() >= 2
        messages = [[r.vectors.tolist(), *(v.tolist() for v in r.extras.values())] for _, r in seen]
        sent.append((messages, summary | {"train_seconds": 0}))
    assert sent[0] == sent[1]


@pytest.mark.parametrize("unit", ["record", "party"])
@pytest.mark.parametrize(
    "name", sorted({*Objective.members()} - {"cross-entropy", "squared-error"})
)
def test_other_objectives_are_refused(name, unit):
    for method in ("sgd", "fedavg", None):
        with pytest.raises(InputError, match=r"does not cover|needs a minimax method"):
            train(objective=name, method=method, privacy=PRIVATE | {"unit": unit})


def test_a_subclass_does_not_inherit_the_guarantee():
    class Chatty(Method.members()["sgd"]):
        pass

    with pytest.raises(InputError, match="a method of your own"):
        train(method=Chatty())


def test_a_module_that_rewrites_its_weights_cannot_mark_the_rows_it_read(monkeypatch):
    monkeypatch.setattr(Entropy, "noised", lambda self, sums, *_: torch.zeros_like(sums))
    model = nn.Sequential(nn.Embedding(9, 4, max_norm=0.01), nn.Flatten(), nn.Linear(24, 1))
    rows = [(np.full((4, 6), party + 1), np.arange(4) % 2) for party in range(5)]
    training = prepared(rows, model=model, method="fedavg", privacy=PRIVATE, rounds=1)
    seen = tap(training)
    training.run()
    assert not seen[0][1].vectors.any()


def test_the_seed_does_not_fix_the_noise():
    assert not torch.equal(weights(train(seed=1)), weights(train(seed=1)))


def test_the_run_folder_holds_the_guarantee_and_no_statistic_of_the_rows(command):
    for party, (x, y) in enumerate(classification(3, rows=777)):
        np.savez(f"{party}.npz", x=x, y=y)
    done = command(
        "run",
        'data={train=["0.npz", "1.npz", "2.npz"], features=6, classes=[0, 1]}',
        "rounds=4",
        "privacy.epsilon=3",
        "--out=run",
    )
    assert done.returncode == 0, done.stderr
    assert "Each record has (3, 1e-05)-differential privacy" in done.stdout
    folder = Path("run")
    header = (folder / "metrics.csv").read_text().splitlines()[0]
    assert header == "round,sample_gradients,bytes_up,bytes_down,seconds,epsilon"
    assert list(json.loads((folder / "summary.json").read_text())["final"]) == ["epsilon"]
    assert Checkpoint.load(RunFolder(folder)).record["fingerprint"] == ""
    page = (folder / "report.html").read_text()
    for statement in ("record", "one row added to or removed from", "who must be trusted"):
        assert statement in page

    again = command("run", "run/experiment.toml", "--out=again")
    assert again.returncode == 0, again.stderr
    first, second = (
        tomllib.loads(Path(f, "experiment.toml").read_text()) for f in ("run", "again")
    )
    assert first == second

    longer = command("run", "rounds=50", "--resume", "--out=run")
    assert longer.returncode == 0, longer.stderr
    assert "the privacy budget is spent" in longer.stdout
    assert json.loads((folder / "summary.json").read_text())["rounds"] == 4


BOTH_LEDGERS = [{}, {"privacy": PARTY, "method": "sgd"}]


def partly(folder, rounds, **settings):
    """Train until `rounds`, and leave a checkpoint there."""
    training = prepared(
        classification(rows=200),
        folder,
        folder.exists(),
        eval_every=1,
        **{"privacy": PRIVATE, **settings},
    )
    stop = lambda row: row["round"] == rounds  # noqa: E731
    training.options = type(training.options)(training.options.folder, report=False, callback=stop)
    return training.run().summary


@pytest.mark.parametrize("settings", BOTH_LEDGERS, ids=["parties", "coordinator"])
def test_replayed_rounds_are_charged_again(tmp_path, settings):
    folder, checkpoint = tmp_path / "run", tmp_path / "run" / "checkpoint.safetensors"
    partly(folder, 2, **settings)
    early = checkpoint.read_bytes()
    at_five = partly(folder, 5, **settings)["final"]["epsilon"]
    checkpoint.write_bytes(early)
    summary = partly(folder, 8, **settings)
    assert (summary["status"], summary["rounds"]) == ("budget-spent", 5)
    assert at_five < 2.98 < summary["final"]["epsilon"] <= 3
    assert (folder / "model.safetensors").exists()


@pytest.mark.parametrize("settings", BOTH_LEDGERS, ids=["parties", "coordinator"])
def test_deleting_the_ledger_does_not_reset_it(tmp_path, settings):
    settings = settings or {"privacy": PRIVATE | {"rows": 200}}
    partly(tmp_path / "run", 2, **settings)
    (tmp_path / "run" / "ledger.jsonl").unlink()
    with pytest.raises(InputError, match="restore that file"):
        partly(tmp_path / "run", 8, **settings)


def test_parties_in_cohorts_pay_for_their_own_rounds_and_then_sit_out():
    method = {"name": "fedavg", "cohort": 2, "local_steps": 2, "batch_size": 20}
    privacy = PRIVATE | {"rows": 40, "noise_multiplier": 2.5}
    training = prepared(classification(6), method=method, privacy=privacy, rounds=200)
    allowed = training.runner.site.guard.budget.left()[0] // 2
    seen = tap(training)
    summary = training.run().summary
    turns = np.bincount(np.concatenate([replies.parties for _, replies in seen]))
    assert summary["status"] == "budget-spent"
    assert all(len(replies.parties) == 2 for _, replies in seen)
    assert turns.max() == allowed == np.sort(turns)[1]


def test_the_coordinator_clips_adds_the_stated_noise_and_hides_its_cohorts():
    rows = [(np.zeros((2, 4000)), np.arange(2))] * 20
    training = prepared(
        rows,
        data={"features": 4000, "classes": [0, 1]},
        method={"name": "fedavg", "cohort": 4, "local_steps": 1},
        attack={"name": "ipm", "factor": 1e9, "count": 5},
        privacy=PARTY | {"clip": 0.5},
        rounds=30,
    )
    seen = tap(training)
    result = training.run()
    noise = result.summary["privacy"]["noise_multiplier"] * 0.5 / 4 * 30**0.5
    assert float(result.model.weight.detach().std()) == pytest.approx(noise, rel=0.07)
    assert abs(result.model.bias.item()) < 6 * noise + 30 * 5 * 0.5 / 4
    assert len({len(request.parties) for request, _ in seen}) > 2
    assert result.summary["suspicion"] == []
    assert (result.metrics["bytes_up"] == result.metrics["round"] * 4 * 4001 * 8).all()


@pytest.mark.parametrize("privacy", [PARTY, PARTY | MASKED | {"bucket_size": 3}])
def test_party_level_runs_learn_with_enough_parties(privacy):
    *parties, test = classification(61, rows=200)
    method = {"name": "fedavg", "local_steps": 5}
    result = train(parties, test=test, method=method, privacy=privacy, rounds=2)
    assert result.summary["final"]["test_auroc"] > 0.65
    assert result.settings["privacy"]["noise_at"] == "coordinator"


def test_a_robust_rule_puts_the_noise_at_the_parties():
    terms = train(privacy=PARTY).summary["privacy"]
    assert terms["trusted"].startswith("nobody")
    assert "replaced" in terms["neighbours"]


def test_constant_buffers_are_kept_and_running_statistics_are_refused():
    model = nn.Sequential(nn.Linear(6, 4), nn.LayerNorm(4), nn.Dropout(0.1), nn.Linear(4, 1))
    model.register_buffer("version", torch.tensor(7))
    trained = train(model=model, rounds=1).model
    assert (trained.version.item(), trained.version.dtype) == (7, torch.int64)
    model[1] = nn.BatchNorm1d(4)
    for privacy in (PRIVATE, PARTY, MASKED):
        with pytest.raises(InputError, match="in place of batch norm"):
            train(model=model, privacy=privacy, method="sgd")


REFUSED = [
    ({"privacy": {"epsilon": 0}}, "privacy.epsilon = 0 is not valid"),
    ({"privacy": {"epsilon": -1}}, "privacy.epsilon = -1 is not valid"),
    ({"privacy": {"epsilon": 1, "delta": 0}}, "privacy.delta = 0 is not valid"),
    ({"privacy": {"epsilon": 1, "delta": 1 / 200}}, "below 1 / rows"),
    ({"privacy": PARTY | {"delta": 0.2}}, "below 1 / 5 parties"),
    ({"privacy": {}}, "needs privacy.epsilon or"),
    ({"privacy": MASKED | {"clip": 1}}, "privacy.clip needs privacy.epsilon"),
    ({"privacy": PRIVATE | {"limit": 1}}, "privacy.limit needs privacy.secure_aggregation"),
    ({"privacy": PRIVATE | {"noise_at": "coordinator"}}, 'needs privacy.unit = "party"'),
    ({"privacy": PARTY | {"noise_at": "coordinator"}}, "the plain mean"),
    ({"data": {"features": 6}}, "declare data.classes"),
    ({"data": {"classes": [0, 1]}}, "declare data.features"),
    ({"data": DECLARED | {"scale": "standard"}}, "data.scale"),
    ({"data": DECLARED | {"test_fraction": 0.2}}, "privacy.public_test"),
    ({"data": DECLARED | {"split": "replicate"}}, "replicate"),
    ({"parties": classification(1) * 5}, "the same rows"),
    ({"parties": classification(4) + classification(1)}, "the same rows"),
    ({"method": "byz-vr-marina"}, "does not cover byz-vr-marina"),
    ({"method": "cc-fedadam"}, "does not cover cc-fedadam"),
    ({"method": {"name": "fedavg", "weights": "rows"}}, "method.weights"),
    ({"method": {"name": "fedavg", "local_epochs": 1}}, "method.local_epochs"),
    ({"privacy": PARTY, "compressor": "rand-k"}, "compressor"),
    ({"privacy": PARTY, "method": {"name": "fedavg", "cohort": 2}, "clock": {}}, "keeps secret"),
    ({"privacy": MASKED, "parties": classification(4)}, "masking or robustness, not both"),
    ({"privacy": MASKED, "parties": classification(8)}, "so 9 parties"),
    ({"privacy": MASKED, "parties": classification(2)}, "3 to 1,024 parties"),
    ({"privacy": MASKED | {"bucket_size": 2}}, "privacy.bucket_size = 2 is not valid"),
    ({"privacy": MASKED | {"bucket_size": 4}, "parties": classification(9)}, "bucket_size to 3"),
    ({"privacy": MASKED, "method": "sgd", "compressor": "rand-k"}, "cannot be compressed"),
    ({"privacy": MASKED, "method": "byz-vr-marina-2"}, "does not cover byz-vr-marina-2"),
    ({"privacy": MASKED, "method": {"name": "fedavg", "cohort": 3}}, "method.cohort"),
]


@pytest.mark.parametrize(("settings", "message"), REFUSED, ids=[m for _, m in REFUSED])
def test_refusals_name_the_cause_and_release_nothing(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        train(out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_an_ordinary_run_imports_none_of_the_privacy_extra():
    script = (
        "import sys, phalanx.experiment.simulate, phalanx.methods;"
        "print({'dp_accounting', 'cryptography', 'Crypto'} & set(sys.modules))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert done.stdout.strip() == "set()"
