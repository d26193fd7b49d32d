"""Plain versions of what binning should give, for the tests of `oocgbm.binning`."""

import numpy as np

from oocgbm_storage import MISSING_NAN

ZERO = float(np.float32(1e-35))


def expected_bins(features, values):
    """uint16 [rows, features], by looking every value up in its feature's edges."""
    bins = np.empty(values.shape, np.uint16)
    for feature, column in enumerate(np.asarray(values, np.float64).T):
        bins[:, feature] = np.searchsorted(features.edges_of(feature), np.where(np.abs(column) > ZERO, column, 0))
        if features.missing[feature] == MISSING_NAN:
            bins[np.isnan(column), feature] = features.num_bins[feature] - 1
    return bins


def lightgbm_bins(values, params, folder):
    """Every cell's bin; 0 for a feature of one bin."""
    import lightgbm

    settings = {**params, "feature_pre_filter": False, "enable_bundle": False, "verbosity": -1}
    lightgbm.Dataset(values, np.zeros(values.shape[0]), params=settings).construct()._dump_text(folder / "dump.txt")
    lines = (folder / "dump.txt").read_text().splitlines()[-values.shape[0] :]
    return np.array([line.replace("NA", "0").rstrip(", ").split(", ") for line in lines], int)


def stored_bins(store):
    features = np.arange(len(store.features))
    blocks = range(len(store.block_starts) - 1)
    return np.concatenate([store.read_feature_bins(block, features).T for block in blocks])


def stored_column(store, name):
    return store.read_column(name)


def assert_same_store(store, other):
    """Names and chunk shapes aside."""
    assert store.features.same_bins(other.features)
    for field in ("minimum", "maximum", "most_frequent_bin", "split_support"):
        assert getattr(store.features, field).tobytes() == getattr(other.features, field).tobytes(), field
    np.testing.assert_array_equal(stored_bins(store), stored_bins(other))
    assert sorted(store.columns) == sorted(other.columns)
    for name in store.columns:
        np.testing.assert_array_equal(stored_column(store, name), stored_column(other, name))


def mixed_table(rows, columns=12, seed=0):
    """float32 features that take every packing, with NaN in some, and labels."""
    rng = np.random.default_rng(seed)
    kinds = [
        lambda: rng.normal(size=rows),
        lambda: rng.integers(0, 2, rows),
        lambda: np.where(rng.random(rows) < 0.1, np.nan, rng.integers(0, 3, rows)),
        lambda: rng.integers(-5, 6, rows),
        lambda: np.where(rng.random(rows) < 0.2, np.nan, rng.exponential(size=rows)),
        lambda: np.zeros(rows),
        lambda: np.where(rng.random(rows) < 0.8, 0, rng.normal(size=rows).round(2)),
    ]
    values = np.column_stack([kinds[column % len(kinds)]() for column in range(columns)]).astype(np.float32)
    return values, rng.normal(size=rows).round(3)


def in_batches(size, *arrays, convert=lambda array: array):
    return lambda: (
        tuple(convert(array[start : start + size]) for array in arrays) for start in range(0, len(arrays[0]), size)
    )
