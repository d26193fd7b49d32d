"""Sparse tables, and the forms in which users hand them over."""

import numpy as np
import pandas as pd
import scipy.sparse

from binning_reference import assert_same_store


def word_table(rows, columns, seed=0, nans=True):
    """A dense float32 matrix whose columns get rarer from left to right, and hold counts, floats, signs and NaNs."""
    rng = np.random.default_rng(seed)
    shape = rows, columns
    kinds = [rng.integers(1, 5, shape), rng.normal(size=shape), np.ones(shape), -rng.exponential(size=shape).round(1)]
    values = np.choose(np.arange(columns) % 4, kinds).astype(np.float32)
    if nans:
        values[(rng.random(shape) < 0.2) & (np.arange(columns) % 5 == 3)] = np.nan
    values[rng.random(shape) > 1 / (1 + np.arange(columns) / 2)] = 0
    values[:, 2] = rng.random(rows) < 0.99  # its commonest value is not 0
    return values


def untidy(values, layout):
    """A SciPy array of `values` with its entries out of order, some zeros listed, and some cells in two halves."""
    rng = np.random.default_rng(1)
    rows, columns = np.nonzero((values != 0) | (rng.random(values.shape) < 0.01))
    is_halved = rng.random(len(rows)) < 0.2
    data = np.where(is_halved, values[rows, columns] / 2, values[rows, columns])
    order = rng.permutation(len(rows) + is_halved.sum())
    rows, columns, data = (np.append(each, each[is_halved])[order] for each in (rows, columns, data))
    if layout == "coo":
        return scipy.sparse.coo_array((data, (rows, columns)), values.shape)
    major, minor, count = (rows, columns, len(values)) if layout == "csr" else (columns, rows, values.shape[1])
    order = np.argsort(major, kind="stable")
    arrays = data[order], minor[order], major[order].searchsorted(np.arange(count + 1))
    return getattr(scipy.sparse, f"{layout}_array")(arrays, values.shape)


def sparse_frame(values, fill=0.0):
    return pd.DataFrame({number: pd.arrays.SparseArray(each, fill_value=fill) for number, each in enumerate(values.T)})


def write_libsvm(path, values, labels, shuffle=False):
    rng = np.random.default_rng(2)
    with path.open("w") as file:
        for label, row in zip(labels.tolist(), values, strict=True):
            listed = np.union1d(np.flatnonzero(row), [len(row) - 1])
            listed = rng.permutation(listed) if shuffle else listed
            print(label, *(f"{index}:{float(row[index])!r}" for index in listed), file=file)
    return path


def assert_twins(store, other):
    assert_same_store(store, other)
    np.testing.assert_array_equal(store.features.omitted_bin, other.features.omitted_bin)
    np.testing.assert_array_equal(store.features.density, other.features.density)
    assert store.binning["sample_rows"] == other.binning["sample_rows"]
