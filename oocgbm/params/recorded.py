"""Converts binning parameters to and from `Store.binning`, the JSON dict in which a store records how it was binned."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from oocgbm.params import Params
from oocgbm_storage import Store

# A list for a wide table repeats a few numbers, so `max_bin_by_feature` is recorded as text such as "15*9998,255,63".
_MAX_BIN_RUNS = "max_bin_runs"
_CATEGORY_LISTS = "pandas_categories"
COLUMN_NAMES = "column_names"
# This key is there if `rewrite` has dropped some of the features that the input had.
DROPS_COLUMNS = "drops_columns"
_MOST_NUMBERS_SHOWN, _MOST_CHARACTERS_SHOWN = 10, 200


def to_record(binning: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `binning` parameters as `Store.binning` saves them, with `max_bin_by_feature` run-length encoded."""
    record = dict(binning)
    runs = [(bins, len(list(run))) for bins, run in itertools.groupby(record.pop("max_bin_by_feature"))]
    if runs:
        record[_MAX_BIN_RUNS] = ",".join(f"{bins}*{count}" if count > 1 else str(bins) for bins, count in runs)
    return record


def recorded_binning(store: Store) -> dict[str, Any]:
    """Return the parameters that `store` was binned with, like `Params.for_binning`. Unrecorded ones get defaults."""
    binning = {name: store.binning.get(name, default) for name, default in Params().for_binning().items()}
    return binning | {"max_bin_by_feature": tuple(_max_bins(store.binning))}


def _max_bins(record: Mapping[str, Any]) -> list[int]:
    by_feature = []
    for run in filter(None, record.get(_MAX_BIN_RUNS, "").split(",")):
        bins, _, count = run.partition("*")
        by_feature += [int(bins)] * int(count or 1)
    return by_feature


def with_categories_of(record: Mapping[str, Any], old: np.ndarray, new: np.ndarray) -> dict[str, Any]:
    """Return the `Store.binning` `record` with only the pandas categories of the features `old`, numbered `new`."""
    lists = record.get(_CATEGORY_LISTS, {})
    staying = np.flatnonzero(np.isin(old, list(map(int, lists))))
    others = {key: value for key, value in record.items() if key != _CATEGORY_LISTS}
    return others | lists_record({int(new[place]): lists[str(old[place])] for place in staying})


def with_max_bins_of(record: Mapping[str, Any], features: np.ndarray) -> dict[str, Any]:
    """Return the `Store.binning` `record` with only the items of `max_bin_by_feature` that belong to `features`."""
    by_feature = _max_bins(record)
    return to_record({**record, "max_bin_by_feature": np.take(by_feature, features).tolist() if by_feature else ()})


def recorded_lists(store: Store) -> dict[int, list[Any]]:
    """Return `{feature index: pandas' list of categories}` for the features binned from pandas category columns."""
    return {int(feature): values for feature, values in store.binning.get(_CATEGORY_LISTS, {}).items()}


def lists_record(lists: Mapping[int, list[Any]]) -> dict[str, Any]:
    """Return the entry of `Store.binning` that saves `lists`, `{feature index: pandas categories}`, or {} if empty."""
    return {_CATEGORY_LISTS: {str(feature): lists[feature] for feature in sorted(lists)}} if lists else {}


def side_by_side(parts: Sequence[tuple[Mapping[str, Any], int]]) -> dict[str, Any]:
    """Return the `Store.binning` entries for a store whose features were binned in several separate `parts`.

    Each part is (binning parameters, number of features). Features keep their own part's `max_bin`. All the other
    parameters are the first part's.
    """
    first = parts[0][0]
    max_bins = tuple(bins for part, count in parts for bins in part["max_bin_by_feature"] or [part["max_bin"]] * count)
    needs_list = any(part["max_bin_by_feature"] or part["max_bin"] != first["max_bin"] for part, _ in parts)
    return to_record({**first, "max_bin_by_feature": max_bins if needs_list else ()})


def show_setting(name: str, value: Any) -> str:
    """Return `name=value` for a message, with a long list shortened."""
    if isinstance(value, tuple):
        more = f",... ({len(value):,} numbers)" * (len(value) > _MOST_NUMBERS_SHOWN)
        value = ",".join(map(str, value[:_MOST_NUMBERS_SHOWN])) + more
    if isinstance(value, str) and len(value) > _MOST_CHARACTERS_SHOWN:
        value = value[:_MOST_CHARACTERS_SHOWN] + "..."
    return f"{name}={value}"


def show_history(name: str, value: Any) -> str:
    """Return "with name=value" or "without name", to finish the sentence "The store was binned ..."."""
    return f"without {name}" if value in ("", ()) else f"with {show_setting(name, value)}"
