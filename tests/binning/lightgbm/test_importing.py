"""Files that LightGBM saved become stores with the same bins, which train to its models."""

import shutil

import lightgbm
import numpy as np
import pytest
import scipy.sparse

import oocgbm
from binning_reference import assert_same_store, expected_bins, stored_bins
from command_line import call, error_of, succeeded
from lightgbm_binaries import (
    QUERY_SIZES,
    QUIET,
    ROUNDS,
    ROWS,
    SAVED,
    TRAINING,
    matrix_of,
    save,
    save_files,
    varied_dataset,
    varied_table,
)
from oocgbm.binning.lightgbm import importing
from oocgbm.errors import InputError, ParameterError
from oocgbm.files.locations import open_store
from oocgbm.params import Params
from oocgbm_storage import Store

VERSIONS = ["2.3.1", "3.0.0", "3.1.1", "3.3.5", "installed"]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return save_files(tmp_path_factory.mktemp("lightgbm") / "installed")


@pytest.fixture(params=VERSIONS)
def files(request, installed):
    return installed if request.param == "installed" else SAVED / request.param


def bins_of(table, values):
    bins = expected_bins(table, values)
    for feature, codes in table.categories.items():
        bins[:, feature] = (values[:, feature, None] == codes) @ np.arange(1, len(codes) + 1)
    return bins


def in_small_batches(monkeypatch, size):
    monkeypatch.setattr(importing, "_MOST_BATCH_BYTES", size)


def test_each_version_gives_its_names_labels_weights_queries_and_bins(files, binned):
    store, (columns, labels, weights) = binned(files / "train.bin"), varied_table()
    table, theirs = store.features, lightgbm.Booster(model_file=files / "model.txt")
    assert table.names == list(columns)
    np.testing.assert_array_equal(store.read_column("label"), labels)
    np.testing.assert_array_equal(store.read_column("weight"), weights)
    assert store.read_query_sizes().tolist() == QUERY_SIZES
    np.testing.assert_array_equal(stored_bins(store), bins_of(table, matrix_of(columns)))
    assert sorted(table.categories[list(columns).index("every_code")]) == list(range(6))
    assert table.num_bins[1:6].tolist() == [600, 41, 3, 1, 2]
    assert (store.binning["max_bin"], store.binning["min_data_in_bin"]) == (63, 1)
    # A model predicts from a store only if each of its thresholds is an edge.
    on_bins = oocgbm.Booster(model_file=files / "model.txt").predict(store.path)
    np.testing.assert_allclose(on_bins, theirs.predict(matrix_of(columns)), rtol=1e-12)


def test_each_version_trains_to_lightgbms_model_and_loss(files):
    training, history = oocgbm.Dataset(files / "train.bin"), {}
    sets = [training, training.create_valid(files / "valid.bin")]
    params = TRAINING | {"weight_column": "none"}
    booster = oocgbm.train(params, training, ROUNDS, sets, callbacks=[oocgbm.record_evaluation(history)])
    theirs = lightgbm.Booster(model_file=files / "model.txt")
    for name, (columns, labels, _) in {"training": varied_table(), "valid_1": varied_table(301, 1)}.items():
        loss = np.mean((theirs.predict(matrix_of(columns)) - labels) ** 2)
        assert history[name]["l2"][-1] == pytest.approx(loss, rel=2e-3)
    unseen = matrix_of(varied_table(2000, 2)[0])
    np.testing.assert_allclose(booster.predict(unseen), theirs.predict(unseen), atol=1e-6)


@pytest.mark.parametrize(("version", "batch_bytes"), [("2.3.1", 1500), ("3.0.0", 20_000), ("3.3.5", 1500)])
def test_small_batches_and_blocks_give_the_same_store(version, batch_bytes, binned, monkeypatch):
    whole = binned(path := SAVED / version / "train.bin")
    in_small_batches(monkeypatch, batch_bytes)
    assert_same_store(binned(path, chunk_rows=512, chunk_features=5, num_threads=2), whole)


