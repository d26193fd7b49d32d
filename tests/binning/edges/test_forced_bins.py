"""`forcedbins_filename`, against LightGBM's edges."""

import json

import lightgbm
import numpy as np
import pytest

import oocgbm
from binning_reference import ZERO, expected_bins, stored_bins
from command_line import call, error_of, succeeded
from lightgbm_binaries import QUIET, save
from oocgbm.errors import ParameterError
from oocgbm_storage import Store

VALUES = np.column_stack([np.arange(1.0, 101), np.arange(100) % 4])


@pytest.fixture
def bounds(tmp_path):
    """Writes a file with these bounds for each feature, and gives its path."""

    def write(by_feature, name="bounds.json"):
        entries = [{"feature": feature, "bin_upper_bound": list(some)} for feature, some in by_feature.items()]
        (tmp_path / name).write_text(json.dumps(entries, indent=1))
        return str(tmp_path / name)

    return write


@pytest.mark.parametrize("seed", range(24))
def test_the_edges_are_lightgbms_to_the_last_bit(binned, bounds, tmp_path, seed):
    random = np.random.default_rng(seed)
    rows = random.choice([9, 200, 2000])
    normal, whole = random.normal(size=(2, rows)), random.integers(-3, 30, rows)
    columns = [*normal, abs(normal[0]), -abs(normal[1]), whole, abs(whole) % 3, normal[0] * (whole > 20), 0 * whole]
    values = np.column_stack(columns * 3)
    values[:, 16:][random.random((rows, 8)) < 0.3] = np.nan
    choices = [*np.arange(-4, 12.0), *random.normal(size=20), 1e-40, 1e9]
    forced = {feature: random.permutation(choices)[: random.choice([0, 1, 3, 20])] for feature in range(24)}
    params = {
        "forcedbins_filename": bounds(forced),
        "max_bin": [2, 3, 4, 7, 16, 255][seed % 6],
        "min_data_in_bin": int(random.choice([1, 3, 25])),
        "use_missing": seed % 5 > 0,
        "zero_as_missing": seed % 7 == 1,
    }
    dataset = lightgbm.Dataset(values, whole, params=QUIET | params | {"feature_pre_filter": False})
    theirs, ours = binned(save(dataset, tmp_path / "train.bin"), **params), binned(values, **params)
    assert ours.features.same_bins(theirs.features)
    np.testing.assert_array_equal(ours.features.most_frequent_bin, theirs.features.most_frequent_bin)
    np.testing.assert_array_equal(stored_bins(ours), expected_bins(ours.features, values))


def test_bounds_fit_in_the_files_order_and_the_rest_are_warned_of(binned, bounds, caplog):
    path = bounds({"Column_0": [90, 0, 10, 90, 50, 70], 1: [1.5]})
    features = binned(VALUES, forcedbins_filename=path, max_bin=5, categorical_feature="1").features
    assert features.edges_of(0).tolist() == [ZERO, 10, 50, 90, np.inf]
    assert "more bounds than max_bin has room for, such as 'Column_0'" in caplog.text
    assert "no effect on 1 categorical feature(s), such as 'Column_1'" in caplog.text


def test_far_more_bounds_than_rows_are_all_edges(binned, bounds):
    forced = np.arange(1, 3000) / 7
    features = binned(VALUES[:5], forcedbins_filename=bounds({1: forced}), max_bin=5000).features
    assert features.edges_of(1).tolist() == [ZERO, *forced, np.inf]


def test_a_model_splits_where_lightgbms_does_and_names_no_file(bounds):
    params = QUIET | {"forcedbins_filename": bounds({0: [33.25]}), "max_bin": 3, "num_leaves": 2}
    ours, theirs = (lgb.train(params, lgb.Dataset(VALUES, VALUES[:, 0]), 2) for lgb in (oocgbm, lightgbm))
    assert ours.dump_model()["tree_info"][0]["tree_structure"]["threshold"] == 33.25
    np.testing.assert_allclose(ours.predict(VALUES), theirs.predict(VALUES), rtol=1e-6)
    assert "bounds.json" not in ours.model_to_string()


