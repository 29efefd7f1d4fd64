import csv
import io
import json
import shutil

import numpy as np
import pandas
import pytest
import torch
from sklearn.metrics import roc_auc_score

import phalanx
from benchmarks import table_quality
from phalanx import InputError
from phalanx.data.read import load
from phalanx.data.settings import DataSettings
from tests.data.sheets import HEADER, changed, patients, text, write
from tests.problems import classification

NEW = patients(12, seed=9)
SITES = [patients(80, seed) for seed in range(3)]
OWN_MODEL = """
import pathlib, torch
pathlib.Path(__file__).with_name("imported").touch()
def build(shape, width):
    return torch.nn.Sequential(torch.nn.Linear(shape[0], width), torch.nn.Linear(width, 1))
"""


def frame(rows):
    return pandas.read_csv(io.StringIO(text(rows)))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    train = [write(folder / f"<b>{i}.csv", text(rows)) for i, rows in enumerate(SITES)]
    test = [write(folder / f"test{i}.csv", text(patients(40, 10 + i))) for i in range(3)]
    return phalanx.run({"rounds": 60, "data": {"train": train, "test": test}}, out=folder / "run")


def test_predictions_follow_from_the_saved_weights_and_encoding(trained, command, tmp_path):
    rows = [*NEW, ["50", "", "a new ward", "", "?"]]
    done = command("predict", trained.out, write(tmp_path / "new.csv", text(rows)))
    found = pandas.read_csv(io.StringIO(done.stdout))
    assert list(found) == ["prediction", "probability_no", "probability_yes"]

    pooled, new = (frame(r).astype({"smoker": float}) for r in (sum(SITES, []), rows))  # noqa: RUF017
    numbers = ["age", "dose", "smoker"]
    inputs = ((new[numbers] - pooled[numbers].mean()) / pooled[numbers].std(ddof=0)).fillna(0)
    inputs = inputs.assign(**{f"ward={w}": new["ward"] == w for w in set(pooled["ward"])})
    inputs = torch.tensor(inputs[trained.predictor.features].to_numpy(float))
    expected = trained.model(inputs).sigmoid().detach()[:, 0]
    np.testing.assert_allclose(found["probability_yes"], expected)
    assert found["prediction"].tolist() == np.where(expected > 0.5, "yes", "no").tolist()


def test_new_rows_in_any_form(trained, tmp_path):
    predictor = phalanx.load(trained.out)
    expected = trained.predictor.predict_proba(frame(NEW))
    unlabelled = [row[:-1] for row in NEW]
    forms = [
        text(unlabelled, HEADER[:-1]),
        text([row[::-1] for row in unlabelled], HEADER[-2::-1], delimiter=";"),
        text(NEW, None),
        text(unlabelled, None).replace("\n", ",\n"),
    ]
    paths = [write(tmp_path / f"{index}.csv", form) for index, form in enumerate(forms)]
    for rows in (*paths, unlabelled, frame(NEW).convert_dtypes().iloc[:, ::-1]):
        np.testing.assert_allclose(predictor.predict_proba(rows), expected)
    one = write(tmp_path / "one.csv", text(unlabelled[:1], HEADER[:-1]))
    np.testing.assert_allclose(predictor.predict_proba(one), expected[:1])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (text([row[1:] for row in NEW], HEADER[1:]), "has no column 'age'"),
        (text([row[:3] for row in NEW], None), "cannot match its 3 columns"),
        (text([*NEW, ["old", *NEW[0][1:]]]), "line 14, column 'age'"),
    ],
    ids=["column", "count", "text"],
)
def test_bad_new_rows(trained, command, tmp_path, content, message):
    done = command("predict", trained.out, write(tmp_path / "new.csv", content), "--out", "p.csv")
    assert (done.returncode, message in done.stderr) == (2, True)
    assert not (tmp_path / "p.csv").exists()


def test_only_predictions_are_overwritten(trained, command, tmp_path):
    new = write(tmp_path / "new.csv", text(NEW))
    codes = [command("predict", trained.out, new, "--out", o).returncode for o in ("p", "p", new)]
    assert codes == [0, 0, 2]
    assert (tmp_path / "new.csv").read_text("utf-8") == text(NEW)


def test_labels_stay_text_in_a_spreadsheet(command, tmp_path):
    path = write(tmp_path / "t.csv", text(changed(SITES[0], 4, {"no": "=1+1", "yes": "@A1"}.get)))
    assert command("run", f"data.train={path}", "rounds=20", "--out", "run").returncode == 0
    rows = list(csv.reader(command("predict", "run", path).stdout.splitlines()))
    assert {row[0] for row in rows[1:]} == {"'=1+1", "'@A1"}


