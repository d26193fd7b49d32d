"""Categorical features: which values get a bin, and that rows land in it."""

import re

import lightgbm
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from binning_reference import assert_same_store, expected_bins, in_batches, mixed_table, stored_bins
from oocgbm.binning.build import bin_source
from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm_storage import MISSING_NAN, MISSING_NONE


def lightgbm_categories(codes, params):
    """In bin order, from the model text."""
    params = params | {"verbosity": -1, "feature_pre_filter": False, "num_threads": 1}
    data = lightgbm.Dataset(codes[:, None], np.zeros(len(codes)), categorical_feature=[0], params=params)
    infos = re.search(r"feature_infos=(.*)", lightgbm.Booster(params, data).model_to_string())[1]
    return [int(word) for word in infos.split(":")[1:]]


def looked_up(categories, column):
    bins = {value: number for number, value in enumerate(categories, 1)}
    return [0 if value != value else bins.get(value if isinstance(value, str) else int(value), 0) for value in column]


@settings(max_examples=40)
@given(
    seed=st.integers(0, 999),
    distinct=st.sampled_from([2, 3, 20, 400]),
    skew=st.sampled_from([0, 1, 3]),
    missing=st.sampled_from([None, np.nan, -3]),
    max_bin=st.sampled_from([2, 4, 255]),
    min_data_in_bin=st.sampled_from([1, 3, 40]),
    use_missing=st.booleans(),
    zero_as_missing=st.booleans(),
    max_bin_by_feature=st.sampled_from([[], [3], [300]]),
)
def test_integer_categories_get_lightgbms_bins(tmp_path_factory, seed, distinct, skew, missing, **params):
    rng = np.random.default_rng(seed)
    shares = 1 / np.arange(1, distinct + 1) ** skew
    codes = rng.choice(rng.permutation(distinct) * rng.choice([1, 5000]), 3000, p=shares / shares.sum()) + 0.25
    if missing is not None:
        codes[rng.random(3000) < 0.05] = missing
    store = bin_source(codes[:, None], tmp_path_factory.mktemp("store"), Params.parse(params | {"cat_column": 0}))

    categories, bins = store.features.categories[0], stored_bins(store)[:, 0]
    assert categories == lightgbm_categories(codes, params)
    assert bins.tolist() == looked_up(categories, codes)
    assert store.features.missing[0] == (MISSING_NONE if bins.all() else MISSING_NAN)


def table_with_codes(rows):
    """Categorical features of every width of bin, in bytes that they share with numerical ones."""
    values, labels = mixed_table(rows, 45)
    declared = {1: 1, 8: 3, 3: 12, 20: 100, 44: 400}
    for column, distinct in declared.items():
        values[:, column] = np.random.default_rng(column).integers(-1, distinct, rows)
    return values, labels, list(declared)


def test_categorical_and_numerical_features_share_rows_under_any_budget(binned):
    values, labels, declared = table_with_codes(20_000)
    params = {"categorical_feature": declared, "bin_construct_sample_cnt": 1000}
    store = binned((values, labels), **params)

    expected = expected_bins(binned(values, bin_construct_sample_cnt=1000).features, values)
    for column in declared:
        expected[:, column] = looked_up(store.features.categories[column], values[:, column])
    np.testing.assert_array_equal(stored_bins(store), expected)
    assert store.features.bits[declared].tolist() == [1, 2, 4, 8, 16]
    assert binned(in_batches(777, values, labels), host_memory="9MB", **params).fingerprint == store.fingerprint


def test_the_commonest_65535_values_are_kept_and_ties_go_to_the_smaller(binned):
    codes = np.r_[np.arange(70_000)[::-1], 69_999].astype(np.float64)
    store = binned(codes[:, None], categorical_feature=0, min_data_in_bin=1)
    assert store.features.categories[0] == [69_999, *range(65_534)]


def test_a_reference_gives_its_categories(binned):
    training = binned(np.array([[7.0], [7], [7], [2], [2]]), categorical_feature=0)
    validation = binned(np.array([[2], [7], [3], [np.nan], [-7], [1e9]]), reference=training.path)
    assert stored_bins(validation)[:, 0].tolist() == [2, 1, 0, 0, 0, 0]


def test_a_column_of_ids_is_refused_long_before_its_end(binned):
    def batches():
        for start in range(0, 100_000, 5000):
            yield np.arange(start, start + 5000.0)[:, None]
        pytest.fail("the refusal is late")

    with pytest.raises(InputError, match=r"'Column_0' has [\d,]+ or more distinct.*host_memory.*id_column or ignore_c"):
        binned(batches, categorical_feature=0, host_memory="9MB", bin_construct_sample_cnt=1000)


def test_the_limit_on_distinct_values_holds_under_any_budget(binned, monkeypatch):
    monkeypatch.setattr("oocgbm.binning.edges.categories.MOST_DISTINCT_VALUES", 99)
    binned(np.arange(99.0)[:, None], categorical_feature=0)
    with pytest.raises(InputError, match="has 100 or more distinct values, and the limit is 99"):
        binned(np.arange(100.0)[:, None], categorical_feature=0)


@pytest.mark.parametrize("code", [2**31, np.inf])
def test_a_code_that_no_model_can_hold_is_an_error(binned, code):
    with pytest.raises(InputError, match=r"row 1 .*'Column_0' is too large"):
        binned(np.array([[1.0], [code]]), categorical_feature=0)


@pytest.mark.gpu
def test_cupy_batches_give_the_cpus_categories(binned):
    import cupy

    values, labels, declared = table_with_codes(20_000)
    on_gpu = binned(in_batches(3000, values, labels, convert=cupy.asarray), categorical_feature=declared)
    assert_same_store(on_gpu, binned((values, labels), categorical_feature=declared))
