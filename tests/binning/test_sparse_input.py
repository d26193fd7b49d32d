"""Sparse input gives the store that its dense twin gives, with LightGBM's bins."""

import re
import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from binning_reference import expected_bins, in_batches, lightgbm_bins, stored_bins, stored_column
from oocgbm import Dataset, LGBMClassifier
from oocgbm.binning.build import bin_source
from oocgbm.errors import InputError, ParameterError
from oocgbm.params import Params
from oocgbm.readers import table_memory
from oocgbm.readers.inputs import open_source
from piece_samples import small_pieces
from sparse_samples import assert_twins, sparse_frame, untidy, word_table, write_libsvm

X = word_table(1500, 90)
Y = np.arange(len(X)) % 2.0
FORMS = {
    "csr": lambda values: (scipy.sparse.csr_matrix(values), Y),
    "csc": lambda values: (scipy.sparse.csc_array(values), Y),
    "untidy csr": lambda values: (untidy(values, "csr"), Y),
    "untidy csc": lambda values: (untidy(values, "csc"), Y),
    "untidy coo": lambda values: (untidy(values, "coo"), Y),
    "list": lambda values: ([scipy.sparse.coo_array(some) for some in np.array_split(values, 150)], Y),
    "sparse and dense": lambda values: ([scipy.sparse.csr_array(values[:700]), values[700:]], Y),
    "function": lambda values: lambda: ((scipy.sparse.csr_array(x), y) for x, y in in_batches(7, values, Y)()),
    "dask": lambda values: (da.from_array(values, (400, -1)).map_blocks(scipy.sparse.csr_matrix), Y),
    "frame": lambda values: (sparse_frame(values), Y),
    "frame without its NaNs": lambda values: (sparse_frame(values, np.nan), Y),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_dense_store(binned, form):
    store = binned(FORMS[form](X))
    assert_twins(store, binned((X, Y)))
    np.testing.assert_array_equal(stored_bins(store), expected_bins(store.features, X))


@pytest.mark.parametrize(
    "params",
    [{}, {"max_bin": 700, "min_data_in_bin": 1}, {"zero_as_missing": True}, {"use_missing": False, "max_bin": 4}],
    ids=str,
)
def test_bins_are_lightgbms(binned, tmp_path, params):
    matrix = scipy.sparse.csr_matrix(X.astype(np.float64))
    store = binned(matrix, **params)
    np.testing.assert_array_equal(stored_bins(store), lightgbm_bins(matrix, params, tmp_path))
    assert_twins(store, binned(X, **params))


def test_rare_features_omit_their_commonest_bin(binned):
    values = X.copy()
    values[:, 4] = np.where(np.arange(len(X)) % 100, np.nan, X[:, 1])
    store = binned(scipy.sparse.csr_array(values))
    table, bins = store.features, expected_bins(store.features, values)
    commonest = np.array([np.bincount(column).argmax() for column in bins.T])
    share = (bins != commonest).mean(axis=0)
    np.testing.assert_array_equal(
        table.omitted_bin, np.where((32 * share < table.bits) & (share < 0.25), commonest, -1)
    )
    assert table.omitted_bin[[0, 2, 4]].tolist() == [-1, 1, table.nan_bins[4]]
    np.testing.assert_array_equal(stored_bins(store), bins)


@pytest.mark.parametrize(
    "params", [{}, {"use_missing": False}, {"missing_values": "0"}, {"missing_values": "2"}], ids=str
)
def test_categories_and_missing_values(binned, tmp_path, params):
    values = X.copy()
    values[::9, 8] = np.nan
    params = params | {"categorical_feature": "0,2,4,8,88", "ignore_column": "5"}
    dense = binned((values, Y), **params)
    assert len(dense.features.categories) == 5
    assert_twins(binned((untidy(values, "csr"), Y), **params), dense)
    assert_twins(binned((sparse_frame(values, np.nan), Y), **params), dense)
    assert_twins(binned(write_libsvm(tmp_path / "a.svm", values, Y + 5), **params), binned((values, Y + 5), **params))


def test_columns_of_a_sparse_table_have_roles(binned, tmp_path):
    values = np.column_stack([np.where(np.arange(len(X)) % 7, Y, np.nan), np.arange(len(X)) // 10, abs(X[:, 1]), X])
    params = {"label_column": "0", "group_column": "0", "weight_column": "1", "missing_label": "skip"}
    dense = binned(values, **params)
    assert dense.rows == (np.arange(len(X)) % 7 > 0).sum()
    assert_twins(binned(scipy.sparse.csc_array(values), **params), dense)
    assert_twins(binned(write_libsvm(tmp_path / "a.svm", values[:, 1:], values[:, 0]), **params), dense)


def test_a_code_that_is_too_large_is_placed(binned):
    matrix = scipy.sparse.coo_array(([1, 2, 2**40], ([0, 3, 5], [1, 0, 1])), (8, 3))
    with pytest.raises(InputError, match=r"row 5 .*'Column_1' is too large for a code"):
        binned(matrix, categorical_feature="1")


def test_a_frame_mixes_sparse_and_dense_columns(binned):
    rng = np.random.default_rng(3)
    others = {
        "town": rng.choice(["Oslo", "Rome", None], len(X)),
        "size": pd.Categorical(rng.choice(["S", "M"], len(X))),
        "age": rng.normal(size=len(X)),
        "level": pd.arrays.SparseArray(rng.choice([1, 1, 1, 4], len(X)), fill_value=1),
        "flag": pd.arrays.SparseArray(rng.random(len(X)) < 0.01),
        "price": pd.arrays.SparseArray(rng.choice([np.nan, 0, 2.5], len(X), p=[0.98, 0.01, 0.01])),
        "mass": np.where(np.arange(len(X)) % 500 == 9, "heavy", "1.5"),
        "id": np.arange(len(X)) + 2**60,
        "y": pd.arrays.SparseArray(Y, fill_value=0),
    }
    frame = pd.concat([pd.DataFrame(others), sparse_frame(X).add_prefix("w")], axis=1)
    twin = pd.DataFrame(
        {name: np.asarray(each) if "Sparse" in str(each.dtype) else each for name, each in frame.items()}
    )
    params = {"label_column": "name:y", "id_column": "name:id"}
    store = binned(frame, **params)
    assert_twins(store, binned(twin, **params))
    assert store.features.is_sparse[store.features.names.index("price")]

    # With a reference that has numbers in a column, its words are bad rows.
    reference = binned(twin.assign(mass=1.5), **params).path
    skipped = binned(frame, reference=reference, bad_rows="skip")
    assert skipped.rows == len(X) - 3
    assert_twins(skipped, binned(twin, reference=reference, bad_rows="skip"))
    datasets = [Dataset(each, params=params).construct() for each in (frame, twin)]
    assert_twins(*(dataset._store for dataset in datasets))


def test_a_reference_gives_the_bins_but_not_the_sparsity(binned):
    full = np.where(X == 0, X[::-1, :1] + 1, X)
    for training, validation in (full, X), (X, full):
        reference = binned((scipy.sparse.csr_array(training), Y))
        store = binned((scipy.sparse.csr_array(validation), Y), reference=reference.path)
        assert store.features.same_bins(reference.features)
        assert store.features.is_sparse.any() == (validation is X) != reference.features.is_sparse.any()
        np.testing.assert_array_equal(stored_bins(store), expected_bins(reference.features, validation))
        assert_twins(store, binned((validation, Y), reference=reference.path))


def test_sparse_rows_are_appended_like_dense_ones(binned):
    more = word_table(400, X.shape[1], seed=5)[:, ::-1] * 3
    stores = []
    for convert in scipy.sparse.csr_array, np.asarray:
        path = binned((convert(X), Y)).path
        stores.append(bin_source((convert(more), Y[:400]), path, Params.parse({"append": True})))
    assert_twins(*stores)
    np.testing.assert_array_equal(stored_bins(stores[0])[len(X) :], expected_bins(stores[0].features, more))


@pytest.fixture
def small_cap(monkeypatch):
    """Limits the sample to 6,000 non-zero values."""
    monkeypatch.setattr(table_memory, "_USUAL_SAMPLE_ROWS", 1)
    monkeypatch.setattr(table_memory, "_FEATURES_AT_FULL_SAMPLE", 4)
    return {"bin_construct_sample_cnt": 1500, "max_bin": 4}


def test_the_cap_on_the_sample_counts_non_zero_values(binned, tmp_path, small_cap):
    values = X.copy()
    values[1000:1100, 40:50] = 7  # the fullest rows come late
    fullest = max(np.count_nonzero(values[start : start + 64]) for start in range(0, len(X), 64))
    dense = binned((values, Y), **small_cap)
    assert 128 < dense.binning["sample_rows"] == 6000 * 64 // fullest < 1500
    assert binned((values + 100, Y), **small_cap).binning["sample_rows"] == 128

    for form in "untidy coo", "function", "frame without its NaNs":
        assert_twins(binned(FORMS[form](values), **small_cap), dense)
    assert_twins(binned(in_batches(50, np.asfortranarray(values), Y), **small_cap), dense)
    write_libsvm(tmp_path / "a.svm", values, Y)
    pd.DataFrame(np.column_stack([Y, values])).add_prefix("x").to_parquet(tmp_path / "a.parquet", row_group_size=100)
    for name, threads in ("a.svm", 1), ("a.svm", 3), ("a.parquet", 2):
        with small_pieces():
            assert_twins(binned(tmp_path / name, num_threads=threads, label_column="0", **small_cap), dense)


@pytest.mark.gpu
def test_batches_on_a_gpu_get_the_same_sample(binned, small_cap):
    import cupy

    assert_twins(binned(in_batches(700, X, Y, convert=cupy.asarray), **small_cap), binned((X, Y), **small_cap))


@pytest.mark.parametrize("shuffle", [False, True])
def test_libsvm_in_pieces(binned, tmp_path, shuffle):
    path = write_libsvm(tmp_path / "a.svm", X, Y, shuffle)
    dense = binned((X, Y), bin_construct_sample_cnt=500)
    assert_twins(binned(path, bin_construct_sample_cnt=500), dense)
    with small_pieces():
        assert_twins(binned(path, bin_construct_sample_cnt=500, num_threads=2), dense)


def test_many_small_libsvm_files_are_read_as_one_part(binned, tmp_path):
    cuts = np.array_split(np.arange(len(X)), 30)
    paths = [write_libsvm(tmp_path / f"{number}.svm", X[rows], Y[rows]) for number, rows in enumerate(cuts)]
    assert len(list(open_source(paths, Params(), header=None).parts())) == 1
    dense = binned((X, Y))
    assert_twins(binned(paths), dense)
    with small_pieces(20_000):
        assert_twins(binned(paths, num_threads=2), dense)
    paths[17].write_text("1 3:4\n0 8:1 2:1 8:2\n")
    with pytest.raises(InputError, match=r"17\.svm, line 2: '8:2' is not a LibSVM entry"):
        binned(paths)


def test_a_frame_that_is_mostly_missing_stays_sparse(binned):
    values = np.where(X == 0, np.nan, X - 1)
    store = binned((sparse_frame(values, np.nan), Y))
    assert_twins(store, binned((values, Y)))
    np.testing.assert_array_equal(store.features.omitted_bin[41::2], store.features.nan_bins[41::2])
    np.testing.assert_array_equal(stored_bins(store), expected_bins(store.features, values))


def test_estimators_grow_the_trees_of_the_dense_table():
    labels = (X[:, 0] + np.nan_to_num(X[:, 10:]).sum(axis=1) > 3).astype(int)
    forms = X, untidy(X, "coo"), sparse_frame(X)
    models = [LGBMClassifier(n_estimators=3, min_child_samples=3).fit(form, labels) for form in forms]
    assert len({model.booster_.model_to_string() for model in models}) == 1
    assert models[0].feature_importances_[10:].any()


def test_libsvm_on_a_cluster(binned, tmp_path, client):
    with small_pieces():
        store = bin_source(write_libsvm(tmp_path / "a.svm", X, Y), tmp_path / "store", Params(), client=client)
    assert_twins(store, binned((X, Y)))


def test_memory_follows_the_entries_and_the_real_edges(binned):
    rng, rows, width = np.random.default_rng(0), 60_000, 40_000
    columns = np.sort(rng.integers(0, width, (rows, 10)))
    matrix = scipy.sparse.csr_array((rng.random(10 * rows), columns.ravel(), np.arange(rows + 1) * 10), (rows, width))
    roomy, memory = binned((matrix, np.arange(rows))), "1MB"
    # The first refusal knows only the columns, and the second knows the edges too.
    for _ in range(2):
        with pytest.raises(ParameterError, match="the least that would do") as refusal:
            binned(matrix, host_memory=memory)
        memory = re.search(r"host_memory=(\d+MB)", str(refusal.value))[1]
    assert int(memory[:-2]) < 30  # 255 edges for each feature would take 170 MB

    for form in matrix, matrix.tocsc(), untidy_rows(matrix):
        tracemalloc.start()
        tight = binned((form, np.arange(rows)), host_memory=memory)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < int(memory[:-2]) * 1e6
        assert tight.fingerprint == roomy.fingerprint
    np.testing.assert_array_equal(stored_column(tight, "label"), np.arange(rows))


def untidy_rows(matrix):
    entries = matrix.tocoo()
    order = np.random.default_rng(0).permutation(entries.nnz)
    return scipy.sparse.coo_array((entries.data[order], (entries.row[order], entries.col[order])), matrix.shape)


def test_a_sparse_batch_that_changes_between_the_passes_is_refused(binned):
    passes = iter([X, np.roll(X, 1, axis=0)])
    with pytest.raises(InputError, match="changed between the two passes"):
        binned(lambda: [scipy.sparse.csr_array(next(passes))])


@pytest.mark.parametrize(
    ("make", "indices", "pointers", "message"),
    [
        (scipy.sparse.csr_array, [0, 9], [0, 1, 2], "an entry in column 9, but only 2 columns"),
        (scipy.sparse.csc_array, [-1, 0], [0, 1, 2], "an entry in row -1, but only 2 rows"),
        (scipy.sparse.csr_array, [0, 1], [0, 5, 2], "its indptr must ascend"),
    ],
)
def test_a_damaged_matrix_is_refused(binned, make, indices, pointers, message):
    with pytest.raises(InputError, match=message):
        binned(make(([1.0, 2.0], indices, pointers), (2, 2)))