@pytest.mark.parametrize(
    "params",
    [{"enable_bundle": False}, {"zero_as_missing": True}, {"use_missing": False}, {"linear_tree": True}],
    ids=str,
)
def test_the_bins_are_those_that_lightgbm_dumps(params, binned, tmp_path):
    dataset = varied_dataset(**params)
    store = binned(save(dataset, tmp_path / "train.bin"))
    dataset._dump_text(tmp_path / "dump.txt")
    lines = (tmp_path / "dump.txt").read_text().splitlines()[-ROWS:]
    dumped = np.array([line.replace("NA", "0").rstrip(", ").split(", ") for line in lines], int)
    np.testing.assert_array_equal(stored_bins(store), dumped)
    assert store.binning["zero_as_missing"] == params.get("zero_as_missing", False)


@pytest.mark.parametrize("params", [{}, {"enable_bundle": False}, {"is_enable_sparse": False}], ids=str)
@pytest.mark.parametrize("batch_bytes", [30_000, 1 << 20])
def test_sparse_features_stay_sparse(params, batch_bytes, binned, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    values = random.integers(1, 40, (3001, 60)) * (random.random((3001, 60)) < np.geomspace(0.001, 0.05, 60))
    values[:, 7], values[:, 8], values[:, 9] = random.integers(9, size=3001), 0, 5 - values[:, 9]
    dataset = lightgbm.Dataset(scipy.sparse.csr_matrix(values.astype(float)), values[:, 7], params=TRAINING | params)
    in_small_batches(monkeypatch, batch_bytes)
    store = binned(save(dataset, tmp_path / "train.bin"), chunk_rows=1024)
    assert np.flatnonzero(~store.features.is_sparse).tolist() == [7]
    assert store.features.omitted_bin[9] == store.features.num_bins[9] - 1
    np.testing.assert_array_equal(stored_bins(store), expected_bins(store.features, values))


def test_a_bundle_of_over_65536_bins_is_undone(binned, tmp_path):
    rows = np.arange(70_000)
    values = scipy.sparse.csr_matrix((1.0 + rows, (rows, rows % 2)))
    params = QUIET | {"max_bin": 40_000, "min_data_in_bin": 1, "is_enable_sparse": False}
    path = save(lightgbm.Dataset(values, rows, params=params), tmp_path / "train.bin")
    store = binned(path)
    assert importing.BinaryFile(path, int).read_groups(0).columns["bits"].tolist() == [32]
    np.testing.assert_array_equal(stored_bins(store), expected_bins(store.features, values.toarray()))


def test_a_file_of_only_constant_features_and_one_of_a_subset_are_read(binned, tmp_path):
    constant = save(lightgbm.Dataset(np.ones((50, 3)), np.arange(50), params=QUIET), tmp_path / "constant.bin")
    assert stored_bins(binned(constant)).tolist() == [[0, 0, 0]] * 50
    store = binned(save(varied_dataset().subset(list(range(1, ROWS, 3))), tmp_path / "subset.bin"))
    np.testing.assert_array_equal(stored_bins(store), bins_of(store.features, matrix_of(varied_table()[0])[1::3]))


def test_arrays_replace_the_files_columns_and_initial_scores_come_from_a_side_file(installed, tmp_path):
    path = shutil.copy(installed / "train.bin", tmp_path)
    np.savetxt(f"{path}.init", np.arange(ROWS))
    data = oocgbm.Dataset(path, np.ones(ROWS), group=[1, ROWS - 1], params={"weight_column": "none"}).construct()
    assert (data.get_label() == 1).all()
    assert (data.get_weight(), data.get_group().tolist()) == (None, [1, ROWS - 1])
    np.testing.assert_array_equal(data.get_init_score(), np.arange(ROWS))
    with pytest.raises(InputError, match="label has 3 values, but the data has 1,501 rows"):
        oocgbm.Dataset(path, [1, 2, 3]).construct()


def test_a_missing_label_gets_advice_that_works(binned, tmp_path):
    (text := tmp_path / "train.csv").write_text("".join(f"{'NA' if row == 7 else row},{row}\n" for row in range(99)))
    path = save(lightgbm.Dataset(text, params=QUIET), tmp_path / "train.bin")
    for labels, rule in ((None, "skip"), (None, "error"), (np.where(np.arange(99) == 7, np.nan, 1), "error")):
        with pytest.raises(InputError, match=r"row 7 .* label is missing; .* cannot be skipped, so give other labels"):
            oocgbm.Dataset(path, labels, params={"missing_label": rule}).construct()
    assert oocgbm.Dataset(path, np.ones(99)).construct().num_data() == 99


def test_a_ranker_trains_on_the_files_queries(tmp_path):
    columns, labels, _ = varied_table()
    values, grades = matrix_of(columns)[:1500, :4], np.digitize(labels[:1500], np.quantile(labels, [0.5, 0.8]))
    dataset = lightgbm.Dataset(values, grades, group=[20] * 75, params=QUIET)
    params = QUIET | {"objective": "lambdarank", "num_leaves": 7}
    ours = oocgbm.train(params, oocgbm.Dataset(save(dataset, tmp_path / "rank.bin")), 3)
    np.testing.assert_allclose(ours.predict(values), lightgbm.train(params, dataset, 3).predict(values), atol=1e-4)


def test_raw_validation_data_gets_the_files_bins(installed, binned):
    store, values = binned(installed / "train.bin"), matrix_of(varied_table(301, 1)[0])
    raw, saved = (binned(data, reference=store.path) for data in (values, installed / "valid.bin"))
    np.testing.assert_array_equal(stored_bins(raw), stored_bins(saved))


def test_files_with_the_same_bins_are_appended_once(installed, binned, tmp_path):
    store = binned(save(training := varied_dataset(), tmp_path / "first.bin"))
    more = save(varied_dataset(301, 1, training), tmp_path / "more.bin")
    for _ in range(2):
        succeeded(call("bin", more, "-o", store.path, "append=true"))
    values = np.vstack([matrix_of(varied_table(*some)[0]) for some in ((ROWS, 0), (301, 1))])
    grown = Store.open(store.path)
    np.testing.assert_array_equal(stored_bins(grown), bins_of(grown.features, values))
    other = save(varied_dataset(301, 1), tmp_path / "other.bin")
    assert "with other bins" in error_of(call("bin", other, "-o", store.path, "append=true"))
    assert "can only add rows" in error_of(call("bin", more, "-o", store.path, "append=columns"))


def test_the_least_memory_is_named_and_is_enough(binned, tmp_path):
    values = np.random.default_rng(0).random((800, 600))
    path = save(lightgbm.Dataset(values, values[:, 0], params=QUIET | {"enable_bundle": False}), tmp_path / "wide.bin")
    with pytest.raises(ParameterError, match=r"too little for a table of 600 columns; .* host_memory=11MB$"):
        binned(path, host_memory="9MB")
    store = binned(path, host_memory="11MB")
    np.testing.assert_array_equal(stored_bins(store), expected_bins(store.features, values))


def test_a_file_that_changes_while_it_is_read_leaves_no_store(installed, tmp_path, monkeypatch):
    path, read = shutil.copy(installed / "train.bin", tmp_path), importing.Columns.read

    def read_and_grow(columns, job):
        with open(path, "ab") as file:
            file.write(b"!")
        return read(columns, job)

    monkeypatch.setattr(importing.Columns, "read", read_and_grow)
    assert "changed while it was being read" in error_of(call("bin", path, "-o", tmp_path / "store"))
    assert not (tmp_path / "store").exists()


def test_a_file_at_a_url_is_copied_to_a_store_at_a_url(bucket, binned, tmp_path):
    (folder := tmp_path / "files").mkdir()
    local = binned(shutil.copy(SAVED / "3.0.0" / "train.bin", folder))
    succeeded(call("bin", f"{bucket.put_folder('files', folder)}/train.bin", "-o", bucket.url("store"), bucket.setting))
    remote = open_store(bucket.url("store"), Params.parse({"storage_options": bucket.options}))
    assert remote.fingerprint == local.fingerprint
