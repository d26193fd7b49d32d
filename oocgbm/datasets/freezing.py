"""Turns Datasets into the `TrainingData` of a run. Training sees nothing else of them."""

from functools import partial

import numpy as np

from oocgbm.datasets.dataset import Dataset, Subset
from oocgbm.selection import RowSelection
from oocgbm.training_data.queries import Queries


def queries_of(data: Dataset) -> Queries | None:
    """None if the data has no queries."""
    if not data._has_column("query_sizes"):
        return None
    store, selection = data._constructed(), data._selection()
    if (sizes := data._overrides.get("query_sizes")) is not None:
        return Queries.of_sizes(sizes if selection is None else _with_gaps(sizes, selection, store.rows), store.rows)
    if isinstance(data, Subset):
        return queries_of(data._parent)
    return Queries(partial(store.read_column, "query_sizes"), store.queries, store.rows)


def _with_gaps(sizes: np.ndarray, selection: RowSelection, rows: int) -> np.ndarray:
    """From sizes that count selected rows to sizes that count the store's."""
    positions, starts, seen = np.cumsum(sizes[:-1]), [], 0
    for start, stop in selection.row_ranges():
        selected = np.flatnonzero(selection.mask(start, stop))
        low, high = positions.searchsorted([seen, seen + len(selected)])
        starts.append(start + selected[positions[low:high] - seen])
        seen += len(selected)
    return np.diff(np.concatenate(starts), prepend=0, append=rows)
