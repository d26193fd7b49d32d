"""Subsets have the rows that indices, a range or a file name, and share their parent's store."""

import gc
import re

import numpy as np
import pytest

import oocgbm
from oocgbm import InputError
from oocgbm.datasets import row_choice
from oocgbm.datasets.subset import restricted as restricted_by
from oocgbm.params import Params

ROWS = 300
NUMBERS = np.arange(ROWS, dtype=float)
X = np.random.default_rng(0).normal(size=(ROWS, 3))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Each row's label is its number, and its weight the remainder of that by 3."""
    folder = tmp_path_factory.mktemp("subset")
    np.savetxt(folder / "table.csv", np.c_[NUMBERS, NUMBERS % 3, X], "%g", ",", header="y,w,a,b,c", comments="")
    oocgbm.build_store(folder / "table.csv", folder / "store.zarr", {"label": "y", "weight": "w", "verbosity": -1})
    return folder / "store.zarr"


def restricted(data, text, name="rows", **others):
    return restricted_by(data, str(text), Params.parse({name: text, **others}))


@pytest.mark.parametrize(
    "indices",
    [[7, 2, 299], [4, 5, 6], np.array([0, 200], np.uint8), NUMBERS % 7 == 1, range(250, 10, -9), slice(-20, None, 3)],
    ids=["list", "run", "uint8", "mask", "range", "slice"],
)
def test_a_subset_speaks_of_its_own_rows(store, indices):
    subset, expected = oocgbm.Dataset(store).subset(indices), np.sort(NUMBERS[indices])
    assert (subset.num_data(), subset.num_feature()) == (len(expected), oocgbm.Dataset(store).num_feature())
    np.testing.assert_array_equal(subset.get_label(), expected)
    np.testing.assert_array_equal(subset.get_weight(), expected % 3)
    np.testing.assert_array_equal(subset.subset(slice(1, None, 2)).get_label(), expected[1::2])


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([], "selects no rows"),
        (np.zeros(ROWS, bool), "selects no rows"),
        (slice(400, None), "selects no rows"),
        ([3, 300], "names row 300, but the rows are 0 to 299"),
        ([-1, 3], "names row -1"),
        (range(301), "names row 300"),
        ([5, 3, 5], "names row 5 more than once"),
        ([True, False], "a mask of 2 values, but the data has 300 rows"),
        ([0.5], "must be whole row numbers"),
        ([[1, 2]], "must be whole row numbers"),
    ],
)
def test_bad_indices_are_refused(store, indices, message):
    with pytest.raises(InputError, match=message):
        oocgbm.Dataset(store).construct().subset(indices)


def test_a_subset_follows_its_parents_labels_until_it_has_its_own(store):
    parent = oocgbm.Dataset(store)
    subset = parent.subset([10, 12, 20])
    inner = subset.subset([1, 2])
    parent.set_label(-NUMBERS)
    assert inner.get_label().tolist() == [-12, -20]
    subset.set_label([1, 2, 3]).set_weight(None)
    assert (inner.get_label().tolist(), inner.get_weight()) == ([2, 3], None)
    assert inner._column_reader("label")(12, 21)[[0, -1]].tolist() == [2, 3]
    np.testing.assert_array_equal(parent.get_label(), -NUMBERS)
    np.testing.assert_array_equal(parent.get_weight(), NUMBERS % 3)
    with pytest.raises(InputError, match="label has 300 values, but the data has 3 rows"):
        subset.set_label(NUMBERS)
    with pytest.raises(InputError, match="label has 1 values, but the data has 2 rows"):
        oocgbm.Dataset(store).subset([1, 2]).set_label([0]).construct().num_data()


def test_subsets_wait_for_the_binning_parameters_then_share_one_store_and_keep_it(tmp_path):
    indices = np.array([1, 5, 9])
    parent = oocgbm.Dataset(X, NUMBERS, params={"scratch_dir": tmp_path, "verbosity": -1})
    first, second = parent.subset(indices), parent.subset(range(100))
    indices[0] = 2
    del parent
    store = first._open(Params.parse({"max_bin": 7}))
    assert store.features.num_bins.max() == 7
    assert second._open(Params.parse(), store) is store
    del second
    gc.collect()
    assert first.get_label().tolist() == [1, 5, 9]
    del first
    gc.collect()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "expected"),
    [("5:8", [5, 6, 7]), (":2", [0, 1]), ("298:", [298, 299]), ("y==17", [17]), ("weight == 2", range(2, ROWS, 3))],
)
def test_text_names_rows(store, text, expected):
    assert restricted(oocgbm.Dataset(store), text).get_label().tolist() == list(expected)


def test_text_counts_the_rows_of_a_subset_and_keeps_them_when_labels_change(store):
    parent = oocgbm.Dataset(store)
    subset = parent.subset(range(100, 108))
    assert restricted(subset, "1:3").get_label().tolist() == [101, 102]
    chosen = restricted(subset, "weight==0")
    parent.set_weight(np.ones(ROWS))
    assert chosen.get_label().tolist() == [102, 105]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("5:5", "selects no rows"),
        ("9:5", "selects no rows"),
        ("0:301", "names row 300, but the rows are 0 to 299"),
        ("300:", "names row 300"),
        ("-5:", "names row -5"),
        ("0:-5", "names row -5"),
        ("0-5", "no such file; expected a range"),
        ("label==0.5", "selects no rows"),
        ("label==one", "selects no rows"),
        ("a==1", "'a' is a feature, which is binned"),
        ("split==1", "'split' is not a column of the data; rows can be chosen by label, weight, y"),
    ],
)
def test_bad_text_is_refused(store, text, message):
    with pytest.raises(InputError, match=f"valid_rows={re.escape(text)}.*{message}"):
        restricted(oocgbm.Dataset(store), text, "valid_rows")


@pytest.mark.parametrize("count", [3, 200], ids=["kept as a list", "kept as a bitmap"])
def test_a_file_names_rows_in_any_order(store, tmp_path, monkeypatch, count):
    monkeypatch.setattr(row_choice, "_READ_BYTES", 40)
    numbers, path, data = np.random.default_rng(1).permutation(ROWS)[:count], tmp_path / "rows", oocgbm.Dataset(store)
    for layout in ("%d", "%.18e"):
        np.savetxt(path, numbers, layout, newline="\r\n", footer=" ", comments="", encoding="utf-8-sig")
        assert restricted(data, path).get_label().tolist() == sorted(numbers)
    for last, message in [
        (numbers[0], f"names row {numbers[0]} more than once"),
        (numbers[-1], f"names row {numbers[-1]} more than once"),
        (300, f"line {count + 1}: '300' is not a row number from 0 to 299"),
        ("1,2", f"line {count + 1}: '1,2' is not a row number"),
    ]:
        path.write_text("\n".join(map(str, [*numbers, last])))
        with pytest.raises(InputError, match=message):
            restricted(data, path)
    path.write_text("\n")
    with pytest.raises(InputError, match="selects no rows"):
        restricted(data, path)
