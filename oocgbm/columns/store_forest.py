"""Translates a model's splits to a store's features and bins, and refuses a store that would change its predictions."""

import dataclasses
import functools
import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from oocgbm.columns.frame_codes import Lists
from oocgbm.columns.model_categories import distinct_names, spellings, value_lists
from oocgbm.columns.model_columns import find_model_features, misfit_error, present_features
from oocgbm.model.ensemble import Model, category_codes, has_names
from oocgbm.model.forest import Forest
from oocgbm.model.on_bins import Misfit, place_thresholds, with_sets_of_bins
from oocgbm.model.tree import CATEGORICAL, Tree, join_sets, members_of
from oocgbm.readers.values.strings import numbers_of
from oocgbm.runtime.user_text import quote
from oocgbm_kernels.forest_records import CATEGORY_RULE
from oocgbm_storage import FeatureTable


def forest_on_bins(
    model: Model, features: FeatureTable, store_name: str, store_lists: Lists, *, may_grow: bool = False
) -> Forest:
    """Returns the model as a forest that reads the store's features, and compares their bins instead of values.

    Categorical splits hold sets of bins, never with bin 0. `store_lists` has the store's pandas categories by feature.
    With `may_grow`, which is for continued training, the store may have more pandas categories than the model.
    """
    forest = Forest.from_model(model)
    splits = forest.splits
    model_feature = splits["column"].astype(np.int64)
    splits["column"] = find_model_features(model, store_name, features.names, model_feature)
    misfit = functools.partial(misfit_error, model, store_name)
    place_thresholds(forest, model, features, misfit)

    def text_features() -> list[int]:
        places = present_features(model, store_name, features.names)
        return places.features_in(
            [*(place for place in features.categories if has_names(features, place)), *store_lists]
        )

    has_lists = CATEGORY_RULE in splits["rule"] or model.pandas_features or store_lists
    lists = value_lists(model, text_features) if has_lists else {}
    columns = dict(zip(model_feature.tolist(), splits["column"].tolist(), strict=True)) if has_lists else {}
    for feature, column in columns.items():
        trained, stored = lists.get(feature), store_lists.get(column)
        if feature not in model.categories and (cause := _other_meaning(trained, stored, features, column, may_grow)):
            raise misfit(feature, cause)

    def bin_finder(feature: int) -> Callable[[int], int]:
        column = columns[feature]
        return _bin_finder(model, feature, lists.get(feature), features, column, store_lists.get(column), misfit)

    return with_sets_of_bins(forest, model_feature, bin_finder)


def trees_for_store(model: Model, features: FeatureTable, store_name: str, store_lists: Lists) -> list[Tree]:
    """Returns the model's trees in the feature numbers and category codes that training on this store uses."""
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
    trained: list[Any] | None, stored: list[Any] | None, features: FeatureTable, column: int, may_grow: bool
) -> str | None:
    """Returns why the model's (`trained`) and store's (`stored`) pandas categories clash in `column`, or None."""
    if trained is None:
        # To continue a model, a frame's codes are taken as they come, as in LightGBM.
        if stored is not None and not may_grow and _could_be_values(stored):
            return "it takes plain numbers, but the store has the codes of a category column"
    elif stored is None:
        if not has_names(features, column) and _could_be_values(trained):
            return "the store's numbers may be its categories, and not their codes"
    elif not features.categorical[column]:
        shared = min(len(trained), len(stored)) if may_grow else len(stored)
        if trained[:shared] != stored[:shared]:
            return "it has other categories than the store, or has them in another order"
    return None


def _could_be_values(values: list[Any]) -> bool:
    """Returns whether these categories are all numbers, but not 0, 1, 2, ..., so that values and codes get confused."""
    names = [name or "" for name in spellings(values)]
    return names != list(map(str, range(len(names)))) and not numbers_of(pa.array(names, pa.large_string()))[1].any()


def _bin_finder(
    model: Model,
    feature: int,
    model_list: list[Any] | None,
    features: FeatureTable,
    column: int,
    store_list: list[Any] | None,
    misfit: Misfit,
) -> Callable[[int], int]:
    """Returns a function from the model's category code of `feature` to its bin in the store's feature `column`."""
    if not features.categorical[column]:
        raise misfit(feature, "it splits by category, which numerical bins cannot tell apart")
    values: list[Any] = features.categories[column]
    names: list[Any] | None = model.categories.get(feature)
    if store_list is not None and (model_list is not None or names is not None):
        known = store_list if names is None else spellings(store_list)
        values, names = [known[code] if code < len(known) else None for code in values], names or model_list
    elif has_names(features, column) and model_list is not None:
        names = distinct_names(model_list, model.feature_names[feature])
    elif values and has_names(features, column) != (names is not None):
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
