import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.preprocessing import StandardScaler

import phalanx
from phalanx import InputError
from phalanx.data.arrays import from_pair
from phalanx.data.claims import pooled_moments
from phalanx.data.read import read
from phalanx.data.schema import Summary, agree, declared_schema, undeclared
from phalanx.data.settings import DataSettings
from tests.data.sheets import HEADER, changed, encoded, patients, set_up, text, write

STANDARD = DataSettings(scale="standard")
DECLARED = {
    "label": "outcome",
    "classes": ["no", "yes"],
    "positive": "yes",
    "numeric": {"age": [50, 20], "dose": [1500, 1000]},
    "categorical": {"ward": ["west", "East", "north"]},
}


def files(folder, *contents):
    return [write(folder / f"site{index}.csv", content) for index, content in enumerate(contents)]


def sites(count=4):
    return [patients(seed=seed) for seed in range(count)]


def summaries(blocks, declared=STANDARD):
    sources = [from_pair(block, np.arange(block.shape[0]) % 2, "rows") for block in blocks]
    return [source.summary(declared, "classes") for source in sources]


@pytest.mark.parametrize("byzantine", [0, 1])
def test_honest_summaries_give_the_pooled_scaling(byzantine):
    rng = np.random.default_rng(0)
    offsets, spreads = np.array([0, 1e9, -5, 0.1]), np.array([1, 1e-3, 100, 0])
    blocks = [offsets + spreads * rng.normal(size=(rows, 4)) for rows in (30, 50, 40, 70)]
    schema = agree(summaries(blocks), [], STANDARD, "classes", byzantine)
    truth = StandardScaler().fit(np.vstack(blocks) - offsets)
    np.testing.assert_allclose(schema.centre, truth.mean_ + offsets, rtol=1e-12)
    np.testing.assert_allclose(schema.deviation, truth.scale_, rtol=1e-4)
    assert (schema.centre[3], schema.deviation[3]) == (0.1, 1.0)


def test_sparse_rows_are_scaled_by_their_root_mean_square_and_stay_sparse():
    block = sparse.random_array((40, 6), density=0.3, rng=0).tocsr()
    schema = agree(summaries([block[:15], block[15:]]), [], STANDARD, "classes")
    found = from_pair(block, np.zeros(40), "rows").encode(schema)
    assert found.nnz == block.nnz
    np.testing.assert_allclose((found.toarray() ** 2).mean(axis=0), 1)


@given(st.floats(1, 1e12), st.floats(-1e100, 1e100), st.floats(0, 1e100))
def test_one_liar_of_five_moves_the_scaling_little(count, mean, deviation):
    counts = np.array([100, 120, 90, 110, count])
    means, deviations = np.c_[[50, 51, 49, 50, mean]], np.c_[[10, 11, 9, 10, deviation]]
    centre, scale = pooled_moments(counts, means, deviations, liars=1)
    assert 40 < centre[0] < 60
    assert 7.5 < scale[0] < 20


def test_a_liar_cannot_set_the_width_or_the_classes(tmp_path):
    honest = read(write(tmp_path / "a", "1 1:1 5:1\n-1 2:1\n"), DataSettings())
    told = [honest.summary(DataSettings(), "classes")] * 4
    lie = Summary(rows=10**9, shape=[10**8], lowest_index=0, classes=range(5000))
    schema = agree([lie, *told], [lie], DataSettings(), "classes", byzantine=1)
    assert (schema.shape, schema.classes) == ((6,), (-1, 1))
    schema = agree([lie, *told], [lie], DataSettings(features=5), "classes", byzantine=1)
    assert honest.encode(schema).toarray().tolist() == [[1, 0, 0, 0, 1], [0, 1, 0, 0, 0]]
    for lie in (
        Summary(rows=1, shape=[3, 3]),
        Summary(rows=1, columns=[{"name": "a", "kind": "empty"}]),
    ):
        assert agree([lie, *told], [lie], DataSettings(), "classes", byzantine=1).shape == (5,)


