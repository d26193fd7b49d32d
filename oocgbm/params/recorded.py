"""The binning parameters as a store records them."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from oocgbm.params import Params
from oocgbm_storage import Store

# A list for a wide table repeats a few numbers, so `max_bin_by_feature` is recorded as text such as "15*9998,255,63".
RUNS = "max_bin_runs"
LISTS = "pandas_categories"
COLUMN_NAMES = "column_names"
_MOST_NUMBERS_SHOWN = 10


def to_record(binning: Mapping[str, Any]) -> dict[str, Any]:
    """`binning` is as `Params.for_binning` gives it."""
    record = dict(binning)
    runs = [(bins, len(list(run))) for bins, run in itertools.groupby(record.pop("max_bin_by_feature"))]
    if runs:
        record[RUNS] = ",".join(f"{bins}*{count}" if count > 1 else str(bins) for bins, count in runs)
    return record


def recorded_binning(store: Store) -> dict[str, Any]:
    """The inverse of `to_record`. A store from before a parameter existed was binned with its default."""
    record, by_feature = store.binning, []
    for run in filter(None, record.get(RUNS, "").split(",")):
        bins, _, count = run.partition("*")
        by_feature += [int(bins)] * int(count or 1)
    binning = {name: record.get(name, default) for name, default in Params().for_binning().items()}
    return binning | {"max_bin_by_feature": tuple(by_feature)}


def recorded_lists(store: Store) -> dict[int, list[Any]]:
    """By feature that was binned as the codes of a frame's category column, its values by code."""
    return {int(feature): values for feature, values in store.binning.get(LISTS, {}).items()}


def lists_record(lists: Mapping[int, list[Any]]) -> dict[str, Any]:
    return {LISTS: {str(feature): lists[feature] for feature in sorted(lists)}} if lists else {}


def side_by_side(parts: Sequence[tuple[Mapping[str, Any], int]]) -> dict[str, Any]:
    """The record of features that were binned apart. Each part has its parameters, and its number of features."""
    first = parts[0][0]
    max_bins = tuple(bins for own, count in parts for bins in own["max_bin_by_feature"] or [own["max_bin"]] * count)
    needs_list = any(own["max_bin_by_feature"] or own["max_bin"] != first["max_bin"] for own, _ in parts)
    return to_record({**first, "max_bin_by_feature": max_bins if needs_list else ()})


def show_setting(name: str, value: Any) -> str:
    """`name=value` for a message."""
    if isinstance(value, tuple):
        more = f",... ({len(value):,} numbers)" * (len(value) > _MOST_NUMBERS_SHOWN)
        value = ",".join(map(str, value[:_MOST_NUMBERS_SHOWN])) + more
    return f"{name}={value}"


def show_history(name: str, value: Any) -> str:
    """How a store "was binned ..."."""
    return f"without {name}" if value in ("", ()) else f"with {show_setting(name, value)}"
