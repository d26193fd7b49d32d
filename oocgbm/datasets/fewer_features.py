"""Describes a store that has only some of another's features: its feature table, `binning` and column record."""

import dataclasses
import re
from typing import Any, NamedTuple

import numpy as np

from oocgbm.datasets.store_columns import LEFT_OUT
from oocgbm.model.column_record import ColumnRecord
from oocgbm.params.kinds import BY_NAME
from oocgbm.params.recorded import COLUMN_NAMES, DROPS_COLUMNS, with_categories_of, with_max_bins_of
from oocgbm.params.table import KEEPING_PARAMETERS
from oocgbm.readers.source import has_own_names
from oocgbm_storage import MISSING_NONE, FeatureTable

# These entries of `binning` list features that may be gone. The feature table shows what they did to the others.
_STALE = (LEFT_OUT, "ignore_column", "use_columns", "categorical_feature")
_NUMBERED = ("label_column", "weight_column", "group_column", "init_score_column", *KEEPING_PARAMETERS, "keep_columns")


class Description(NamedTuple):
    """All that a store records of its columns."""

    table: FeatureTable
    binning: dict[str, Any]
    record: ColumnRecord


def with_only(whole: Description, used: np.ndarray) -> tuple[Description, np.ndarray]:
    """Return the description of a store with only the features `used` (ascending), and their numbers in it.

    Features that have names are dropped. Those without are known by their positions alone, so they stay, unused.
    """
    whole = whole._replace(binning={key: value for key, value in whole.binning.items() if key not in _STALE})
    if not has_own_names(whole.table.names):
        return _with_others_unused(whole, used), used
    # Later input is searched for the weights and the query ids by the names of their features.
    roles = [feature for features in whole.binning.get("role_features", {}).values() for feature in features]
    staying = np.union1d(used, np.array(roles, np.int64))
    return _without_others(whole, staying), staying.searchsorted(used)


def _with_others_unused(whole: Description, used: np.ndarray) -> Description:
    table, binning, record = whole
    unused = FeatureTable.create(["unused"], [np.inf], [0, 1], [MISSING_NONE], [0], [0], [0], [0])
    places = np.full(len(table), len(table))
    places[used] = used
    fewer = dataclasses.replace(FeatureTable.join([table, unused]).take(places), names=table.names)
    assert record.unread is not None
    unread = np.union1d(record.unread, np.flatnonzero(places == len(table)))
    fewer_record = dataclasses.replace(
        record.renumbered(used, used), unread=unread, left_out=record.left_out, row_numbers=record.row_numbers
    )
    return Description(fewer, with_categories_of(binning, used, used), fewer_record)


def _without_others(whole: Description, staying: np.ndarray) -> Description:
    """Describe the store that an input with only the features `staying`, and all other kinds of column, would give."""
    table, binning, record = whole
    others = sorted(record.left_out)

    def shifted(number: int) -> int:
        """Return the new number of a column that stays. Like the old one, it does not count the label."""
        others_before = int(np.searchsorted(others, number))
        return int(staying.searchsorted(number - others_before)) + others_before

    numbers = np.arange(len(staying))
    binning = with_max_bins_of(with_categories_of(binning, staying, numbers), staying) | {DROPS_COLUMNS: True}
    for key in (key for key in _NUMBERED if key in binning and not binning[key].startswith(BY_NAME)):
        binning[key] = re.sub(r"\d+", lambda number: str(shifted(int(number[0]))), binning[key])
    if "label_index" in binning:
        binning["label_index"] = shifted(binning["label_index"])
    if "kept_numbers" in binning:
        binning["kept_numbers"] = {name: shifted(number) for name, number in binning["kept_numbers"].items()}
    if roles := binning.get("role_features"):
        binning["role_features"] = {role: staying.searchsorted(some).tolist() for role, some in roles.items()}
    if names := binning.get(COLUMN_NAMES):
        # Appended features have no entry in that list.
        binning[COLUMN_NAMES] = [names[feature] for feature in staying[staying < len(names)].tolist()]
    fewer_record = dataclasses.replace(
        record.renumbered(staying, numbers),
        left_out=tuple(map(shifted, record.left_out)),
        row_numbers=tuple(map(shifted, record.row_numbers)),
    )
    return Description(table.take(staying), binning, fewer_record)
