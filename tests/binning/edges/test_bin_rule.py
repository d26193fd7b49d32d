"""Bin edges, against LightGBM's."""

import lightgbm
import numpy as np
import pytest

from binning_reference import ZERO, expected_bins, lightgbm_bins, stored_bins
from oocgbm_storage import MISSING_NAN, MISSING_NONE


def varied_columns(rng, rows):
    columns = [
        rng.normal(size=rows),
        rng.normal(size=rows).astype(np.float32),
        rng.normal(size=rows).round(1),
        rng.exponential(size=rows),
        -rng.exponential(size=rows).round(2),
        rng.integers(0, 2, rows),
        rng.integers(1, 4, rows),
        rng.integers(-20, 400, rows),
        rng.zipf(1.5, rows) * rng.choice([-1, 1], rows, p=[0.1, 0.9]),
        np.where(rng.random(rows) < 0.9, 0, rng.normal(size=rows)),
        np.where(rng.random(rows) < 0.6, rng.choice([-1, 0.5, 2], rows), rng.normal(size=rows)),
        1 + rng.integers(0, 40, rows) * np.finfo(float).eps * rng.choice([1, 3]),
        rng.choice([0, 1e-36, -1e-36, 1e-34, -1e-34], rows),
    ]
    whole = np.column_stack(columns).astype(np.float64)
    return np.hstack([whole, np.where(rng.random(whole.shape) < rng.random(len(columns)), np.nan, whole)])


@pytest.mark.parametrize("seed", range(40))
def test_every_cell_has_lightgbms_bin(binned, tmp_path, seed):
    rng = np.random.default_rng(seed)
    values = varied_columns(rng, rng.choice([7, 60, 500, 3000]))
    params = {
        "max_bin": int(rng.choice([2, 3, 4, 15, 63, 255, 1000])),
        "min_data_in_bin": int(rng.choice([1, 3, 25])),
        "use_missing": seed % 4 > 0,
        "zero_as_missing": seed % 3 == 0,
    }
    if seed % 5 == 0:
        params["max_bin_by_feature"] = rng.choice([2, 3, 4, 15, 300], values.shape[1]).tolist()
    np.testing.assert_array_equal(stored_bins(binned(values, **params)), lightgbm_bins(values, params, tmp_path))


@pytest.mark.parametrize("missing", [{}, {"use_missing": False}, {"zero_as_missing": True}])
def test_lightgbms_thresholds_and_ranges_are_ours_to_the_last_bit(binned, missing):
    rng = np.random.default_rng(0)
    values, params = varied_columns(rng, 2000), {"max_bin": 31} | missing
    features = binned(values, **params).features
    settings = {**params, "feature_fraction": 0.2, "min_data_in_leaf": 2, "verbosity": -1, "num_threads": 1}
    model = lightgbm.train(settings, lightgbm.Dataset(values, rng.normal(size=len(values))), 40)

    splits = model.trees_to_dataframe().dropna(subset="split_feature").query("threshold < 1e300")
    assert splits.split_feature.nunique() > 20
    for name, threshold in zip(splits.split_feature, splits.threshold, strict=True):
        assert threshold in features.edges_of(features.names.index(name))
    for name, kind in zip(splits.split_feature, splits.missing_type, strict=True):
        assert ["None", "Zero", "NaN"][features.missing[features.names.index(name)]] == kind
    for name, info in model.dump_model()["feature_infos"].items():
        feature = features.names.index(name)
        assert (features.minimum[feature], features.maximum[feature]) == (info["min_value"], info["max_value"])


def test_frequent_bin_and_split_support(binned):
    columns = [[5] * 7 + [0] * 3, [5] * 6 + [-1] * 4, [np.nan] * 8 + [1, 2], [0] * 10]
    features = binned(np.array(columns).T, min_data_in_bin=1).features
    assert features.most_frequent_bin.tolist() == [1, 1, 3, 0]  # 5; the empty bin of zero; NaN; the only one
    assert features.split_support.tolist() == [0.3, 0.4, 0.2, 0]
    assert features.missing.tolist() == [MISSING_NONE, MISSING_NONE, MISSING_NAN, MISSING_NONE]


def test_infinities_and_huge_numbers_get_bins_of_their_own(binned):
    values = np.array([-np.inf, -1.7e308, -1e308, -2, 0, 5, 1e308, 1.7e308, np.inf, np.nan])[:, None]
    store = binned(values, min_data_in_bin=1)
    assert stored_bins(store)[:, 0].tolist() == list(range(10))
    assert np.isfinite(store.features.edges[:-1]).all()


def test_integers_beyond_float32_stay_distinct(binned):
    store = binned(np.array([[16777216], [16777217]], np.int64), min_data_in_bin=1)
    assert stored_bins(store)[:, 0].tolist() == [1, 2]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_both_ends_of_the_zero_band_are_zero(binned, dtype):
    beyond = np.nextafter(dtype(ZERO), dtype(1))
    store = binned(np.array([[-beyond, -ZERO, 0, ZERO, beyond]], dtype).T, min_data_in_bin=1)
    assert store.features.edges_of(0).tolist() == [-ZERO, ZERO, np.inf]
    assert stored_bins(store)[:, 0].tolist() == [0, 1, 1, 1, 2]


def test_rare_values_outside_the_sample_keep_a_bin(binned):
    values = np.zeros((20_000, 54))
    for column in range(50):
        values[19_000 + 20 * column :][:20, column] = 1
    values[:, 50:] = 7
    values[-1, 50:] = [3, 9, np.nan, 0]

    store = binned(values, bin_construct_sample_cnt=200)

    bins = stored_bins(store)
    np.testing.assert_array_equal(bins, expected_bins(store.features, values))
    np.testing.assert_array_equal(bins[:, :50], values[:, :50])
    assert (bins[-1, 50:] != bins[0, 50:]).all()
    assert store.features.edges_of(0).tolist() == [ZERO, np.inf]
    assert (store.features.split_support * store.rows >= 20).all()
    assert store.binning["sample_rows"] == 200
