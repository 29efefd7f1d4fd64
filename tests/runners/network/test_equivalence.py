"""A network run gives the simulation's model for the same keys."""

from concurrent.futures import as_completed

import pytest
import torch

import phalanx
from phalanx.experiment.schema import Experiment
from phalanx.methods import Method
from tests.consortium import NAMES, PATIENCE
from tests.problems import classification, weights

SHARES = classification(rows=60, shift=0.5)


def compare(consortium, table, model=None, test=None, **joining):
    table = {"rounds": 12, **table}
    settings = {key: value for key, value in table.items() if key != "model"}
    simulated = phalanx.train(
        table.get("model", "logistic"), SHARES, test=test, eval_every=1000, **settings
    )
    consortium.serve(table)
    for index, name in enumerate(NAMES):
        consortium.join(name, SHARES[index], model=model, test=test and test[index], **joining)
    for member in as_completed([consortium.coordinator, *consortium.parties.values()], PATIENCE):
        member.result()
    result = consortium.result()
    assert weights(simulated).abs().max() > 1e-4
    torch.testing.assert_close(result.model.state_dict(), simulated.model.state_dict())
    for party in consortium.parties.values():
        assert torch.equal(weights(party.result(PATIENCE)), weights(result))
    return result, simulated


@pytest.mark.parametrize("name", [n for n in sorted(Method.members()) if "btard" not in n])
def test_every_method(consortium, name):
    table = {"method": {"name": name}, "objective": {"l2": 0.01}, "rounds": 6}
    if Method.members()[name].asynchronous:
        table["method"]["cohort"] = len(NAMES)  # so that the order of arrival cannot matter
    serverless = Experiment.make(table).topology is not None
    result, simulated = compare(consortium, table, listen="127.0.0.1:0" if serverless else None)
    traffic = "bytes_between" if serverless else "bytes_up"
    for column in ("loss", "grad_norm", "sample_gradients", traffic):
        assert result.history[-1].get(column) == pytest.approx(simulated.history[-1].get(column))


def test_compressed_messages_and_federated_metrics(consortium):
    table = {"method": {"p": 0.2}, "compressor": {"name": "rand-k", "fraction": 0.3}}
    result, simulated = compare(consortium, table, test=SHARES[::-1])
    ours, theirs = result.history[-1], simulated.history[-1]
    for column in ("bytes_up", "bytes_down", "test_accuracy"):
        assert ours[column] == theirs[column]
    assert ours["test_auroc"] == pytest.approx(theirs["test_auroc"], abs=0.01)


def test_an_objectives_own_test_metrics(consortium):
    result, simulated = compare(consortium, {"objective": "adversarial"}, test=SHARES[::-1])
    ours, theirs = (run.history[-1]["test_adversarial_accuracy"] for run in (result, simulated))
    assert ours == pytest.approx(theirs)


def test_secure_aggregation(consortium):
    table = {"method": {"name": "sgd"}, "privacy": {"secure_aggregation": True}, "rounds": 3}
    compare(consortium, table, require_secure_aggregation=True)


def test_custom_model_with_buffers(consortium):
    torch.manual_seed(0)
    layers = torch.nn.Linear(6, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1)
    model = torch.nn.Sequential(*layers).double()
    result, _ = compare(consortium, {"model": model, "method": {"lr": 0.1}}, model=model)
    assert result.model[1].num_batches_tracked == 12
