"""What a run does when little is said."""

import numpy as np
import pytest
from sklearn.datasets import load_diabetes
from sklearn.preprocessing import scale

import phalanx
from phalanx.experiment.schema import Experiment


@pytest.mark.parametrize("name", ["wine", "breast-cancer", "iris", "digits"])
def test_bundled_data_trains_well(name):
    result = phalanx.run({"data": {"train": f"builtin:{name}", "test_fraction": 0.25}})
    assert result.summary["final"]["test_accuracy"] > 0.88


def test_the_linear_model_predicts_a_number():
    result = phalanx.run({"data": {"train": "builtin:diabetes"}, "model": "linear", "rounds": 1})
    assert result.settings["objective"]["name"] == "squared-error"


def test_whole_numbers_are_not_taken_for_classes():
    with pytest.raises(phalanx.InputError, match=r"214 values.*squared-error"):
        phalanx.run({"data": {"train": "builtin:diabetes"}})


def test_compression_brings_the_second_version_of_marina():
    assert Experiment.make({}).method.label == "byz-vr-marina"
    assert Experiment.make({"compressor": "qsgd"}).method.label == "byz-vr-marina-2"


def test_an_attack_by_nobody_does_not_pass_unnoticed():
    baseline = Experiment.make({"attack": "ipm", "parties": {"byzantine": 0}})
    assert "Nobody attacks" in baseline.guarantee()
    with pytest.raises(phalanx.InputError, match=r"attack\.count"):
        Experiment.make({"attack": "ipm", "parties": {"count": 2}})


@pytest.mark.parametrize(("answer", "rounds"), [(np.True_, 0), (True, 0), (17, 3), (None, 3)])
def test_only_a_true_callback_stops_a_run(answer, rounds):
    table = {"data": {"train": "builtin:iris"}, "rounds": 3}
    assert phalanx.run(table, callback=lambda row: answer).summary["rounds"] == rounds


@pytest.mark.parametrize("unit", [1, 150, 30_000])
def test_a_network_predicts_numbers_of_any_size(unit):
    features, labels = load_diabetes(return_X_y=True)
    rows = scale(features), labels / labels.mean() * unit
    result = phalanx.train("mlp", [rows] * 3, objective="squared-error", test=rows, rounds=400)
    assert result.summary["final"]["test_mse"] < 0.65 * rows[1].var()


def test_a_setting_that_would_do_nothing_is_refused():
    with pytest.raises(phalanx.InputError, match="dirichlet"):
        Experiment.make({"data": {"alpha": 0.1}})


def test_an_attack_can_be_turned_off_by_name():
    assert Experiment.make({"attack": {"name": "none", "z": 1.0}}).attack is None
