"""Cells of the full product of settings give the simulation's model over a network too."""

import re
from concurrent.futures import as_completed

import pytest
import torch

import phalanx
from phalanx.methods import Method
from tests.combinations import CROSSINGS, METHODS, crossings, experiment
from tests.consortium import NAMES, PATIENCE
from tests.problems import classification, weights

SHARES = classification(rows=60, features=30)
AXES = ("objective", "aggregator", "compressor", "privacy")
# Every third method by default, and all of them once the sample is enlarged.
SAMPLED = [name for name in METHODS if name != "btard-sgd"][:: 3 if CROSSINGS <= 2 else 1]


@pytest.mark.parametrize("method", SAMPLED)
def test_a_cell_trains_or_is_refused_as_in_simulation(consortium, method):
    chosen = next(crossings(method, AXES))
    table = experiment(method, **chosen)
    del table["data"]["train"], table["data"]["split"]
    tolerated = table.pop("parties").get("byzantine")
    if Method.members()[method].asynchronous:
        table["method"]["cohort"] = len(NAMES)  # so that the order of arrival cannot matter
    served = table | ({"parties": {"byzantine": tolerated}} if tolerated else {})
    try:
        simulated = phalanx.train("logistic", SHARES, byzantine=tolerated, **table)
    except phalanx.InputError as refusal:
        with pytest.raises(phalanx.InputError, match=re.escape(str(refusal))):
            consortium.serve(served)
        return
    consortium.serve(served)
    consortium.join_all(SHARES, listen="127.0.0.1:0" if "topology" in simulated.settings else None)
    for member in as_completed([consortium.coordinator, *consortium.parties.values()], PATIENCE):
        member.result()
    result = consortium.result()
    if "epsilon" in simulated.summary["final"]:
        assert result.summary["final"]["epsilon"] == simulated.summary["final"]["epsilon"]
    else:
        torch.testing.assert_close(weights(result), weights(simulated))
