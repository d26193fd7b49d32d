"""Sparse input of every kind predicts exactly as its dense twin does, without being made dense."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from lightgbm_models import train_lightgbm
from oocgbm import Booster, Dataset, build_store, train
from oocgbm_storage import Store

OPTIONS = [
    {},
    {"pred_leaf": True},
    {"pred_contrib": True},
    {"pred_early_stop": True, "pred_early_stop_freq": 2, "pred_early_stop_margin": 0.5},
]
ROWS, WIDTH = 1500, 60


def sample_table():
    """Column 0 is dense, 1 is mostly 7, 2 is mostly missing, 3 is categorical, and the others are mostly 0."""
    random = np.random.default_rng(0)
    table = random.integers(-3, 9, (ROWS, WIDTH)) * (random.random((ROWS, WIDTH)) < 0.06) * 0.5
    table[:, 0] = random.normal(size=ROWS)
    table[table[:, 1] == 0, 1], table[table[:, 2] == 0, 2], table[:, 3] = 7, np.nan, np.abs(2 * table[:, 3])
    table[random.integers(ROWS, size=40), 4] = np.nan
    signal = np.nan_to_num(table[:, 4:]) @ random.normal(size=WIDTH - 4) + table[:, 0] * 2 + (table[:, 1] - 7)
    return table, np.digitize(signal + 3 * (table[:, 2] > 0) + 4 * (table[:, 3] % 3 == 1), [-0.5, 0.5])


TABLE, CLASSES = sample_table()


@pytest.fixture(scope="module")
def booster():
    settings = {
        "objective": "multiclass",
        "num_class": 3,
        "min_data_in_leaf": 3,
        "min_data_per_group": 3,
        "cat_smooth": 1,
    }
    theirs = train_lightgbm(TABLE, CLASSES, 6, {"categorical_feature": [3]}, **settings)
    ours = Booster(model_str=theirs.model_to_string())
    assert ours.feature_importance()[:5].all()
    np.testing.assert_array_equal(ours.predict(TABLE, raw_score=True), theirs.predict(TABLE, raw_score=True))
    return ours


@pytest.fixture(scope="module")
def folder(tmp_path_factory, booster):
    folder = tmp_path_factory.mktemp("sparse")
    booster.save_model(folder / "model.txt")
    settings = {"input_model": folder / "model.txt", "categorical_feature": [3], "chunk_rows": 512, "verbosity": -1}
    build_store((scipy.sparse.csr_matrix(TABLE), CLASSES), folder / "store", settings)
    lines = (" ".join(["0", *(f"{at}:{row[at]}" for at in np.flatnonzero(row))]) for row in TABLE)
    (folder / "rows.svm").write_text("\n".join(lines) + "\n")
    return folder


def sparse_frame(table):
    fills = {1: 7.0, 2: np.nan}
    columns = {at: pd.arrays.SparseArray(column, fill_value=fills.get(at, 0.0)) for at, column in enumerate(table.T)}
    return pd.DataFrame(columns | {0: table[:, 0]})


def as_array(predictions):
    return scipy.sparse.hstack(predictions).toarray() if isinstance(predictions, list) else predictions


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: min(options, default="scores"))
def test_every_sparse_input_gives_the_bits_of_the_dense_twin(booster, folder, options):
    expected, matrix = booster.predict(TABLE, **options), scipy.sparse.csr_matrix(TABLE)
    assert Store.open(folder / "store").features.is_sparse.tolist() == [False] + [True] * (WIDTH - 1)
    for data, params in [
        (matrix, {"num_threads": 3}),
        (matrix.tocsc(), {}),
        (matrix, {"missing_values": "-999"}),
        (sparse_frame(TABLE), {"num_threads": 3}),
        (folder / "rows.svm", {}),
        (folder / "store", {"num_threads": 2}),
        (folder / "store", {"host_memory": "95kB"}),
    ]:
        np.testing.assert_array_equal(as_array(booster.predict(data, **params, **options)), expected, strict=True)
    chosen = [3, 700, 1499]
    np.testing.assert_array_equal(
        booster.predict(Dataset(folder / "store").subset(chosen), **options), expected[chosen]
    )


def test_workers_predict_sparse_files_and_stores(booster, folder, client):
    for name in ("rows.svm", "store"):
        np.testing.assert_array_equal(booster.predict(folder / name, client=client), booster.predict(TABLE))


def test_a_few_sparse_columns_among_dense_ones(tmp_path):
    table = np.column_stack([np.random.default_rng(1).normal(size=(ROWS, 3)), TABLE[:, 1:]])
    theirs = train_lightgbm(table, table[:, :4].sum(axis=1), 10, interaction_constraints=[[0, 1, 2, 3]])
    theirs.save_model(tmp_path / "model.txt")
    build_store(table, tmp_path / "store", {"input_model": tmp_path / "model.txt", "verbosity": -1})
    assert Store.open(tmp_path / "store").features.is_sparse[3]
    assert theirs.feature_importance()[:4].all()
    np.testing.assert_array_equal(
        Booster(model_file=tmp_path / "model.txt").predict(tmp_path / "store"), theirs.predict(table)
    )


def test_absent_cells_follow_missing_values_and_repeated_entries_add_up(booster):
    matrix = scipy.sparse.csr_matrix(TABLE)
    np.testing.assert_array_equal(
        booster.predict(matrix, missing_values="0"), booster.predict(TABLE, missing_values="0")
    )
    halves = scipy.sparse.csr_matrix(
        (matrix.data.repeat(2) / 2, matrix.indices.repeat(2), matrix.indptr * 2), TABLE.shape
    )
    np.testing.assert_array_equal(booster.predict(halves), booster.predict(TABLE))


def test_text_columns_and_bad_rows_in_a_sparse_frame(tmp_path):
    frame = (
        sparse_frame(TABLE).rename(columns=str).add_prefix("x").assign(town=np.array(["a", "b", "c"], object)[CLASSES])
    )
    dense = pd.DataFrame({name: np.asarray(column) for name, column in frame.items()})
    dense.to_csv(tmp_path / "rows.csv", index=False)
    data = Dataset(tmp_path / "rows.csv", CLASSES % 2 + TABLE[:, 0] + TABLE[:, 5], params={"label_column": "none"})
    booster = train({"verbosity": -1, "device_type": "cpu"}, data, 10)
    assert booster.feature_importance()[[0, 5, -1]].all()
    expected = booster.predict(dense)
    frame["x0"] = frame["x0"].astype(object)
    frame.loc[[0, 800], "x0"], expected[[0, 800]] = "?!", np.nan
    np.testing.assert_array_equal(booster.predict(frame, bad_rows="skip"), expected)


def test_memory_follows_the_entries(tmp_path):
    """The 1,500 features in use would take 120 MB as a matrix of values, and 30 MB as bins."""
    random, rows, width = np.random.default_rng(0), 10_000, 20_000
    places = np.arange(rows).repeat(3), random.integers(1500, size=3 * rows) * 13
    matrix = scipy.sparse.csr_matrix((np.ones(3 * rows), places), (rows, width))
    theirs = train_lightgbm(matrix, random.normal(size=rows), 40, num_leaves=100, min_data_in_leaf=2, learning_rate=1)
    theirs.save_model(tmp_path / "model.txt")
    ours, expected = Booster(model_file=tmp_path / "model.txt"), theirs.predict(matrix)
    assert np.count_nonzero(ours.feature_importance()) > 1200
    build_store(matrix, tmp_path / "store", {"input_model": tmp_path / "model.txt", "verbosity": -1})
    for data, params in [(matrix, {}), (matrix, {"missing_values": "-9"}), (tmp_path / "store", {})]:
        ours.predict(data, **params)
        tracemalloc.start()
        predictions = ours.predict(data, **params)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        np.testing.assert_array_equal(predictions, expected)
        assert peak < 10e6
