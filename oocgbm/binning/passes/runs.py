"""Divides the features into *runs*, each of which is read from a part in one go."""

import itertools

import numpy as np

from oocgbm_storage.feature_runs import run_heads


def cut_into_runs(order: np.ndarray, most_columns: int | None, is_packed: np.ndarray) -> list[np.ndarray]:
    """Cuts `order`, which lists indices into `ColumnRoles.features`, into at least one run of up to `most_columns`.

    No run has both features that `is_packed` marks and others.
    """
    step = most_columns or max(len(order), 1)
    stretches = itertools.pairwise([*run_heads(is_packed[order]).tolist(), len(order)])
    return np.split(order, [cut for start, stop in stretches for cut in range(start, stop, step)][1:])