def test_a_liar_cannot_wreck_a_table(tmp_path):
    holdings, truth = set_up(files(tmp_path, *map(text, sites())), byzantine=1)
    told = holdings.summaries(DataSettings(), "classes")["train"]
    junk = [f"junk{index}" for index in range(1000)]
    columns = [
        {"name": "ward", "kind": "categorical", "categories": junk},
        {"name": "age", "kind": "categorical", "categories": junk},
        {"name": "dose", "kind": "numeric", "count": 10**12, "mean": 1e100, "deviation": 0.0},
        *({"name": name, "kind": "numeric", "count": 99} for name in junk),
    ]
    lie = Summary(rows=10**12, classes=junk, columns=columns, label="age", verbatim=True)
    schema = agree([lie, *told], [], DataSettings(), "classes", byzantine=1)
    assert (schema.classes, schema.label, schema.scale) == (("no", "yes"), "outcome", "standard")
    assert schema.shape[0] == truth.shape[0] + 20
    assert schema.columns[0] == truth.columns[0]
    assert 1 < schema.columns[1].deviation / truth.columns[1].deviation < 2
    assert set(truth.columns[2].categories) < set(schema.columns[2].categories)


def test_a_liar_who_alone_describes_a_column_cannot_blow_it_up(tmp_path):
    rare = [[*row[:1], row[1] if i < 3 else "", *row[2:]] for i, row in enumerate(patients())]
    holdings, _ = set_up(files(tmp_path, text(rare), text(rare)))
    told = holdings.summaries(DataSettings(), "classes")["train"]
    tiny = {"name": "dose", "kind": "numeric", "count": 50, "deviation": 1e-90}
    schema = agree([*told, told[0].replace(columns=[tiny])], [], DataSettings(), "classes", 1)
    assert abs(holdings.train[0].encode(schema)).max() == 100


@pytest.mark.parametrize(
    "change",
    [
        {"rows": -1},
        {"rows": "5"},
        {"shape": [2] * 9},
        {"shape": []},
        {"shape": [10**10]},
        {"mean": [0.0, 0.0]},
        {"mean": [0.0], "deviation": [1.0]},
        {"mean": [0.0, 1e200], "deviation": [1.0, 1.0]},
        {"mean": [0.0, float("nan")], "deviation": [1.0, 1.0]},
        {"mean": [0.0, 0.0], "deviation": [-1.0, 1.0]},
        {"classes": ["x" * 2000]},
        {"classes": [10**400]},
        {"classes": [[1]]},
        {"minimum": 0},
        {"shape": [], "columns": [{"name": "a", "kind": "empty"}, {"name": "A", "kind": "empty"}]},
        {"shape": [], "columns": [{"name": "a", "kind": "numeric", "categories": [1] * 1001}]},
    ],
    ids=lambda change: str(change)[:30],
)
def test_a_malformed_summary_is_refused(change):
    with pytest.raises(InputError):
        Summary.make({"rows": 5, "shape": [2], **change})


def test_a_summary_holds_no_rare_name_and_no_lone_number(tmp_path):
    rows = [[*row, "4321.5" if i < 9 else ""] for i, row in enumerate(patients())]
    for row in rows[:9]:
        row[2], row[4] = "secret ward", "secret outcome"
    path = write(tmp_path / "t.csv", text(rows, [*HEADER, "rare"]))
    declared = DataSettings(label="outcome")
    summary = read(path, declared).summary(declared, "classes")
    sent = json.dumps(summary.table())
    assert "secret" not in sent
    assert "4321" not in sent
    assert "Süd wing" in summary.columns[2].categories
    assert Summary.make(json.loads(sent)) == summary


def test_test_rows_do_not_shape_the_encoding(tmp_path):
    odd = changed(changed(patients(), 0, lambda _: "999"), 2, lambda _: "north")
    train, test = files(tmp_path, text(patients()), text(odd))
    holdings, schema = set_up(train, test=test)
    assert schema == set_up(train)[1]
    assert "north" not in str(holdings.summaries(DataSettings(), "classes"))


