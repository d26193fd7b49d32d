"""The raw data of a Dataset that is made of two others."""

import sys
from typing import Any

import numpy as np

from oocgbm.readers.objects.tables import is_instance, is_sparse


def side_by_side(own: Any, other: Any) -> Any:
    """The columns of two tables in memory, in the type of the first, as LightGBM joins them. None for other data."""
    if not (_can_join(own) and _can_join(other)) or own.shape[0] != other.shape[0]:
        return None
    if is_sparse(own):
        sparse = sys.modules["scipy.sparse"]
        return sparse.hstack([own, other if is_sparse(other) else sparse.coo_matrix(np.asarray(other))], own.format)
    other = other.toarray() if is_sparse(other) else other
    if isinstance(own, np.ndarray):
        return np.hstack([own, np.asarray(other)])
    pandas = sys.modules["pandas"]
    if isinstance(other, np.ndarray):
        other = pandas.DataFrame(other, columns=range(own.shape[1], own.shape[1] + other.shape[1]))
    # The bins were joined by position, whatever the two indexes hold.
    return pandas.concat([own, other.set_axis(own.index)], axis=1)


def _can_join(data: Any) -> bool:
    is_matrix = isinstance(data, np.ndarray) and data.ndim == 2
    return is_matrix or is_sparse(data) or is_instance(data, "pandas", "DataFrame")
