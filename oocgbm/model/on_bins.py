"""Restates the thresholds and category codes of a model's splits as the bins of a store."""

import functools
from collections.abc import Callable

import numpy as np

from oocgbm.errors import InputError
from oocgbm.model.ensemble import Model, category_codes
from oocgbm.model.forest import Forest
from oocgbm.model.tree import join_sets, members_of
from oocgbm_kernels.forest_records import CATEGORY_RULE, LEFT, MISSING, RIGHT, ZERO_BAND, ZERO_RULE
from oocgbm_storage import MISSING_NAN, MISSING_ZERO, FeatureTable

Misfit = Callable[[int, str], InputError]
"""A function that makes the error to raise, given a feature's number in the model and the cause."""


def place_thresholds(forest: Forest, model: Model, features: FeatureTable, misfit: Misfit) -> None:
    """Replace `forest`'s thresholds with bin numbers of `features`. Raise `misfit(...)` if a row could change sides."""
    has_threshold = forest.splits["rule"] != CATEGORY_RULE
    splits, threshold = forest.splits[has_threshold], model.join_trees("threshold", np.float64)[has_threshold]

    def refuse(failing: np.ndarray, reason: str) -> None:
        for split in np.flatnonzero(failing)[:1]:
            model_feature = model.join_trees("split_feature", np.int64)[has_threshold][split]
            raise misfit(model_feature, reason.format(threshold=float(threshold[split])))

    feature = splits["column"].astype(np.int64)
    refuse(features.categorical[feature], "it has a threshold, but the store has categories")
    first_edge = features.edge_offsets[feature]
    threshold_bin = _find_bins(features, feature, threshold)
    refuse(features.edges[first_edge + threshold_bin] != threshold, "its threshold {threshold!r} is not a bin edge")

    # Missing values without a bin of their own share zero's bin. With `zero_as_missing`, values near 0 may too.
    children = splits["children"]
    zero_goes_with_missing = children[:, MISSING] == np.where(threshold >= 0, children[:, LEFT], children[:, RIGHT])
    zero_is_missing = splits["rule"] == ZERO_RULE
    has_nan_bin = features.missing[feature] == MISSING_NAN
    refuse(
        ~has_nan_bin & ~zero_is_missing & ~zero_goes_with_missing,
        "it parts missing values from zero, but the store has no bin for them",
    )
    # The minimum and maximum may come from a reference store. They bound this bin only if it holds the missing values.
    below, above = features.bounds_of_zero(feature)
    has_own_range = features.missing[feature] == MISSING_ZERO
    below = np.where(has_own_range, np.maximum(below, features.minimum[feature]), below)
    above = np.where(has_own_range, np.minimum(above, features.maximum[feature]), above)
    refuse(
        zero_is_missing & ~zero_goes_with_missing & ((below < -ZERO_BAND) | (above > ZERO_BAND)),
        "it takes zero for missing, but zero has no bin of its own",
    )

    splits["threshold"] = threshold_bin
    splits["largest"] = features.num_bins[feature] - 1 - has_nan_bin
    splits["zero"] = features.zero_bins[feature]
    forest.splits[has_threshold] = splits


def _find_bins(features: FeatureTable, feature: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the bin of each `values[i]` in the feature `feature[i]`, by one vectorised binary search."""
    first = features.edge_offsets[feature]
    low, high = first, features.edge_offsets[feature + 1] - 1
    while (low < high).any():
        middle = (low + high) // 2
        is_above = values > features.edges[middle]
        low, high = np.where(is_above, middle + 1, low), np.where(is_above, high, middle)
    return low - first


def own_forest_on_bins(model: Model, features: FeatureTable) -> Forest:
    """Return a forest that predicts from bins. `model` must number its features and categories as `features` does."""

    def misfit(feature: int, cause: str) -> InputError:
        return InputError(f"the trees do not fit the store: on feature {feature}, {cause}")

    forest = Forest.from_model(model)
    place_thresholds(forest, model, features, misfit)

    def bin_finder(feature: int) -> Callable[[int], int]:
        return {code: index for index, code in enumerate(category_codes(features, feature).tolist(), 1)}.__getitem__

    return with_sets_of_bins(forest, forest.splits["column"], bin_finder)


def with_sets_of_bins(
    forest: Forest, model_feature: np.ndarray, bin_finder: Callable[[int], Callable[[int], int]]
) -> Forest:
    """Return `forest` with bins in place of the category codes in its splits.

    `model_feature` holds each split's feature in the model. `bin_finder(feature)` gives a function from code to bin.
    """
    splits, finder_of = forest.splits, functools.cache(bin_finder)
    by_category = np.flatnonzero(splits["rule"] == CATEGORY_RULE)
    if not len(by_category):
        return forest
    sets = []
    for split in by_category.tolist():
        bin_of = finder_of(int(model_feature[split]))
        codes = members_of(forest.set_starts, forest.set_words, int(splits["threshold"][split]))
        sets.append(np.array([bin_of(code) for code in codes.tolist()], np.int64))
    splits["threshold"][by_category] = np.arange(len(sets))
    set_starts, set_words = join_sets(sets)
    return forest._replace(set_starts=set_starts, set_words=set_words)
