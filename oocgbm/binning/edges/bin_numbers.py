"""How the bin numbers of one feature table translate into those of another with the same features."""

import numpy as np

from oocgbm.binning.edges.growth_rule import old_rows_bins
from oocgbm_storage import MISSING_NAN, FeatureTable
from oocgbm_storage.renumbering import NO_BIN, BinNumbers

_STEP_FEATURES = 1 << 12


def numbers_after_growth(old: FeatureTable, grown: FeatureTable) -> BinNumbers:
    """Maps each bin of `old` to the bin of `grown` that its stored rows go to. Unchanged features are left out."""
    numbers, changed = {}, np.flatnonzero(~old.categorical & (grown.categorical | (old.num_bins != grown.num_bins)))
    for feature in np.setdiff1d(changed, _growing_at_the_top(old, grown, changed), assume_unique=True).tolist():
        bins = np.full(old.num_bins[feature], grown.nan_bins[feature], np.int32)
        if not grown.categorical[feature]:
            edges = old.edges_of(feature)
            low, high = old.minimum[feature], old.maximum[feature]
            bins[: len(edges)] = old_rows_bins(edges, low, high, grown.edges_of(feature))
        if (bins != np.arange(len(bins))).any():
            numbers[feature] = bins
    return numbers


def _growing_at_the_top(old: FeatureTable, grown: FeatureTable, features: np.ndarray) -> np.ndarray:
    """Returns those of `features`, all numerical in `old`, whose new bins all come after those of the stored rows."""
    features = features[~grown.categorical[features] & (old.missing[features] != MISSING_NAN)]
    old_last = old.edge_offsets[features + 1] - 1
    last = grown.edge_offsets[features] + old.num_bins[features] - 1
    keeps_lower_edges = (old.num_bins[features] == 1) | (grown.edges[last - 1] == old.edges[old_last - 1])
    return features[keeps_lower_edges & (grown.edges[last] >= old.maximum[features])]


def exact_numbers(given: FeatureTable, wanted: FeatureTable) -> BinNumbers | None:
    """Maps each bin of `given` to the bin of `wanted` that covers it, or to NO_BIN if `wanted` splits that bin.

    Equal features are left out. Returns None unless each feature's edges or categories in one table extend the other's.
    """
    numbers = {}
    for feature in _differing_features(given, wanted):
        if given.categorical[feature] or wanted.categorical[feature]:
            bins = _category_numbers(given, wanted, feature)
        else:
            bins = _edge_numbers(given, wanted, feature)
        if bins is None:
            return None
        numbers[feature] = bins
    return numbers


def _differing_features(given: FeatureTable, wanted: FeatureTable) -> list[int]:
    counts = np.diff(given.edge_offsets)
    differs = (given.num_bins != wanted.num_bins) | (counts != np.diff(wanted.edge_offsets))
    for first in range(0, len(given), _STEP_FEATURES):
        some = first + np.flatnonzero(~differs[first : first + _STEP_FEATURES])
        owners = np.repeat(some, counts[some])
        places = np.arange(len(owners)) - np.repeat(np.cumsum(counts[some]) - counts[some], counts[some])
        edges = [table.edges[table.edge_offsets[owners] + places] for table in (given, wanted)]
        differs[owners[edges[0] != edges[1]]] = True
    for feature, values in given.categories.items():
        differs[feature] |= values != wanted.categories.get(feature)
    return np.flatnonzero(differs).tolist()


def _edge_numbers(given: FeatureTable, wanted: FeatureTable, feature: int) -> np.ndarray | None:
    edges, target = given.edges_of(feature), wanted.edges_of(feature)
    if len(np.union1d(edges, target)) > max(len(edges), len(target)):
        return None
    lowest = np.append(0, np.searchsorted(target, edges[:-1], "right"))
    bins = np.where(lowest == np.searchsorted(target, edges), lowest, NO_BIN)
    if given.missing[feature] == MISSING_NAN:
        return np.append(bins, wanted.nan_bins[feature])
    if wanted.missing[feature] == MISSING_NAN:
        bins[given.zero_bins[feature]] = NO_BIN
    return bins


def _category_numbers(given: FeatureTable, wanted: FeatureTable, feature: int) -> np.ndarray | None:
    values, target = given.categories.get(feature), wanted.categories.get(feature)
    if values is None:
        return None
    if target is None:
        # The column was empty in the rows of `wanted`.
        is_empty = len(wanted.edges_of(feature)) == 1
        return np.full(len(values) + 1, wanted.nan_bins[feature]) if is_empty else None
    shared = min(len(values), len(target))
    if values[:shared] != target[:shared]:
        return None
    bins = np.append(np.arange(shared + 1), np.zeros(len(values) - shared, np.int64))
    bins[0] = NO_BIN if len(target) > shared else 0
    return bins
