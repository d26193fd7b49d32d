"""Builds the unbinned table that `Dataset.get_data` returns for a subset, and after `add_features_from`."""

import sys
from typing import Any

import numpy as np

from oocgbm.errors import InputError
from oocgbm.readers.objects.tables import is_instance, is_sparse, is_stacked, stacked_batches


def side_by_side(left: Any, right: Any) -> Any:
    """Join the columns of two arrays, sparse matrices or frames, in `left`'s type. Return None for other data."""
    if not (_can_join(left) and _can_join(right)) or left.shape[0] != right.shape[0]:
        return None
    if is_sparse(left):
        sparse = sys.modules["scipy.sparse"]
        return sparse.hstack([left, right if is_sparse(right) else sparse.coo_matrix(np.asarray(right))], left.format)
    right = right.toarray() if is_sparse(right) else right
    if isinstance(left, np.ndarray):
        return np.hstack([left, np.asarray(right)])
    pandas = sys.modules["pandas"]
    if isinstance(right, np.ndarray):
        right = pandas.DataFrame(right, columns=range(left.shape[1], left.shape[1] + right.shape[1]))
    # The bins were joined by position, whatever the two indexes hold.
    return pandas.concat([left, right.set_axis(left.index)], axis=1)


def _can_join(data: Any) -> bool:
    is_matrix = isinstance(data, np.ndarray) and data.ndim == 2
    return is_matrix or is_sparse(data) or is_instance(data, "pandas", "DataFrame")


def take_rows(data: Any, rows: np.ndarray, count: int) -> Any:
    """Return these rows of a table in memory. The table must have `count` rows, as it had when it was binned."""
    if is_stacked(data) or isinstance(data, list):
        data = np.vstack(list(stacked_batches(data))) if is_stacked(data) else np.asarray(data)
    if getattr(data, "shape", [None])[0] != count:
        raise InputError("a subset has raw data only if its parent's is a table in memory")
    if hasattr(data, "iloc"):
        return data.iloc[rows]
    if hasattr(data, "column_names"):
        return data.take(rows)
    return data.tocsr()[rows].asformat(data.format) if is_sparse(data) else data[rows]
