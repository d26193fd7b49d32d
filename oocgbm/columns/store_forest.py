"""Restates a model's splits in a store's bins, where that gives the predictions of the raw values."""

import dataclasses
import functools
import unicodedata
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from oocgbm.columns.model_categories import distinct_names, spellings, value_lists
from oocgbm.columns.model_columns import find_model_columns, misfit_error, present_columns, table_of_features
from oocgbm.model.ensemble import Model, category_codes, has_names
from oocgbm.model.forest import CATEGORY_RULE, Forest
from oocgbm.model.on_bins import Misfit, place_thresholds, with_sets_of_bins
from oocgbm.model.tree import CATEGORICAL, Tree, join_sets, members_of
from oocgbm.params import Params
from oocgbm.readers.source import Source
from oocgbm.runtime.user_text import quote
from oocgbm_storage import FeatureTable

_Lists = Mapping[int, list[Any]]


def forest_on_bins(
    model: Model, features: FeatureTable, store_name: str, store_lists: _Lists, *, may_grow: bool = False
) -> Forest:
    """A forest whose columns are the store's features, and whose values are their bins.

    The set of a categorical split then holds bins too, and never bin 0. `store_lists` are its `recorded_lists`. If the
    model `may_grow`, it will take on the further values in them.
    """
    forest = Forest.from_model(model)
    splits = forest.splits
    model_feature = splits["column"].astype(np.int64)
    store = table_of_features(store_name, features.names)
    splits["column"] = find_model_columns(store, Params(), model.feature_names, model_feature)
    misfit = functools.partial(misfit_error, model, store_name)

    by_category = splits["rule"] == CATEGORY_RULE
    thresholds = model.join_trees("threshold", np.float64)[~by_category]
    splits[~by_category] = place_thresholds(
        splits[~by_category], thresholds, model_feature[~by_category], features, misfit
    )
    has_lists = by_category.any() or model.pandas_features or store_lists
    lists = value_lists(model, lambda: _text_features(model, features, store, store_lists)) if has_lists else {}
    columns = dict(zip(model_feature.tolist(), splits["column"].tolist(), strict=True)) if has_lists else {}
    for feature, column in columns.items():
        own, stored = lists.get(feature), store_lists.get(column)
        if feature not in model.categories and (cause := _other_meaning(own, stored, features, column, may_grow)):
            raise misfit(feature, cause)

    def bin_finder(feature: int) -> Callable[[int], int]:
        column = columns[feature]
        return _bin_finder(model, feature, lists.get(feature), features, column, store_lists.get(column), misfit)

    return with_sets_of_bins(forest, model_feature, bin_finder)


def trees_for_store(model: Model, features: FeatureTable, store_name: str, store_lists: _Lists) -> list[Tree]:
    """The model's trees in the feature numbers and category codes of a model that is trained on this store."""
    forest = forest_on_bins(model, features, store_name, store_lists, may_grow=True)
    codes_of = functools.cache(functools.partial(category_codes, features))
    trees = []
    for index, tree in enumerate(model.trees):
        splits = forest.splits[forest.first_splits[index] : forest.first_splits[index + 1]]
        tree = dataclasses.replace(tree, split_feature=splits["column"].astype(np.int32))
        by_category = tree.decision_type & CATEGORICAL != 0
        if by_category.any():
            sets = [
                codes_of(int(split["column"]))[members_of(forest.set_starts, forest.set_words, split["threshold"]) - 1]
                for split in splits[by_category]
            ]
            tree.threshold = np.where(by_category, np.cumsum(by_category) - 1, tree.threshold)
            tree.cat_boundaries, tree.cat_threshold = join_sets(sets)
        trees.append(tree)
    return trees


def _other_meaning(
    own: list[Any] | None, stored: list[Any] | None, features: FeatureTable, column: int, may_grow: bool
) -> str | None:
    """Why the numbers in a store's column may not be the model's, given the lists of values that each has for it."""
    if own is None:
        # To continue a model, a frame's codes are taken as they come, as in LightGBM.
        if stored is not None and not may_grow and _could_be_values(stored):
            return "it takes plain numbers, but the store has the codes of a category column"
    elif stored is None:
        if not has_names(features, column) and _could_be_values(own):
            return "the store's numbers may be its categories, and not their codes"
    elif not features.categorical[column]:
        shared = min(len(own), len(stored)) if may_grow else len(stored)
        if own[:shared] != stored[:shared]:
            return "it has other categories than the store, or has them in another order"
    return None


def _could_be_values(values: list[Any]) -> bool:
    """Whether a column of numbers might hold these themselves, and so mean something else than their codes."""
    from oocgbm.readers.values.strings import numbers_of

    names = [name or "" for name in spellings(values)]
    return names != list(map(str, range(len(names)))) and not numbers_of(pa.array(names, pa.large_string()))[1].any()


def _bin_finder(
    model: Model,
    feature: int,
    own_list: list[Any] | None,
    features: FeatureTable,
    in_store: int,
    store_list: list[Any] | None,
    misfit: Misfit,
) -> Callable[[int], int]:
    """Gives the bin of a category that goes left. In bin 0 it would go right, with the missing values."""
    if not features.categorical[in_store]:
        raise misfit(feature, "it splits by category, which numerical bins cannot tell apart")
    values: list[Any] = features.categories[in_store]
    names: list[Any] | None = model.categories.get(feature)
    if store_list is not None and (own_list is not None or names is not None):
        known = store_list if names is None else spellings(store_list)
        values, names = [known[code] if code < len(known) else None for code in values], names or own_list
    elif has_names(features, in_store) and own_list is not None:
        names = distinct_names(own_list, model.feature_names[feature])
    elif values and has_names(features, in_store) != (names is not None):
        kinds = ("numbers", "text") if names is None else ("text", "numbers")
        raise misfit(feature, "its categories are {}, but the store's are {}".format(*kinds))
    # Earlier releases kept a name in the Unicode form that it came in.
    bins = {_composed(value): index for index, value in enumerate(values, 1)}
    bins |= {value: index for index, value in enumerate(values, 1)}

    def find(code: int) -> int:
        category = names[code] if names is not None and code < len(names) else code
        category = category if category in bins else _composed(category)
        if category not in bins:
            raise misfit(feature, f"its category {quote(str(category))} has no bin of its own")
        return bins[category]

    return find


def _composed(value: Any) -> Any:
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value


def _text_features(model: Model, features: FeatureTable, store: Source, store_lists: _Lists) -> list[int]:
    """The model's features whose categories are text in the store, or came from a frame."""
    places = present_columns(store, Params(), model.feature_names)
    return [feature for feature, place in places.items() if has_names(features, place) or place in store_lists]
