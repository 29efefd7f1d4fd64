"""`phalanx.aggregate` on everything that callers hold, and on what they get wrong."""

import io
import tracemalloc
from collections import OrderedDict

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import phalanx
from phalanx import InputError
from phalanx.aggregators import Aggregator, TrimmedMean

ROWS = np.random.default_rng(0).integers(-50, 50, (5, 6)).astype(float)
MEDIAN = np.median(ROWS, axis=0)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("inputs", "kind", "dtype"),
    [
        (ROWS, np.ndarray, np.float64),
        (ROWS.astype(np.float16), np.ndarray, np.float16),
        (ROWS.astype(int), np.ndarray, np.float64),
        (ROWS.astype(">f4"), np.ndarray, np.float32),
        (np.asfortranarray(ROWS), np.ndarray, np.float64),
        (read_only(ROWS), np.ndarray, np.float64),
        (ROWS[::-1], np.ndarray, np.float64),
        (list(ROWS), np.ndarray, np.float64),
        (ROWS.tolist(), list, None),
        (torch.tensor(ROWS).float(), torch.Tensor, torch.float32),
        (torch.tensor(ROWS).bfloat16(), torch.Tensor, torch.bfloat16),
        (torch.tensor(ROWS, requires_grad=True), torch.Tensor, torch.float64),
        (torch.tensor(ROWS.T.copy()).T, torch.Tensor, torch.float64),
        (tuple(torch.tensor(ROWS)), torch.Tensor, torch.float64),
    ],
)
def test_the_result_is_of_the_kind_given(inputs, kind, dtype):
    result = phalanx.aggregate(inputs, "median")
    assert type(result) is kind
    assert getattr(result, "dtype", None) == dtype
    assert torch.as_tensor(result).tolist() == MEDIAN.tolist()


def test_shapes_and_layers_are_kept():
    assert_allclose(phalanx.aggregate(ROWS.reshape(5, 2, 3), "median"), MEDIAN.reshape(2, 3))
    layers = phalanx.aggregate([[row[:4].reshape(2, 2), row[4:]] for row in ROWS], "median")
    assert [layer.tolist() for layer in layers] == [
        MEDIAN[:4].reshape(2, 2).tolist(),
        MEDIAN[4:].tolist(),
    ]
    assert phalanx.aggregate([3.0, 1.5, 2.0], "median") == 2


def trained_states(count=5):
    states = []
    with torch.random.fork_rng():
        for party in range(count):
            torch.manual_seed(party)
            model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
            for _ in range(party + 1):
                model(torch.randn(8, 3))
            states.append(model.state_dict())
    return model, states


def test_state_dicts_are_one_vector_and_buffers_get_the_median():
    model, states = trained_states()
    states[4]["1.running_var"].fill_(-1e30)
    states[4]["1.num_batches_tracked"].fill_(-(10**18))
    result = phalanx.aggregate(states, "krum", byzantine=1)
    assert type(result) is OrderedDict
    model.load_state_dict(result)
    weights = ("0.weight", "0.bias")
    assert any(all(torch.equal(result[key], state[key]) for key in weights) for state in states)
    variances = torch.stack([state["1.running_var"] for state in states])
    assert torch.equal(result["1.running_var"], variances.median(dim=0).values)
    assert result["1.num_batches_tracked"].dtype == torch.int64
    assert result["1.num_batches_tracked"] == 2


def test_the_mean_averages_buffers_and_other_buffers_can_be_named():
    states = [{"w": row[:2], "scale": row[2:4], "running_mean": row[4:]} for row in ROWS]
    assert_allclose(phalanx.aggregate(states, "mean")["running_mean"], ROWS[:, 4:].mean(axis=0))
    assert_allclose(phalanx.aggregate(states, "caf", buffers=["scale"])["scale"], MEDIAN[2:4])


def test_a_rejected_model_has_no_say_in_the_buffers():
    states = [{"w": np.array([w]), "steps": np.array(s)} for w, s in [(np.nan, 0), (1.0, 5)]]
    assert phalanx.aggregate([*states, {"w": np.ones(1), "steps": np.array(7)}])["steps"] == 5


@pytest.mark.parametrize("inputs", [torch.tensor(ROWS), list(torch.tensor(ROWS))])
def test_a_result_can_be_saved_and_loaded_safely(inputs):
    file = io.BytesIO()
    torch.save(phalanx.aggregate(inputs, "median"), file)
    file.seek(0)
    assert_allclose(torch.load(file, weights_only=True), MEDIAN)


class First(Aggregator):
    def aggregate(self, vectors, byzantine):
        assert vectors.isfinite().all()
        return vectors[0]


@pytest.mark.parametrize("rule", ["krum", First()])
def test_a_result_shares_no_memory_with_the_inputs(rule):
    assert not np.shares_memory(phalanx.aggregate(ROWS, rule), ROWS)


def test_a_rule_of_ones_own_sees_screened_rows():
    assert phalanx.aggregate([[np.nan], [2], [3]], First()) == [2]


def test_a_rule_is_an_object_a_name_or_a_table():
    expected = phalanx.aggregate(ROWS, "trimmed-mean", pre=["nnm"])
    assert not np.allclose(expected, phalanx.aggregate(ROWS, "trimmed-mean"))
    assert_allclose(phalanx.aggregate(ROWS, TrimmedMean(), pre="nnm"), expected)
    assert_allclose(phalanx.aggregate(ROWS, {"name": "trimmed-mean", "pre": ["nnm"]}), expected)