def test_the_edges_of_a_model_do_not_displace_forced_ones(binned, bounds, tmp_path):
    lightgbm.train(QUIET | {"num_leaves": 3}, lightgbm.Dataset(VALUES, VALUES[:, 0]), 1).save_model(tmp_path / "model")
    store = binned(VALUES, forcedbins_filename=bounds({0: [49, 52]}), max_bin=6, input_model=tmp_path / "model")
    assert {49, 52} < set(store.features.edges_of(0).tolist())
    assert store.features.num_bins[0] == 6


def test_a_store_knows_its_bounds_by_their_content(binned, bounds, tmp_path):
    np.savetxt(table := tmp_path / "table.csv", np.column_stack([VALUES.sum(axis=1), VALUES]), delimiter=",")
    path, other = bounds({0: [7.25]}), bounds({0: [8.25]}, "other.json")
    store, plain = binned(table, forcedbins_filename=path), binned(table)
    follower = binned(table, reference=store.path)
    assert "forcedbins_filename" not in plain.binning

    def train(data, path, *more):
        return call("train", data, "-o", tmp_path / "model.txt", "num_trees=1", f"forcedbins_filename={path}", *more)

    for same in (bounds({0: [7.25]}, "copy.json"), tmp_path / "gone.json"):
        succeeded(train(follower.path, same))
    assert "was binned with forcedbins_filename=<a file of bounds" in error_of(train(store.path, other))
    assert "was binned without forcedbins_filename" in error_of(train(plain.path, path))
    append = call("bin", table, "-o", store.path, "append=true", f"forcedbins_filename={other}")
    assert "was binned with forcedbins_filename" in error_of(append)
    assert "would overwrite" in error_of(call("train", table, "-o", path, f"forcedbins_filename={path}"))

    for edge in (7.25, 9.25):
        succeeded(train(table, bounds({0: [edge]}), f"cache_dir={tmp_path}/cache"))
    cached = [Store.open(manifest.parent) for manifest in (tmp_path / "cache").glob("*/*/zarr.json")]
    assert sorted(9.25 in each.features.edges for each in cached) == [False, True]


def test_a_binary_dataset_must_have_the_bounds(binned, bounds, tmp_path):
    params = QUIET | {"forcedbins_filename": bounds({0: [7.25, 9.25, 7.25]})}
    path = save(lightgbm.Dataset(VALUES, VALUES[:, 0], params=params), tmp_path / "train.bin")
    store = binned(path, **params)
    np.testing.assert_array_equal(stored_bins(store), expected_bins(store.features, VALUES))
    assert oocgbm.train(params, oocgbm.Dataset(store.path), 1).num_trees() == 1
    with pytest.raises(ParameterError, match="was binned without those bounds for 'Column_1'"):
        binned(path, forcedbins_filename=bounds({1: [0.25]}))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_saved_is_read(encoding, binned, tmp_path):
    (path := tmp_path / "bounds.json").write_bytes('[\r\n{"feature": 1.0, "bin_upper_bound": [0.25]}]'.encode(encoding))
    assert 0.25 in binned(VALUES, forcedbins_filename=path).features.edges_of(1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot read .*bounds.json"),
        ('[\n{"feature": 0, "bin_upper_bound": [1,]}]', "line 2: this is not JSON"),
        ('{"feature": 0, "bin_upper_bound": [1]}', "must hold a list of entries"),
        ("[" * 100_000, "must hold a list of entries"),
        ('[{"feature": 0, "bin_upper_bounds": [1]}]', "entry 1: expected a feature and a list of its bounds"),
        ('[{"feature": true, "bin_upper_bound": [1]}]', "expected a feature"),
        ('[{"feature": 0, "bin_upper_bound": []}, 3]', "entry 2: expected a feature"),
        ('[{"feature": 2, "bin_upper_bound": [1]}]', "has the features 0 to 1, and no feature 2"),
        ('[{"feature": -1, "bin_upper_bound": [1]}]', "no feature -1"),
        ('[{"feature": "age", "bin_upper_bound": [1]}]', "no feature named 'age'"),
        ('[{"feature": 0, "bin_upper_bound": [NaN]}]', "the bound 'NaN' is not a finite number"),
        ('[{"feature": 0, "bin_upper_bound": ["1"]}]', "is not a finite number"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_refused_with_the_place(text, message, binned, tmp_path):
    if text is not None:
        (tmp_path / "bounds.json").write_text(text)
    with pytest.raises(ParameterError, match=f"forcedbins_filename: .*{message}"):
        binned(VALUES, forcedbins_filename=tmp_path / "bounds.json")
