import bz2
import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.datasets import dump_svmlight_file

from phalanx import InputError
from phalanx.core.random import Key
from phalanx.data.arrays import from_pair
from phalanx.data.holdings import deal
from phalanx.data.read import read
from phalanx.data.settings import DataSettings
from phalanx.data.split import deal_by_label, deal_evenly, hold_out
from tests.data.sheets import encoded, set_up, write

LIBSVM = "+1 1:0.5 3:-2\n-1\n-1 2:1e-1\n"
MEANT = [[0.5, 0, -2, 1], [0, 0, 0, 0], [0, 0.1, 0, 0]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows", LIBSVM),
        ("rows.t", LIBSVM.replace("\n", " \r\n")),
        ("rows.txt", "\ufeff# made by hand\n\n" + LIBSVM.replace(" ", "\t")),
        ("rows.data", LIBSVM.replace("+1", "1.0 qid:4").rstrip()),
        ("rows.bz2", bz2.compress(LIBSVM.encode())),
    ],
    ids=lambda value: str(value)[:9],
)
def test_libsvm_under_any_name(tmp_path, name, content):
    assert encoded(write(tmp_path / name, content)).tolist() == MEANT


def test_the_format_key_overrides_the_name(tmp_path):
    assert encoded(write(tmp_path / "rows.csv", LIBSVM), format="libsvm").tolist() == MEANT
    with pytest.raises(InputError, match=r"data\.label is for tables"):
        encoded(write(tmp_path / "rows", LIBSVM), label=0)


@pytest.mark.parametrize("zero_based", [True, False])
def test_libsvm_sites_agree_on_base_and_width(tmp_path, zero_based):
    """The first site never uses the first feature, and only the test file uses the last."""
    blocks = np.array(
        [[[0, 1, 2, 0], [0, 3, 0, 0]], [[4, 0, 0, 0], [0, 5, 0, 0]], [[0, 0, 0, 6]] * 2]
    )
    paths = [str(tmp_path / name) for name in "abc"]
    for block, path in zip(blocks, paths, strict=True):
        dump_svmlight_file(block, [0, 1], path, zero_based=zero_based)
    holdings, schema = set_up(paths[:2], test=paths[2])
    found = [source.encode(schema).toarray() for source in (*holdings.train, *holdings.test)]
    np.testing.assert_array_equal(found, blocks)


def test_a_declared_width_and_base(tmp_path):
    path = write(tmp_path / "rows", LIBSVM)
    assert encoded(path, features=5, index_base=0)[0].tolist() == [0, 0.5, 0, -2, 0, 1]
    with pytest.raises(InputError, match=r"rows uses the index 3.*data\.features"):
        encoded(path, features=2)


@pytest.mark.parametrize("scale", ["none", "unit-rows", "standard"])
def test_sparse_rows_stay_sparse(tmp_path, scale):
    holdings, schema = set_up(write(tmp_path / "rows", "1 1:3 50000:4\n0 2:1\n" * 9), scale=scale)
    found = holdings.train[0].encode(schema)
    assert (sparse.issparse(found), found.nnz, found.shape) == (True, 27, (18, 50000))
    first = {"none": [3, 4], "unit-rows": [0.6, 0.8], "standard": [2**0.5] * 2}[scale]
    np.testing.assert_allclose(found.data[:2], first)


@pytest.mark.parametrize("line", ["1 3:1 2:1", "1 2:x", "1 2:nan", "yes 1:1", "1 2", "1 -1:1"])
def test_a_bad_libsvm_line_is_named(tmp_path, line):
    with pytest.raises(InputError, match="rows, line 4: expected"):
        encoded(write(tmp_path / "rows", f"{LIBSVM}{line}\n{LIBSVM}"))


def test_an_absurd_libsvm_index_is_refused(tmp_path):
    with pytest.raises(InputError, match="features"):
        encoded(write(tmp_path / "rows", LIBSVM + "1 2000000000:1\n"), scale="standard")


def test_a9a_and_its_narrower_test_file(public_data):
    assert read(public_data("libsvm/a9a.t.bz2"), DataSettings()).features.shape == (16281, 123)
    _, schema = set_up(public_data("libsvm/a9a.t.bz2"), features=123)
    assert (schema.shape, schema.index_base, schema.classes) == ((123,), 1, (-1, 1))


