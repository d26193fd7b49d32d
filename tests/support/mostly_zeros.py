"""A table with every kind of sparse feature beside dense ones, and the stores that hold it."""

import numpy as np

import oocgbm
from oocgbm_storage import Store
from training_samples import QUIET

DENSE, DENSE_CATEGORIES, SPARSE_CATEGORIES = 0, 2, 3
MOSTLY_MISSING, MOSTLY_SEVEN, WITH_MISSING, MANY_VALUES, AT_THE_END, EMPTY = range(4, 10)
CATEGORICAL = [DENSE_CATEGORIES, SPARSE_CATEGORIES]


def sparse_table(rows, features, seed):
    """Returns a dense array that is mostly zeros, and a label that follows each of the named columns.

    The other columns are signed floats, counts or flags.
    """
    random = np.random.default_rng(seed)

    def some(share):
        return random.random(rows) < share

    X = random.normal(size=(rows, features)) * (random.random((rows, features)) < 0.05)
    X[:, 10::3] = np.ceil(abs(X[:, 10::3]) * 3)
    X[:, 11::6] = X[:, 11::6] > 0.5
    X[:, DENSE], X[:, 1] = random.normal(size=rows), np.where(some(0.2), np.nan, random.integers(0, 3, rows))
    X[:, DENSE_CATEGORIES], X[:, SPARSE_CATEGORIES] = random.integers(0, [[6], [24]], (2, rows))
    X[~some(0.1), SPARSE_CATEGORIES] = 0
    X[:, MOSTLY_MISSING] = np.where(some(0.1), random.normal(size=rows), np.nan)
    X[:, MOSTLY_SEVEN] = np.where(some(0.1), random.normal(7, 5, rows), 7)
    X[some(0.04), WITH_MISSING] = np.nan
    X[:, MANY_VALUES] = random.normal(size=rows) * some(0.2)
    X[:, AT_THE_END] = random.uniform(1, 2, rows) * (np.arange(rows) >= 0.95 * rows)
    X[:, EMPTY] = 0
    effects = [
        X[:, DENSE] / 4,
        (X[:, DENSE_CATEGORIES] % 2) / 3,
        X[:, SPARSE_CATEGORIES] % 2,
        X[:, MOSTLY_MISSING] > 0,
        X[:, MOSTLY_SEVEN] < 6,
        np.isnan(X[:, WITH_MISSING]),
        X[:, MANY_VALUES] / 2,
        X[:, AT_THE_END] > 1.2,
        np.clip(X[:, -1] - X[:, features // 2], -1, 1),
    ]
    return X, 3 * np.sum(effects, axis=0) + random.normal(size=rows) / 3


def store_as_dense(X, y, path, params):
    """Bins `X` beside so much noise that sparse features would save too little. Returns the names of `X`'s columns."""
    noise = np.random.default_rng(0).random((len(X), 2 * X.shape[1]))
    oocgbm.build_store((np.hstack([X, noise]), y), path, QUIET | params)
    features = Store.open(path).features
    assert not features.is_sparse.any()
    return list(features.names[: X.shape[1]])
