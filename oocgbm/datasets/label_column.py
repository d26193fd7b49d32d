"""Decides what a numeric `label_column` means for a table in memory whose labels come as a separate array.

Scripts copy `label_column=0` from a config, and LightGBM ignores it there. But a column that does hold the labels must
not become a feature. So the column's values decide.
"""

from typing import Any

import numpy as np

from oocgbm.errors import ParameterError
from oocgbm.readers.objects.tables import is_stacked, stacked_batches
from oocgbm.readers.source import is_on_gpu
from oocgbm_storage import Store


def is_idle(label_column: str, data: Any, labels: np.ndarray, reference: Store | None) -> bool:
    """Return whether to ignore `label_column`, because the column of `data` that it numbers does not hold `labels`."""
    if not label_column.isdecimal():
        return False
    tables = stacked_batches(data) if is_stacked(data) else [np.asarray(data) if isinstance(data, list) else data]
    number, parts = int(label_column), []
    for table in tables:
        if len(shape := getattr(table, "shape", [])) != 2:
            return False
        if reference is not None:
            return not reference.binning.get("label_column") or shape[1] == len(reference.features)
        if number >= shape[1]:
            return True
        parts.append(_column(table, number))
    column = np.concatenate(parts)
    if len(column) != len(labels):
        return False
    column, labels = column[~np.isnan(labels)], labels[~np.isnan(labels)]
    try:
        column = column.astype(np.float64)
    except (TypeError, ValueError):  # Words, intervals and the like can only be the names of classes.
        return not _is_one_to_one(np.unique(column.astype(str), return_inverse=True)[1], labels)
    if np.allclose(column, labels, 1e-6, 0):  # Either may have been rounded to float32.
        return False
    if _follows(labels, column):
        raise ParameterError(
            f"label_column={number} was given beside the labels, which differ from that column but follow its order: "
            f"leave the parameter out to train on the column, or give ignore_column={number} in its place"
        )
    return True


def _column(table: Any, number: int) -> np.ndarray:
    if hasattr(table, "iloc"):
        return np.asarray(table.iloc[:, [number]])[:, 0]
    if hasattr(table, "column_names"):
        return np.asarray(table.column(number))
    if hasattr(table, "tocsr"):
        return table.tocsr()[:, [number]].toarray()[:, 0]
    return table[:, number].get() if is_on_gpu(table) else np.asarray(table[:, number]).ravel()


def _is_one_to_one(codes: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether a text column's integer `codes` map one to one onto `labels`, and are not all different."""
    return len(np.unique(codes)) == len(np.unique(labels)) == len(np.unique(codes + 1j * labels)) < len(labels)


def _follows(labels: np.ndarray, column: np.ndarray) -> bool:
    """Return whether the labels could be a rising or falling function of the column, such as its logarithm."""
    order = np.argsort(column)
    steps, is_tie = np.diff(labels[order]), np.diff(column[order]) == 0
    return bool((steps > 0).any() != (steps < 0).any() and not steps[is_tie].any())