def idx(array):
    sizes = b"".join(size.to_bytes(4) for size in array.shape)
    return bytes([0, 0, 8, array.ndim]) + sizes + array.astype(np.uint8).tobytes()


def test_idx_images_and_their_labels(tmp_path):
    images, labels = np.arange(24).reshape(2, 3, 4) * 10, np.array([7, 1])
    path = write(tmp_path / "t-images-idx3-ubyte.gz", gzip.compress(idx(images)))
    with pytest.raises(InputError, match=r"t-labels-idx1-ubyte\.gz"):
        read(path, DataSettings())
    beside = write(tmp_path / "t-labels-idx1-ubyte.gz", gzip.compress(idx(labels)))
    source = read(path, DataSettings())
    np.testing.assert_allclose(source.features, images[:, None] / 255, rtol=1e-6)
    assert source.labels.tolist() == [7, 1]
    with pytest.raises(InputError, match="name the images file"):
        read(beside, DataSettings())
    for damaged in (idx(images)[:-1], b"\0\0\x08\x03" + b"\xff" * 12, b"", idx(images[:1])):
        with pytest.raises(InputError, match="t-images"):
            read(write(tmp_path / "t-images-idx3-ubyte.gz", gzip.compress(damaged)), DataSettings())


def test_mnist(public_data):
    source = read(public_data("mnist/t10k-images-idx3-ubyte.gz"), DataSettings())
    assert source.features.shape == (10000, 1, 28, 28)
    assert source.labels[:5].tolist() == [7, 2, 1, 0, 4]


def test_npz(tmp_path):
    path = str(tmp_path / "rows.npz")
    np.savez(path, X=np.eye(2), y=[[0], [1]])
    assert encoded(path).tolist() == [[1, 0, 0], [0, 1, 1]]
    for arrays, message in [
        ({"a": np.eye(2)}, "holds the arrays a"),
        ({"x": np.eye(2), "y": np.array([0, {}], object)}, "not a readable"),
        ({"x": np.eye(2), "y": [0, 1, 1]}, "2 rows but 3 labels"),
        ({"x": [[0.0], [np.nan]], "y": [0, 1]}, "row 2 has a NaN"),
    ]:
        np.savez(path, **arrays)
        with pytest.raises(InputError, match=message):
            read(path, DataSettings())


@pytest.mark.parametrize("alpha", [1e-300, 0.01, 1, 1e6])
def test_a_dirichlet_split_leaves_no_party_empty(alpha):
    source = from_pair(np.arange(100.0)[:, None], np.arange(100) % 3, "rows")
    declared = DataSettings(split="dirichlet", alpha=alpha)
    for seed in range(10):
        holdings = deal(source, [], declared, 20, 20, Key.from_seed(seed))
        assert holdings.counts.min() >= 1
        assert sorted(holdings.train[0].features[:, 0]) == list(range(100))


@pytest.mark.parametrize("alpha", [0.2, 5])
def test_dirichlet_shares_have_the_distributions_variance(alpha):
    labels, parties = np.repeat(np.arange(300), 1000), 4
    owners = deal_by_label(labels, parties, alpha, np.random.default_rng(0))
    shares = np.bincount(labels * parties + owners, minlength=1200) / 1000
    assert shares.var() == pytest.approx((3 / 16) / (parties * alpha + 1), rel=0.15)


@given(st.integers(1, 300), st.integers(1, 9), st.floats(0.05, 0.95))
def test_even_shares_and_stratified_test_rows(rows, kinds, fraction):
    rng = np.random.default_rng(rows)
    assert np.ptp(np.bincount(deal_evenly(rows, kinds, rng), minlength=kinds)) <= 1
    labels = rng.integers(kinds, size=rows)
    tested = np.bincount(labels, hold_out(labels, fraction, rng))
    assert np.abs(tested - fraction * np.bincount(labels)).max() <= 1


def test_attackers_reuse_shares_and_too_few_rows_are_refused():
    source = from_pair(np.eye(8), np.arange(8) % 2, "rows")
    holdings = deal(source, [], DataSettings(), 6, 4, Key.from_seed(0))
    assert holdings.starts.tolist() == [0, 2, 4, 6, 0, 2]
    with pytest.raises(InputError, match="too few for 9"):
        deal(source, [], DataSettings(), 9, 9, Key.from_seed(0))
    with pytest.raises(InputError, match="leaves one side"):
        deal(source, [], DataSettings(test_fraction=0.01), 2, 2, Key.from_seed(0))
