"""Refuses a dask collection whose rows come in another order each time that it is computed.

Such rows would not line up between the passes of binning, with labels that are computed apart, or with predictions.
"""

from typing import Any

from oocgbm.errors import InputError

# dask's shuffles on disk and between workers join the rows of a partition in the order in which they arrive.
_UNORDERED_TASKS = ("zpartd-", "shuffle-transfer-", "hash-join-transfer-")
_UNORDERED_STEPS = ("DiskShuffle", "P2PShuffle", "HashJoinP2P")


def check_row_order(collection: Any, subject: str) -> None:
    """Raise if the collection's row order depends on a shuffle. `subject` names the collection in the message."""
    names = (key[0] if isinstance(key, tuple) else key for key in collection.__dask_graph__())
    if not any(isinstance(name, str) and name.startswith(_UNORDERED_TASKS) for name in names):
        return
    if not hasattr(collection, "expr") or hasattr(collection, "numblocks") or _is_unordered(collection):
        raise InputError(
            f"{subject} comes from a shuffle in dask, such as a merge, so its rows are in another order each time that "
            "it is computed; call persist() on the frame before you take features and labels from it, "
            "or write it with to_parquet() and give the folder"
        )


def _is_unordered(frame: Any) -> bool:
    """Return whether the dask frame's row order depends on a shuffle. A later sort without ties cancels a shuffle."""
    waiting, seen = [frame.optimize(fuse=False).expr], set()
    while waiting:
        step = waiting.pop()
        if type(step).__name__ in _UNORDERED_STEPS:
            return True
        if step._name not in seen and not _sorts_without_ties(step):
            seen.add(step._name)
            waiting += step.dependencies()
    return False


def _sorts_without_ties(step: Any) -> bool:
    if (kind := type(step).__name__) not in ("SortIndexBlockwise", "SortValuesBlockwise"):
        return False
    from dask.dataframe.dask_expr import new_collection

    columns = step.sort_kwargs["by"] if kind == "SortValuesBlockwise" else None
    return not new_collection(step).map_partitions(_has_ties, columns, meta=(None, bool)).compute().any()


def _has_ties(partition: Any, columns: Any) -> Any:
    import pandas as pd

    return pd.Series([partition.index.has_duplicates if columns is None else partition.duplicated(columns).any()])