def test_columns_match_by_name(tmp_path):
    first, second, third = sites(3)
    clean = encoded(files(tmp_path, *map(text, (first, second, third))))
    backwards = text([row[::-1] for row in second], [f" {n.upper()} " for n in HEADER[::-1]])
    extra = text([[1, *row] for row in third], ["bed", *HEADER])
    found = encoded(files(tmp_path, text(first), backwards, extra), byzantine=1)
    np.testing.assert_allclose(found, clean)
    paths = files(tmp_path, text(first), backwards, text(third, None))
    np.testing.assert_allclose(encoded(paths, label="outcome", columns=HEADER), clean)
    with pytest.raises(InputError, match=r"different columns last.*data\.label"):
        encoded(paths[:2])


@pytest.mark.parametrize(
    "spellings",
    [
        [("0", "1"), ("0.0", "1.0"), ("'0'", "'1'"), ("FALSE", "TRUE")],
        [("no", "yes"), ("No", "Yes"), ("no ", " YES"), ("no", "yes")],
    ],
)
def test_labels_match_however_they_are_spelt(tmp_path, spellings):
    clean = encoded(files(tmp_path, *map(text, sites())), test_fraction=0.2)
    respelt = [
        text(changed(rows, 4, dict(zip(("no", "yes"), pair, strict=True)).get))
        for rows, pair in zip(sites(), spellings, strict=True)
    ]
    for settings in ({}, {"positive": spellings[1][1]}):
        found = encoded(files(tmp_path, *respelt), test_fraction=0.2, **settings)
        np.testing.assert_array_equal(found, clean)


def test_declared_classes_may_differ_by_case_alone(tmp_path):
    path = write(tmp_path / "t.csv", text(changed(patients(), 4, {"no": "a", "yes": "A"}.get)))
    labels = encoded(path, classes=["a", "A"])[:, -1]
    assert labels.tolist() == [row[4] == "no" for row in patients()]


@pytest.mark.parametrize("header", [HEADER, None])
def test_a_column_without_values_at_one_site_gets_the_others_mean(tmp_path, header):
    first, second = sites(2)
    second = changed(changed(second, 1, lambda _: ""), 2, lambda _: "?")
    found = encoded(files(tmp_path, text(first, header), text(second, header)))
    assert not found[60:, 1:5].any()
    np.testing.assert_allclose(found[:60, 1:5], encoded(files(tmp_path, text(first)))[:, 1:5])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (text([row[1:] for row in patients()], HEADER[1:]), "has no column 'age'"),
        (text(changed(patients(), 0, lambda _: "old")), "line 2, column 'age'"),
        (text(changed(patients(), 2, len)), "column 'ward' holds numbers"),
        (text(changed(patients(), 4, str.title)).replace("No", "Maybe"), r"line \d+: .*'Maybe'"),
    ],
    ids=["missing column", "text", "numbers", "class"],
)
def test_the_site_that_does_not_fit_is_named(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"site2\.csv.*{message}"):
        encoded(files(tmp_path, *map(text, sites(2)), content), byzantine=1)


@pytest.mark.parametrize("settings", [{}, {"positive": "yes"}])
def test_a_test_label_never_seen_in_training(tmp_path, settings):
    train, test = files(tmp_path, text(patients()), text([*patients(5), [1, 1, "west", 1, "n0"]]))
    with pytest.raises(InputError, match=r"site1\.csv, line 7: the label 'n0'"):
        set_up(train, test=test, **settings)


@pytest.mark.parametrize("key", ["label", "ignore", "group", "party", "categorical"])
def test_a_misspelt_column_is_refused(tmp_path, key):
    with pytest.raises(InputError, match=rf"data\.{key} names.*did you mean 'ward'"):
        set_up(files(tmp_path, text(patients())), **{key: ["wart"] if key[0] == "c" else "wart"})


def test_a_declared_encoding_needs_no_summaries(tmp_path):
    path = write(tmp_path / "t.csv", text([["70", "", "EAST", 1, "yes"], [40, 2500, "x", 0, "no"]]))
    holdings, _ = set_up(path, declared=True, **DECLARED)
    told = holdings.summaries(DataSettings(declared=True), "classes")
    assert told == {"train": [], "test": []}
    found = encoded(path, declared=True, **DECLARED)
    assert found.tolist() == [[1, 0, 0, 1, 0, 1], [-0.5, 1, 0, 0, 0, 0]]