def test_centered_clipping_continues_from_the_last_result():
    step = {"name": "centered-clipping", "radius": 2, "iterations": 1}
    twice = phalanx.aggregate(ROWS, step, previous=phalanx.aggregate(ROWS, step))
    assert_allclose(twice, phalanx.aggregate(ROWS, step, iterations=2))


@pytest.mark.parametrize("pre", [[], ["arc", "bucketing", "nnm"], ["nnm", "nnm"]])
@pytest.mark.parametrize("as_list", [False, True])
def test_extra_memory_is_at_most_one_copy(pre, as_list):
    rows = np.random.default_rng(0).standard_normal((30, 20_000), np.float32)
    rows[3] = np.nan
    inputs = list(rows) if as_list else rows
    for name in Aggregator.members():
        if name == "monna" and "bucketing" in pre:
            continue
        phalanx.aggregate(inputs, name, byzantine=2, pre=pre)
        tracemalloc.start()
        phalanx.aggregate(inputs, name, byzantine=2, pre=pre)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        # Besides the copy, there are the result and the vectors that lead up to it.
        copies = bool(as_list or pre or name == "mean")
        assert peak <= copies * rows.nbytes + 5 * rows[0].nbytes, name


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([], "no vectors"),
        (np.zeros(3), r"shape \[n, d\], not \[3\]"),
        (np.zeros((3, 0)), r"not \[3, 0\]"),
        ({"w": ROWS}, "not dict"),
        (None, "not NoneType"),
        ([[1, 2], [1, 2], [1]], r"differ in length: input 2 has shape \[1\]"),
        ([{"w": ROWS}, {"w": ROWS.T}], "entry 'w' of input 1 has shape"),
        ([{"w": ROWS}, {"v": ROWS}], "input 1 has the entry 'v', but input 0 does not"),
        ([ROWS[0].astype(np.float16), ROWS[1]], "differ in type"),
        ([["a"], ["b"]], "input 0 is not a dense array of real numbers"),
        (ROWS * 1j, "real numbers"),
        (np.ma.masked_less(ROWS, 0), "not a dense array"),
        (torch.eye(3).to_sparse(), "not a dense array"),
        ([torch.nn.ReLU()], "pass its state_dict"),
        ([{"steps": np.array(1)}], "no floating-point weights"),
        ([[np.nan], [1], [np.inf], [1], [1]], "2 of 5 inputs .* position 0, but byzantine = 1"),
        ([{"w": 1.0, "running_var": np.nan}], "NaN in more inputs"),
    ],
)
def test_bad_inputs_are_refused_with_the_cause(inputs, message):
    with pytest.raises(InputError, match=message):
        phalanx.aggregate(inputs)


@pytest.mark.parametrize(
    ("count", "settings", "message"),
    [
        (4, {"rule": "krum", "byzantine": 1}, "at least 5 parties .* 4 tolerate at most 0"),
        (2, {"rule": "krum"}, "use more parties"),
        (5, {"rule": "krum", "bucket_size": 2}, "buckets of 2 give 3; set .*bucket_size to 1"),
        (5, {"rule": "krum", "pre": ["bucketing"]}, "drop bucketing"),
        (6, {"rule": "bulyan", "byzantine": 1}, "at least 7"),
        (4, {"rule": "median", "byzantine": 2}, "at least 5"),
        (4, {"rule": "mean", "byzantine": 4}, "leaves no honest input"),
        (100, {"rule": "mda", "byzantine": 30}, "too many to finish; it tolerates at most 20"),
        (100, {"rule": "smea"}, "too many to finish"),
        (5, {"rule": "multi-krum", "keep": 5}, "would average in an attacker"),
        (5, {"rule": "monna", "trusted": 5}, "the parties are 0 to 4"),
        (9, {"rule": "monna", "bucket_size": 2}, "hides the trusted"),
        (5, {"byzantine": 0.2}, "a count of parties"),
        (5, {"byzantine": -1}, "a count of parties"),
        (5, {"byzantine": True}, "a count of parties"),
        (5, {"rule": "medain"}, "did you mean 'median'"),
        (5, {"pre": ["nmm"]}, "did you mean 'nnm'"),
        (5, {"pre": ["clipping"]}, "radius is required"),
        (9, {"pre": ["bucketing", "bucketing"]}, "twice"),
        (9, {"pre": ["bucketing"], "bucket_size": 1}, "bucket_size is 1"),
        (5, {"rule": "median", "radius": 1}, "unknown key aggregator.radius"),
        (5, {"rule": "centered-clipping", "radius": 0}, "greater than 0"),
        (5, {"previous": np.zeros(2)}, "no use for previous"),
        (5, {"rule": "centered-clipping", "previous": np.zeros(3)}, "2 finite weights"),
        (5, {"rule": "centered-clipping", "previous": [np.nan, 0]}, "2 finite weights"),
        (5, {"buffers": ["scale"]}, "buffers names 'scale'"),
    ],
)
def test_bad_settings_are_refused_with_the_cause(count, settings, message):
    with pytest.raises(InputError, match=message):
        phalanx.aggregate(np.zeros((count, 2)), **settings)