def test_code_is_imported_only_when_named(command, tmp_path):
    path, code = write(tmp_path / "t.csv", text(SITES[0])), write(tmp_path / "m.py", OWN_MODEL)
    table = {"rounds": 3, "data": {"train": path}, "model": {"name": f"{code}:build", "width": 3}}
    result = phalanx.run(table, out="run")
    (tmp_path / "imported").unlink()
    write(tmp_path / "m.py", OWN_MODEL + "# edited, so that it would be imported anew")
    done = command("predict", "run", path)
    assert (done.returncode, "--model" in done.stderr) == (2, True)
    assert not (tmp_path / "imported").exists()
    done = command("predict", "run", path, "--model", "m.py:build")
    found = pandas.read_csv(io.StringIO(done.stdout))["probability_yes"]
    np.testing.assert_allclose(found, result.predictor.predict_proba(path)[:, 1])
    with pytest.raises(InputError, match="do not fit the model"):
        phalanx.load("run", torch.nn.Linear(6, 1))


@pytest.mark.parametrize("name", ["summary.json", "schema.json", "model.safetensors"])
def test_a_damaged_or_later_folder(trained, tmp_path, name):
    folder = shutil.copytree(trained.out, tmp_path / "run")
    (folder / name).write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="later version" if "summ" in name else "does not hold"):
        phalanx.load(folder)


def test_libsvm_rows_may_use_indices_that_training_never_met(tmp_path):
    path = write(tmp_path / "train", "1 1:1\n2 2:1\n3 3:1\n" * 10)
    predictor = phalanx.run({"rounds": 50, "data": {"train": path}}).predictor
    assert predictor.predict(write(tmp_path / "new", "0 3:1 9:5\n0 1:1\n")).tolist() == [3, 1]
    assert predictor.predict(write(tmp_path / "narrow", "0 2:1\n")).tolist() == [2]


def test_a_number_is_predicted(tmp_path):
    rows = [[x, "ab"[x % 2], 3 * x + 10 * (x % 2)] for x in range(60)]
    data = {"train": write(tmp_path / "t.csv", text(rows, "xky")), "split": "replicate"}
    result = phalanx.run({"objective": "squared-error", "model": "linear", "data": data})
    assert result.predictor.predict([[7, "b"]]) == pytest.approx([31], abs=1e-3)


def test_data_frames_train_like_files(trained):
    frames = [frame(rows) for rows in SITES]
    frames[1] = frames[1].astype({"ward": "category"})[[*HEADER[-2::-1], "outcome"]]
    pairs = [(rows.drop(columns="outcome"), rows["outcome"]) for rows in frames]
    for parties in (frames, pairs):
        result = phalanx.train("logistic", parties, rounds=60)
        torch.testing.assert_close(result.model.weight, trained.model.weight)


def test_frames_of_numbers_reach_the_model_as_they_are_but_match_by_name():
    arrays = classification(parties=3, features=3)
    frames = [(pandas.DataFrame(x, columns=["id", "b", "c"]), y) for x, y in arrays]
    frames[2] = (frames[2][0].iloc[:, ::-1], frames[2][1])
    first, second = (phalanx.train("logistic", rows, rounds=20).model for rows in (arrays, frames))
    torch.testing.assert_close(first.weight, second.weight)


def test_each_party_is_reported_together_and_alone(trained):
    summary, data = trained.summary, trained.settings["data"]
    assert [party["name"] for party in summary["parties"]] == [f"<b>{i}.csv" for i in range(3)]
    scores = trained.predictor.predict_proba(data["test"][2])[:, 1]
    truth = roc_auc_score(pandas.read_csv(data["test"][2])["outcome"], scores)
    assert summary["test_by_party"][2]["test_auroc"] == pytest.approx(truth)

    columns = trained.predictor.schema.columns
    own = {
        "train": data["train"][2:],
        "test": data["test"][2],
        "numeric": {c.name: [c.centre, c.deviation] for c in columns if not c.categories},
    }
    alone = phalanx.run({"rounds": 60, "data": own}).summary["final"]["test_auroc"]
    assert summary["parties"][2]["alone_on_own_rows"]["test_auroc"] == pytest.approx(alone)
    assert alone != pytest.approx(truth)

    page = (trained.out / "report.html").read_text("utf-8")
    assert "&lt;b&gt;1.csv" in page
    assert "<b>" not in page
    assert f"<td>{truth:.3g}</td><td>{alone:.3g}</td>" in page
    assert json.loads((trained.out / "summary.json").read_text())["parties"] == summary["parties"]


@pytest.mark.parametrize("method", ["fedavg", "d-psgd"])
def test_parties_train_alone_under_any_method_when_asked(method):
    shares = classification(parties=4)
    result = phalanx.train(
        "logistic", shares[:3], test=shares[3], method=method, rounds=5, alone=True
    )
    assert all(party["alone"]["test_auroc"] > 0.5 for party in result.summary["parties"])


def test_the_four_hospitals_match_pooled_scikit_learn(public_data):
    public_data("csv/processed.va.data")
    data = load(DataSettings(**table_quality.settings_of("hospitals")))
    pooled = np.mean([table_quality.pooled("hospitals", data, seed) for seed in range(5)])
    for gap, tables in ((0.01, {}), (0.02, {"attack": "label-flip"})):
        found = [table_quality.federated("hospitals", data, seed, **tables) for seed in range(5)]
        assert np.mean(found) > pooled - gap
