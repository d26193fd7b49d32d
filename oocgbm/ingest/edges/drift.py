"""Counts the values of appended rows that the store's bins were not made for."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from oocgbm.ingest.edges.category_counts import CategoryColumn
from oocgbm.ingest.edges.category_rule import CategoryLookup
from oocgbm.ingest.source import host_columns
from oocgbm_kernels.binning import ColumnSummary
from oocgbm_storage import MISSING_NAN, FeatureTable

OUTSIDE = "outside the range first binned"
UNSEEN = "of categories without a bin"
MISSING = "missing, and binned as zero"

_MOST_NAMED_FEATURES = 5
_STEP_CELLS = 1 << 18

# By kind: the number of values, and the first few features that have any.
DriftCounts = dict[str, tuple[int, list[int]]]


class DriftCheck:
    """It pickles. `features` are those that are read."""

    def __init__(self, table: FeatureTable, features: np.ndarray, wants_nan_bins: bool) -> None:
        self._features, is_numerical = features, ~table.categorical[features]
        self._low = np.where(is_numerical, table.minimum[features], -np.inf)
        self._high = np.where(is_numerical, table.maximum[features], np.inf)
        self._lacks_nan_bin = is_numerical & (table.missing[features] != MISSING_NAN) & wants_nan_bins
        self._lookups = {feature: CategoryLookup(values) for feature, values in table.categories.items()}

    def count(
        self,
        values: Any,
        positions: np.ndarray,
        run: np.ndarray,
        summary: ColumnSummary,
        categories: Iterable[CategoryColumn],
    ) -> DriftCounts:
        """Of one block. Its summary says which columns are worth a second look."""
        is_suspect = (summary.minimum < self._low[run]) | (summary.maximum > self._high[run])
        suspects = np.flatnonzero(is_suspect | (summary.has_nan & self._lacks_nan_bin[run]))
        chosen = run[suspects]
        outside, missing = np.zeros((2, len(chosen)), np.int64)
        step = max(1, _STEP_CELLS // max(len(chosen), 1))
        for start in range(0, len(values) if len(chosen) else 0, step):
            cells = host_columns(values[start : start + step], positions[suspects])
            outside += ((cells < self._low[chosen]) | (cells > self._high[chosen])).sum(axis=0)
            missing += np.isnan(cells).sum(axis=0) * self._lacks_nan_bin[chosen]

        counts: DriftCounts = {}
        for kind, found in ((OUTSIDE, outside), (MISSING, missing)):
            add_drift(counts, {kind: (int(found.sum()), self._features[chosen[found > 0]].tolist())})
        for column in categories:
            feature = int(self._features[column.feature])
            unseen = (self._lookups[feature].bins(column.codes, column.dictionary) == 0) & (column.codes >= 0)
            add_drift(counts, {UNSEEN: (int(unseen.sum()), [feature])})
        return counts


def add_drift(total: DriftCounts, more: DriftCounts) -> None:
    for kind, (count, features) in more.items():
        if count:
            before, known = total.get(kind, (0, []))
            total[kind] = (before + count, sorted({*known, *features})[:_MOST_NAMED_FEATURES])
