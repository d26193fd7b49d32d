"""`zero_as_missing` and `max_bin_by_feature` on every way into a store, and in what a store records."""

import json
from pathlib import Path

import lightgbm
import numpy as np
import pytest
import scipy.sparse

import oocgbm
from binning_reference import assert_same_store, in_batches, stored_bins
from command_line import call, succeeded
from oocgbm.binning.build import bin_source
from oocgbm.errors import InputError, ParameterError
from oocgbm.params import Params
from oocgbm.params.recorded import recorded_binning
from oocgbm_storage import MISSING_NONE, MISSING_ZERO, Store
from piece_samples import small_pieces
from training_samples import QUIET, first_difference, inner_nodes

FIRST_STORE = Path(__file__).parents[1] / "releases" / "format_1" / "store.zarr"

ZEROS = QUIET | {"zero_as_missing": True}
BOTH = ZEROS | {"max_bin_by_feature": [5, 300, 9, 9]}


def draw(rows, seed=0):
    """Columns of both signs, of each sign alone and of 0 and 1. Zero and NaN belong with the large values."""
    random = np.random.default_rng(seed)
    X = random.integers([-9, 0, -12, 0], [10, 12, 1, 2], (rows, 4)).astype(float)
    X[random.random(X.shape) < 0.1] = np.nan
    y = np.where(np.nan_to_num(X) == 0, [9, 14, -14, 0], X) @ [1, 1, 1, 5] + random.normal(size=rows)
    return X, y.astype(np.float32)


def test_every_input_gives_the_same_store(binned, tmp_path, client):
    import dask.array

    X, y = draw(3000)
    expected = binned((X, y), **BOTH)
    assert expected.features.missing.tolist() == [MISSING_ZERO] * 3 + [MISSING_NONE]
    theirs = lightgbm.Dataset(X, y, params=BOTH).construct()
    assert expected.features.num_bins.tolist() == [theirs.feature_num_bin(f) for f in range(4)] == [5, 12, 9, 2]
    np.testing.assert_array_equal(stored_bins(expected), stored_bins(binned(np.nan_to_num(X), **BOTH)))

    np.savetxt(tmp_path / "rows.csv", np.column_stack([y, X]), delimiter=",")
    for source in (tmp_path / "rows.csv", (scipy.sparse.csr_matrix(X), y), in_batches(700, X, y)):
        assert_same_store(binned(source, **BOTH), expected)
    with small_pieces(60_000):
        assert_same_store(binned(tmp_path / "rows.csv", **BOTH), expected)
    lazy = dask.array.from_array(X, (1000, 4))
    assert_same_store(bin_source(lazy, tmp_path / "lazy", Params.parse(BOTH), label=y, client=client), expected)

    follower = binned((X[:1000], y[:1000]), reference=expected.path)
    oocgbm.build_store((X[1000:], y[1000:]), follower.path, {"append": True})
    assert_same_store(Store.open(follower.path), expected)
    assert recorded_binning(Store.open(follower.path)) == Params.parse(BOTH).for_binning()


@pytest.mark.gpu
def test_batches_on_the_gpu_give_the_same_store(binned):
    import cupy

    X, y = draw(3000)
    assert_same_store(binned(in_batches(700, X, y, convert=cupy.asarray), **BOTH), binned((X, y), **BOTH))


def test_weights_and_ignored_columns_have_places_in_the_list(binned, tmp_path):
    np.savetxt(tmp_path / "rows.csv", np.random.default_rng(0).random((200, 5)), delimiter=",")
    params = QUIET | {"weight_column": 0, "ignore_column": 2, "max_bin_by_feature": [9, 4, 9, 7]}
    theirs = lightgbm.Dataset(tmp_path / "rows.csv", params=params).construct()
    bins = binned(tmp_path / "rows.csv", **params).features.num_bins
    assert bins[[1, 3]].tolist() == [theirs.feature_num_bin(1), theirs.feature_num_bin(3)] == [4, 7]
    with pytest.raises(ParameterError, match=r"has 2 number.*rows.csv has 4 feature.*counting 2 for weights"):
        binned(tmp_path / "rows.csv", **params | {"max_bin_by_feature": [4, 7]})


def test_appended_columns_have_a_list_of_their_own(binned):
    X = np.random.default_rng(0).random((200, 5))
    train = binned(X[:, :2], max_bin=6)
    valid = binned(X[:, :2], reference=train.path)
    oocgbm.build_store(X[:, 2:4], train.path, {"append": "columns", "max_bin_by_feature": [3, 9]})
    oocgbm.build_store(X[:, 2:4], valid.path, {"append": "columns", "reference": train.path})
    oocgbm.build_store(X[:, 4:], train.path, {"append": "columns"})
    for store, bins in ((Store.open(train.path), (6, 6, 3, 9, 6)), (Store.open(valid.path), (6, 6, 3, 9))):
        assert tuple(store.features.num_bins) == recorded_binning(store)["max_bin_by_feature"] == bins