def test_what_is_undeclared_is_named():
    assert undeclared(DataSettings(**DECLARED), "classes") == []
    assert len(undeclared(DataSettings(features=3, scale="standard"), "classes")) == 2
    with pytest.raises(InputError, match=r"data\.classes.*data\.numeric as a table"):
        declared_schema(DataSettings(numeric=["age"]), "classes")


def test_a_party_column_gives_the_model_of_one_file_each(tmp_path):
    shares = dict(zip("abc", sites(3), strict=True))
    rows = [
        [*shares[site][i], site.upper() if i % 2 else site] for i in range(60) for site in "cab"
    ]
    single = write(tmp_path / "all.csv", text(rows, [*HEADER, "site"]))
    results = [
        phalanx.run({"rounds": 20, "data": {"test_fraction": 0.25, **data}})
        for data in (
            {"train": single, "party": "site"},
            {"train": files(tmp_path, *map(text, shares.values()))},
        )
    ]
    assert results[0].settings["parties"]["count"] == 3
    assert results[0].summary["final"] == results[1].summary["final"]
    assert results[0].model.weight.equal(results[1].model.weight)


def test_a_group_stays_on_one_side_even_across_parties(tmp_path):
    tables = [
        text([[f"p{(i + 30 * site) // 3}", *row] for i, row in enumerate(rows)], ["who", *HEADER])
        for site, rows in enumerate(sites(3))
    ]
    holdings, schema = set_up(files(tmp_path, *tables), group="who", test_fraction=0.3)
    train, test = ({g for s in side for g in s.groups} for side in (holdings.train, holdings.test))
    assert (len(train), len(test), train & test) == (28, 12, set())
    assert "who" not in [column.name for column in schema.columns]


def test_one_small_file_keeps_all_its_columns(tmp_path):
    path = write(tmp_path / "t.csv", text(patients(9)))
    features = phalanx.run({"rounds": 1, "data": {"train": path}}).predictor.features
    assert features == ["age", "dose", "ward=east", "ward=Süd wing", "ward=west", "smoker"]


def test_parties_too_small_to_summarise_are_told_what_to_declare(tmp_path):
    paths = files(tmp_path, *(text(patients(6, seed)) for seed in range(3)))
    with pytest.raises(InputError, match=r"column 'outcome'.*data\.classes.*data\.label"):
        set_up(paths)
    with pytest.raises(InputError, match=r"'age', 'dose', 'smoker'.*data\.numeric.*data\.scale"):
        set_up(paths, classes=["no", "yes"])
    _, schema = set_up(paths, classes=["no", "yes"], scale="none", categorical={"ward": ["east"]})
    assert schema.shape == (4,)
    with pytest.raises(InputError, match=r'set data\.scale to "none"'):
        phalanx.train("logistic", [(np.eye(4), [0, 1, 0, 1])] * 3, data={"scale": "standard"})


def test_a_party_with_labels_of_its_own_is_not_taken_for_all_negative(tmp_path):
    *usual, last = sites()
    respelt = changed(last, 4, {"no": "neg", "yes": "pos"}.get)
    paths = files(tmp_path, *map(text, [*usual, respelt]))
    with pytest.raises(InputError, match=r"site\d\.csv has none of the other parties' labels"):
        encoded(paths, positive="yes")
    np.testing.assert_array_equal(
        encoded(paths, positive=["yes", "pos"]), encoded(files(tmp_path, *map(text, sites())))
    )


def test_a_party_without_positives_is_welcome(tmp_path):
    *usual, last = sites()
    paths = files(tmp_path, *map(text, [*usual, changed(last, 4, lambda _: "no")]))
    assert not encoded(paths, positive="yes")[1 - len(last) :, -1].any()


def test_a_declared_encoding_cannot_miss_a_misspelt_positive():
    with pytest.raises(InputError, match=r"data\.classes"):
        declared_schema(DataSettings(features=3, positive="ys"), "classes")
    with pytest.raises(InputError, match="must name some"):
        declared_schema(DataSettings(features=3, positive="ys", classes=["no", "yes"]), "classes")
