"""Turns LightGBM's mappers into a feature table, and says which of its bins each value of a column stands for."""

import numpy as np

from oocgbm.readers.lightgbm.fields import Damage
from oocgbm.readers.lightgbm.groups import Groups
from oocgbm.readers.lightgbm.header import Header
from oocgbm.runtime.user_text import quote
from oocgbm_storage import MISSING_NAN, MISSING_NONE, FeatureTable
from oocgbm_storage.feature_runs import expand_ranges
from oocgbm_storage.sparsity import choose_sparse

LEFT_OUT = -1
# The values of one mapper in its column.
VALUE_RANGE = np.dtype(
    [
        ("feature", "<i4"),  # or LEFT_OUT
        ("first", "<i8"),
        ("last", "<i8"),
        ("first_bin", "<i4"),  # the store's bin for the first value. The bins of the next values follow it
        ("last_bin", "<i4"),  # except that of the last
        ("other_bin", "<i4"),  # for all values outside the range
    ]
)
_STEP_FEATURES = 1 << 10


def convert_mappers(header: Header, groups: Groups, is_wanted: np.ndarray) -> tuple[FeatureTable, np.ndarray]:
    """Return the feature table, and each mapper's `VALUE_RANGE`. A feature that is not wanted gets a single bin."""
    mappers, used = groups.mappers, header.used
    bins, commonest, is_kept = mappers["bins"], mappers["commonest_bin"], is_wanted[used]
    is_categorical, missing = mappers["is_categorical"] == 1, mappers["missing"].copy()
    minimum, maximum = mappers["minimum"].copy(), mappers["maximum"].copy()
    starts = np.where(is_categorical, _starts(bins * is_categorical), _starts(bins * ~is_categorical))

    edge_counts, has_nan_bin = np.zeros(len(used), np.int32), missing == MISSING_NAN
    numerical = np.flatnonzero(~is_categorical)
    edge_counts[numerical] = _count_edges(groups.bounds, starts[numerical], (bins - has_nan_bin)[numerical])
    _refuse(header, ~is_categorical & ((edge_counts == 0) | ~(minimum <= maximum)), "bin edges")
    shifts, last_bins = np.zeros(len(used), np.int32), edge_counts - 1 + has_nan_bin

    categories = {}
    for place in np.flatnonzero(is_categorical).tolist():
        codes = groups.codes[starts[place] :][: bins[place]].tolist()
        if codes[0] == -1:
            codes, last_bins[place] = codes[1:], len(codes) - 1
        elif missing[place] == MISSING_NONE:
            # Older versions have no bin 0 for all other values. They put those in the last bin.
            shifts[place], last_bins[place] = 1, len(codes)
        else:
            codes, shifts[place], last_bins[place], missing[place] = codes[:-1], 1, 0, MISSING_NAN
        if min(codes, default=0) < 0 or len(set(codes)) < len(codes):
            _refuse(header, np.arange(len(used)) == place, "categories")
        minimum[place], maximum[place] = min(codes, default=0), max(codes, default=0)
        if is_kept[place]:
            categories[int(used[place])] = codes

    ranges = np.empty(len(used), VALUE_RANGE)
    counts, columns = bins - (commonest == 0), groups.columns
    before = _starts(counts)
    ranges["feature"] = np.where(is_kept, used, LEFT_OUT)
    ranges["first"] = 1 + before - np.repeat(before[columns["first_mapper"]], columns["mappers"])
    ranges["last"] = ranges["first"] + counts - 1
    ranges["first_bin"], ranges["last_bin"] = (commonest == 0) + shifts, last_bins
    ranges["other_bin"] = np.where(commonest == bins - 1, last_bins, commonest + shifts)

    def by_feature(of_mappers: np.ndarray, default: float = 0) -> np.ndarray:
        values = np.full(len(header.names), default, of_mappers.dtype)
        values[used[is_kept]] = of_mappers[is_kept]
        return values

    edges, offsets = _gather_edges(groups.bounds, by_feature(starts), by_feature(edge_counts, 1))
    commonest = by_feature(ranges["other_bin"])
    # The file does not tell how evenly a feature can be cut. LightGBM has already dropped those that cannot be.
    support = by_feature(np.full(len(used), 0.5))
    facts = (*map(by_feature, (missing, minimum, maximum)), commonest, support)
    table = FeatureTable.create(header.names, edges, offsets, *facts, categories=dict(sorted(categories.items())))
    return choose_sparse(table, commonest, by_feature(1 - mappers["commonest_share"])), ranges


def _starts(counts: np.ndarray) -> np.ndarray:
    return np.cumsum(counts, dtype=np.int64) - counts


def _count_edges(bounds: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return how many of each feature's `counts` bounds are edges, or 0 if they do not ascend to +inf.

    A feature with infinite values has a second bound of +inf, whose bin is always empty. A forced bound may repeat.
    """
    lasts = starts + np.maximum(counts, 1) - 1
    is_repeated = (counts > 1) & (bounds[lasts - 1] == np.inf)
    falls = np.flatnonzero(~(bounds[:-1] <= bounds[1:]))
    has_fall = falls.searchsorted(starts) < falls.searchsorted(lasts - is_repeated)
    return np.where((bounds[lasts] == np.inf) & ~has_fall, counts - is_repeated, 0)


def _gather_edges(bounds: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the `edges` and `edge_offsets` of features that have `counts` edges, from `starts` on in `bounds`."""
    offsets = np.r_[0, np.cumsum(counts, dtype=np.int64)]
    edges = np.full(offsets[-1], np.inf)
    for first in range(0, len(counts), _STEP_FEATURES):
        some = first + np.flatnonzero(counts[first : first + _STEP_FEATURES] > 1)
        edges[expand_ranges(offsets[some], counts[some])] = bounds[expand_ranges(starts[some], counts[some])]
    return edges, offsets


def _refuse(header: Header, is_damaged: np.ndarray, what: str) -> None:
    for feature in header.used[is_damaged][:1]:
        raise Damage(f"the {what} of the feature {quote(header.names[feature])} are impossible")
