"""What an append writes when old rows get new bin numbers, and that many such appends do not pile up files."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import oocgbm
from binning_reference import assert_same_store, expected_bins, stored_bins
from command_line import contents
from oocgbm.datasets.stores import with_bins_of
from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm_storage import Store
from oocgbm_storage.parts import SparseEntry


def append(source, store, how=True, **params):
    oocgbm.build_store(source, store.path, {"append": how, "verbosity": -1, **params})
    return Store.open(store.path)


def first_arrays(store):
    return store.manifest.row_segments[0].bin_arrays()


def test_only_the_dense_features_whose_stored_bins_change_are_written(binned):
    rng = np.random.default_rng(1)
    values = np.column_stack([rng.integers(0, 3, (900, 600)), rng.integers(0, 2, (900, 600)), rng.random((900, 4))])
    values[600:700, [20, 700, 1201]] = [-1, 2, np.nan]
    values[700:750, 20] = 3
    store = binned(values[:600], chunk_rows=256, chunk_features=100)
    before = {path: content for path, content in contents(store.path).items() if "bins-" in str(path)}
    bits, grown = store.features.bits, append(values[600:], store)
    assert before.items() <= contents(store.path).items()
    assert (grown.features.bits[[20, 700]].tolist(), bits[[20, 700]].tolist()) == ([4, 2], [2, 1])
    added = [array for array in first_arrays(grown) if array not in first_arrays(store)]
    assert [grown.listed_features(0, array).tolist() for array in added] == [[20], [20]]
    assert (sum(array.nbytes for array in added), grown.verify()) == (600 // 2, [])
    np.testing.assert_array_equal(stored_bins(grown), expected_bins(grown.features, values))


def test_the_arrays_of_earlier_renumberings_are_taken_into_later_ones(binned):
    values = np.random.default_rng(0).integers(0, 2, (100 + 7 * 10, 200)).astype(float)
    store = binned(values[:100])
    for feature, start in enumerate(range(100, len(values), 10)):
        values[start : start + 10, feature] = -1
        store = append(values[start : start + 10], store)
    # Features 0 to 4 gathered in one array, which was then too large to go with feature 5, or with 5 and 6.
    assert [array.layout.features for array in first_arrays(store)] == [200, 5, 2]
    np.testing.assert_array_equal(stored_bins(store), expected_bins(store.features, values))


@pytest.mark.parametrize(("new_value", "is_written"), [(-1, True), (7, False)])
def test_entries_are_written_again_only_if_their_bins_change(binned, new_value, is_written):
    X = scipy.sparse.random(3000, 50, 0.01, "lil", rng=0, data_rvs=np.ones)
    X[2000:2010, 3] = new_value
    store = binned(X[:2000].tocsr())
    grown = append(X[2000:].tocsr(), store)
    assert [type(array) for array in first_arrays(grown)] == [SparseEntry]
    assert (first_arrays(grown) != first_arrays(store), grown.features.omitted_bin[3]) == (is_written, is_written)
    assert (grown.nbytes, grown.verify()) == (4 * X.nnz, [])
    np.testing.assert_array_equal(stored_bins(grown), expected_bins(grown.features, X.toarray()))


def test_many_small_segments_are_merged_with_all_their_columns(binned, tmp_path):
    rows = np.arange(12 * 20)
    table = pd.DataFrame(
        {"y": np.where(rows % 31, rows, np.nan), "id": rows.astype(str), "q": rows // 4, "w": rows + 1}
    )
    table = table.assign(x=np.where(rows < 220, rows % 2, -1), z=rows % 3)
    roles = {"label": "y", "id_column": "id", "group": "q", "weight": "w", "missing_label": "skip"}
    for number in range(12):
        table[20 * number : 20 * number + 20].to_parquet(tmp_path / f"{number}.parquet")
    store = binned(tmp_path / "0.parquet", **roles)
    for number in range(1, 12):
        assert store.row_segments == number
        store = append(tmp_path / f"{number}.parquet", store)
    assert (store.row_segments, store.verify()) == (2, [])
    assert_same_store(store, binned(table, reference=store.path, missing_label="skip"))
    assert store.read_kept("id").to_pylist() == table["id"][table["y"].notna()].tolist()
    np.testing.assert_array_equal(store.read_skipped(0, len(rows)), table["y"].isna())
    for number in (0, 5):
        table[20 * number : 20 * number + 30].to_parquet(tmp_path / f"{number}.parquet")
        with pytest.raises(InputError, match="has been rewritten"):
            append(tmp_path / f"{number}.parquet", store)


def test_a_sparse_validation_store_is_renumbered_to_the_bins_that_its_reference_gained(binned):
    X = scipy.sparse.random(3000, 50, 0.01, "lil", rng=0, data_rvs=np.ones)
    X[:500, 3], X[2000:2010, 3] = 1, -1
    store = binned(X[500:2000].tocsr())
    exact, doubtful = (binned(X[:500].tocsr() * sign, reference=store.path) for sign in (1, -1))
    store = append(X[2000:].tocsr(), store)
    copy = with_bins_of(store, exact, Params())
    assert (copy.features.is_sparse.sum() >= 49, copy.verify()) == (True, [])
    np.testing.assert_array_equal(stored_bins(copy), expected_bins(store.features, X[:500].toarray()))
    assert doubtful.features.is_sparse[3]
    with pytest.raises(InputError, match="has gained bins for 'Column_3'"):
        with_bins_of(store, doubtful, Params())