def test_a_long_list_is_recorded_and_reported_briefly(binned):
    bins = [3] * 4999 + [4]
    store = binned((np.random.default_rng(0).random((12, 5000)), np.arange(12)), max_bin_by_feature=bins)
    assert len(json.dumps(store.binning)) < 600
    oocgbm.Dataset(store.path, params={"max_bin_by_feature": bins}).construct()
    brief = r"max_bin_by_feature=(3,){10}\.\.\. \(5,000 numbers\)"
    with pytest.raises(ParameterError, match=f"^{brief} was given, but .* binned with {brief}: leave"):
        oocgbm.Dataset(store.path, params={"max_bin_by_feature": [3] * 5000}).construct()
    assert "3,3,... (5,000 numbers)" in succeeded(call("info", store.path)).stdout


def test_a_store_from_before_these_parameters_has_their_defaults():
    oocgbm.Dataset(FIRST_STORE, params={"zero_as_missing": False, "max_bin_by_feature": []}).construct()
    with pytest.raises(ParameterError, match="binned with zero_as_missing=False"):
        oocgbm.Dataset(FIRST_STORE, params=ZEROS).construct()
    with pytest.raises(ParameterError, match=r"feature=4,5 was given, .* binned without max_bin_by_feature"):
        oocgbm.Dataset(FIRST_STORE, params={"max_bin_by_feature": [4, 5]}).construct()


def test_info_shows_where_zero_is_missing(binned):
    features = json.loads(succeeded(call("info", binned(draw(300), **ZEROS).path, "--json")).stdout)["feature_table"]
    assert [feature.get("zero_as_missing", False) for feature in features] == [True, True, True, False]


def lightgbm_model(params, path):
    model = lightgbm.train(params | {"num_threads": 1}, lightgbm.Dataset(*draw(1000)), 10)
    return model.save_model(path), oocgbm.Booster(model_file=path)


@pytest.mark.parametrize(("column", "stray"), [(1, -4), (2, 4)])
def test_a_model_is_applied_unless_other_values_share_the_bin_of_zero(binned, tmp_path, column, stray):
    (theirs, ours), X = lightgbm_model(ZEROS, tmp_path / "model.txt"), draw(1000)[0]
    train, later = binned(X, **ZEROS), draw(50, 1)[0] * 1.5
    np.testing.assert_allclose(ours.predict(train.path), theirs.predict(X), 1e-12)
    np.testing.assert_allclose(ours.predict(binned(later, reference=train.path).path), theirs.predict(later), 1e-12)

    later[0, column] = stray
    valid = binned(later, reference=train.path)
    oocgbm.build_store(later, grown := binned(X, **ZEROS).path, {"append": True})
    np.testing.assert_allclose(ours.predict(grown), theirs.predict(np.vstack([X, later])), 1e-12)
    oocgbm.build_store(later, train.path, {"append": True, "new_bins": False})
    assert Store.open(train.path).verify(threads=1) == []
    for store in (valid, train):
        with pytest.raises(InputError, match=f"'Column_{column}', it takes zero for missing, but zero has no bin"):
            ours.predict(store.path)
    fitted = binned(later, input_model=tmp_path / "model.txt", **ZEROS)
    np.testing.assert_allclose(ours.predict(fitted.path), theirs.predict(later), 1e-12)


def test_a_model_that_parts_nan_from_zero_is_refused(binned, tmp_path):
    X = draw(1000)[0]
    model = lightgbm.train(QUIET | {"num_leaves": 2}, lightgbm.Dataset(X, np.isnan(X[:, 1])), 1)
    model.save_model(tmp_path / "model.txt")
    with pytest.raises(InputError, match=r"does not fit .* 'Column_1', it parts missing values from zero"):
        oocgbm.Booster(model_file=tmp_path / "model.txt").predict(binned(X, **ZEROS).path)
    with pytest.raises(ParameterError, match="parts missing values from zero in the column 'Column_1'"):
        binned(X, input_model=tmp_path / "model.txt", **ZEROS)


def test_training_gives_lightgbms_trees_and_one_prediction_from_bins_and_values(binned, device_type):
    (X, y), (valid_X, valid_y) = draw(2000), draw(300, 1)
    # With NaN alone in its bin 0, LightGBM would mark the categorical feature as having no missing values.
    X[0, 3] = -1
    params = BOTH | {"num_leaves": 8, "metric": "l2", "enable_bundle": False}
    store, history = binned((X, y), categorical_feature=[3], **params), {}
    valid = binned((valid_X, valid_y), reference=store.path)
    sets, record = [oocgbm.Dataset(each.path) for each in (store, valid)], oocgbm.record_evaluation(history)
    ours = oocgbm.train(params | {"device_type": device_type}, sets[0], 5, sets[1:], callbacks=[record])
    theirs = lightgbm.train(params | {"num_threads": 1}, lightgbm.Dataset(X, y, categorical_feature=[3]), 5)
    loaded = lightgbm.Booster(model_str=ours.model_to_string())

    assert first_difference(loaded, theirs) is None
    nodes = [node for tree in inner_nodes(loaded) for node in tree]
    assert {node["default_left"] for node in nodes if node["missing_type"] == "Zero"} == {False, True}
    for bins, values in ((store, X), (valid, valid_X)):
        np.testing.assert_array_equal(ours.predict(bins.path), ours.predict(values))
        np.testing.assert_allclose(ours.predict(values), loaded.predict(values), 1e-12)
        np.testing.assert_allclose(ours.predict(values), theirs.predict(values), atol=1e-5)
    assert history["valid_0"]["l2"][-1] == pytest.approx(np.mean((loaded.predict(valid_X) - valid_y) ** 2), 1e-9)
