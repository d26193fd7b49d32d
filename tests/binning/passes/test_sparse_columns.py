"""A CSC matrix is binned by its columns, into the store that its dense twin gives."""

import numpy as np
import pytest
import scipy.sparse

import oocgbm
from binning_reference import assert_same_store
from oocgbm import InputError
from oocgbm.readers.sparse_files.entries import SpooledEntries
from oocgbm.readers.typed import sparse_windows
from oocgbm.readers.typed.sparse_matrix import SparseMatrix

RNG = np.random.default_rng(0)
FILLED = RNG.random((700, 40)) < np.resize([0.02, 0.9, 0.1, 0, 1, 0.3], 40)
DENSE = np.where(FILLED, RNG.normal(size=FILLED.shape).round(1), 0)
DENSE[:, 2::9][FILLED[:, 2::9] & (RNG.random(700) < 0.3)[:, None]] = np.nan
LABELS = np.where(np.arange(700) % 11, RNG.normal(size=700), np.nan)
SETTINGS = {
    "plain": {},
    "blocks": {"chunk_rows": 128, "chunk_features": 8},
    "sampled": {"bin_construct_sample_cnt": 200, "max_bin": 15},
    "unread": {"ignore_column": "0,1,7,8,9,10,11,12,13,20,39", "zero_as_missing": True},
    "skipped": {"missing_label": "skip", "chunk_rows": 256, "bin_construct_sample_cnt": 500},
}


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(sparse_windows, "_MOST_BATCH_ENTRIES", 900)


@pytest.fixture
def sorted_entries(monkeypatch):
    """The numbers of entries that are sorted into rows."""
    counts, sort, window = [], SpooledEntries._sort, SparseMatrix._csc_window
    monkeypatch.setattr(SpooledEntries, "_sort", lambda self, *some: counts.append(len(some[0])) or sort(self, *some))
    monkeypatch.setattr(SparseMatrix, "_csc_window", lambda self, *rows: counts.append(-1) or window(self, *rows))
    return counts


def untidy(dense):
    """A CSC matrix whose columns list each row twice, once as a zero, and in no order."""
    tidy = scipy.sparse.csc_matrix(dense)
    order = np.lexsort((RNG.random(2 * tidy.nnz), np.tile(tidy.tocoo().col, 2)))
    arrays = np.append(tidy.data, np.zeros(tidy.nnz))[order], np.tile(tidy.indices, 2)[order], 2 * tidy.indptr
    return scipy.sparse.csc_matrix(arrays, tidy.shape)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_matrix_in_memory(binned, sorted_entries, name):
    labels = LABELS if name == "skipped" else np.nan_to_num(LABELS)
    expected = binned((DENSE, labels), **SETTINGS[name])
    for form in (scipy.sparse.csc_matrix, untidy):
        assert_same_store(binned((form(DENSE), labels), **SETTINGS[name]), expected)
    assert not sorted_entries


@pytest.mark.parametrize("name", SETTINGS)
def test_files_have_only_their_labels_sorted(binned, tmp_path, sorted_entries, name):
    table = np.column_stack([LABELS if name == "skipped" else np.nan_to_num(LABELS), DENSE])
    shards = [tmp_path / "a.npz", tmp_path / "b.npz"]
    for path, rows in zip(shards, np.split(table, [300]), strict=True):
        scipy.sparse.save_npz(path, scipy.sparse.csc_matrix(rows))
    params = SETTINGS[name] | {"label": 0}
    assert_same_store(binned(shards, **params), expected := binned(table, **params))
    scipy.sparse.save_npz(turned := tmp_path / "c.npz", scipy.sparse.csr_matrix(table.T))
    assert_same_store(binned(turned, transposed=True, **params), expected)
    assert 0 < sum(sorted_entries) <= 4 * len(table)


def test_the_sample_of_a_wide_table_follows_its_fullest_rows(binned, monkeypatch):
    monkeypatch.setattr("oocgbm.readers.table_memory._USUAL_SAMPLE_ROWS", 700)
    monkeypatch.setattr("oocgbm.readers.table_memory._FEATURES_AT_FULL_SAMPLE", 5)
    params = {"max_bin": 2, "bin_construct_sample_cnt": 700}
    by_rows = binned((scipy.sparse.csr_matrix(DENSE), np.nan_to_num(LABELS)), **params)
    by_columns = binned((scipy.sparse.csc_matrix(DENSE), np.nan_to_num(LABELS)), **params)
    assert 700 * 5 / 40 < by_columns.binning["sample_rows"] == by_rows.binning["sample_rows"] < 700
    assert_same_store(by_columns, by_rows)


@pytest.mark.parametrize("params", [{"missing_values": "0.5"}, {"categorical_feature": "4"}, {"bad_rows": "skip"}])
def test_features_that_need_their_rows_still_get_them(binned, params):
    table, labels = np.nan_to_num(DENSE), np.nan_to_num(LABELS)
    table[:, 4] = np.arange(700) % 3
    assert_same_store(binned((scipy.sparse.csc_matrix(table), labels), **params), binned((table, labels), **params))


def test_prediction_sorts_only_the_columns_that_the_trees_use(tmp_path, sorted_entries):
    booster = oocgbm.train({"num_leaves": 3, "verbosity": -1}, oocgbm.Dataset(DENSE, DENSE[:, 5]), 2)
    scipy.sparse.save_npz(path := tmp_path / "a.npz", scipy.sparse.csc_matrix(DENSE))
    assert booster.predict(path).tolist() == booster.predict(DENSE).tolist()
    assert sum(sorted_entries) == np.count_nonzero(DENSE[:, booster.feature_importance() > 0])


def test_damage_is_refused(binned, tmp_path):
    matrix = scipy.sparse.csc_matrix(DENSE)
    scipy.sparse.save_npz(path := tmp_path / "a.npz", matrix, compressed=False)
    content = bytearray(path.read_bytes())
    content[content.index(matrix.data[900:910].tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        binned(path, label="none", ignore_column="39")
    matrix.indices[50] = 700
    with pytest.raises(InputError, match="has an entry in row 700, but only 700 rows"):
        binned(matrix)
