"""Restates a model's splits in a store's bins, where that gives the predictions of the raw values."""

import numpy as np

from oocgbm.errors import InputError
from oocgbm.ingest.columns import find_model_columns
from oocgbm.ingest.source import Part, Schema, Source, default_name, quote
from oocgbm.model.ensemble import Model
from oocgbm.model.forest import CATEGORY_RULE, LEFT, MISSING, RIGHT, ZERO_BAND, ZERO_RULE, Forest
from oocgbm.params import Params
from oocgbm_storage import MISSING_NAN, FeatureTable

_REMEDY = "bin the data with reference= the training store, or predict from the raw data"


def forest_on_bins(model: Model, features: FeatureTable, store_name: str) -> Forest:
    """A forest whose columns are the store's features, and whose values are their bins."""
    forest = Forest.from_model(model)
    splits = forest.splits
    model_feature = splits["column"].astype(np.int64)
    threshold = model.join_trees("threshold", np.float64)
    feature = _match_features(model, model_feature, features, store_name)

    def refuse(failing: np.ndarray, reason: str) -> None:
        for split in np.flatnonzero(failing)[:1]:
            name = model.feature_names[model_feature[split]]
            cause = reason.format(threshold=float(threshold[split]))
            raise InputError(f"the model does not fit {store_name}: on feature {quote(name)}, {cause}; {_REMEDY}")

    refuse(splits["rule"] == CATEGORY_RULE, "it splits by category, which numerical bins cannot tell apart")
    refuse(features.categorical[feature], "it has a threshold, but the store has categories")
    first_edge = features.edge_offsets[feature]
    threshold_bin = _find_bins(features, feature, threshold)
    refuse(features.edges[first_edge + threshold_bin] != threshold, "its threshold {threshold!r} is not a bin edge")

    # Without a bin of their own, missing values share the bin of zero. So may small values, when zero is missing.
    children = splits["children"]
    zero_bin = _find_bins(features, feature, np.zeros(len(feature)))
    zero_goes_with_missing = children[:, MISSING] == np.where(threshold >= 0, children[:, LEFT], children[:, RIGHT])
    zero_is_missing = splits["rule"] == ZERO_RULE
    has_nan_bin = features.missing[feature] == MISSING_NAN
    refuse(
        ~has_nan_bin & ~zero_is_missing & ~zero_goes_with_missing,
        "it parts missing values from zero, but the store has no bin for them",
    )
    # The feature's minimum and maximum prove nothing here: they may be a reference's.
    below = np.where(zero_bin > 0, features.edges[first_edge + zero_bin - 1], -np.inf)
    above = features.edges[first_edge + zero_bin]
    refuse(
        zero_is_missing & ~zero_goes_with_missing & ((below < -ZERO_BAND) | (above > ZERO_BAND)),
        "it takes zero for missing, but zero has no bin of its own",
    )

    splits["column"] = feature
    splits["threshold"] = threshold_bin
    splits["largest"] = features.num_bins[feature] - 1 - has_nan_bin
    splits["zero"] = zero_bin
    return forest


def _match_features(model: Model, used: np.ndarray, features: FeatureTable, store_name: str) -> np.ndarray:
    """Where the model's features are in the store, by the rule for the columns of a table."""
    is_named = any(name != default_name(index) for index, name in enumerate(features.names))
    schema = Schema(store_name, len(features), features.names if is_named else None)
    parts: list[Part] = []
    without_rows = Source(schema, lambda: (part for part in parts))
    return find_model_columns(without_rows, Params(), model.feature_names, used, model.label_index)


def _find_bins(features: FeatureTable, feature: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The bin of each value in its own feature, by one bisection of them all."""
    first = features.edge_offsets[feature]
    low, high = first, features.edge_offsets[feature + 1] - 1
    while (low < high).any():
        middle = (low + high) // 2
        is_above = values > features.edges[middle]
        low, high = np.where(is_above, middle + 1, low), np.where(is_above, high, middle)
    return low - first
