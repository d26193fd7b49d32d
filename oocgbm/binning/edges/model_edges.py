"""For `bin input_model=`: adds the edges and categories that a model needs to be applied to the store."""

import dataclasses
from collections import defaultdict
from typing import Any

import numpy as np

from oocgbm.binning.edges.categories import MOST_CATEGORIES
from oocgbm.binning.edges.forced_bins import ForcedBounds
from oocgbm.columns.model_categories import category_names, value_lists
from oocgbm.columns.model_columns import (
    find_model_features,
    present_features,
)
from oocgbm.columns.roles import ColumnRoles
from oocgbm.errors import InputError, ParameterError
from oocgbm.model.ensemble import Model
from oocgbm.model.forest import Forest
from oocgbm.model.pandas_categories import split_by_category
from oocgbm.model.tree import members_of
from oocgbm.runtime.user_text import quote
from oocgbm_kernels.forest_records import CATEGORY_RULE, LEFT, MISSING, RIGHT, ZERO_BAND, ZERO_RULE
from oocgbm_storage import MISSING_NAN, FeatureTable
from oocgbm_storage.features import MOST_BINS
from oocgbm_storage.locations import Location

_AROUND_ZERO = [-ZERO_BAND, ZERO_BAND]


class ModelNeeds:
    """The edges, categories and NaN bins that a model's splits need, by the feature numbers of the new store."""

    def __init__(self, model: Model, path: Location, origin: str, roles: ColumnRoles, zero_is_missing: bool) -> None:
        forest = Forest.from_model(model)
        used = forest.splits["column"].astype(np.int64)
        split_features = find_model_features(model, origin, roles.names, used)
        for unread in np.sort(split_features[~np.isin(split_features, roles.features)])[:1]:
            raise InputError(
                f"{path} uses the column {quote(roles.names[unread])}, which is ignored or has another role"
            )

        places = present_features(model, origin, roles.names)  # the store's number for each of the model's features
        text = set(roles.features[roles.is_text].tolist())
        coded = roles.lists  # features binned as pandas codes, which are the model's codes already
        lists = value_lists(model, lambda: places.features_in([*text, *coded]))
        names = category_names(model, lists, [old for old in lists if old in places and places[old] not in coded])
        codes = {old: some for old, some in _category_codes(model, forest).items() if old in places}
        self._named = {places[old] for old in codes if old in names}
        # Names stay in the model's order, so that its codes are also those of a model that is trained on this store.
        self._categories: dict[int, list[Any]] = {places[old]: list(names.get(old, codes[old])) for old in codes}
        self._edges, self._with_nan_bin = _numerical_needs(model, forest, split_features)
        for feature in sorted(text & {*self._edges, *self._categories} - self._named)[:1]:
            raise InputError(f"{origin} has text in the column {quote(roles.names[feature])}, but {path} takes numbers")
        for feature in self._with_nan_bin[:1] if zero_is_missing else ():
            raise ParameterError(
                f"{path} parts missing values from zero in the column {quote(roles.names[feature])}, "
                "which zero_as_missing=true would put in one bin"
            )

    def adapt_roles(self, roles: ColumnRoles) -> ColumnRoles:
        """Returns `roles` with each of the model's features categorical or numerical as in the model."""
        categorical = roles.categorical & ~np.isin(roles.features, list(self._edges))
        categorical |= np.isin(roles.features, list(self._categories))
        settled = roles.columns[np.isin(roles.features, [*self._edges, *self._categories])].tolist()
        roles = dataclasses.replace(roles, categorical=categorical, may_be_text=roles.may_be_text.difference(settled))
        return roles.with_text(roles.columns[np.isin(roles.features, list(self._named))].tolist())

    def adapt_table(self, table: FeatureTable, max_bins: np.ndarray, forced: ForcedBounds) -> FeatureTable:
        """Returns `table` plus the model's edges, categories and NaN bins.

        Other edges drop out to meet `max_bins`, unless they are `forced`.
        """
        missing, fullest = table.missing.copy(), table.most_frequent_bin.copy()
        minimum, maximum = table.minimum.copy(), table.maximum.copy()
        missing[self._with_nan_bin] = MISSING_NAN
        edges = {}
        for feature, needed in self._edges.items():
            name = quote(table.names[feature])
            if table.categorical[feature]:
                raise InputError(f"the column {name} holds text, but the model takes numbers")
            data_edges, nan_bins = table.edges_of(feature), int(missing[feature] == MISSING_NAN)
            staying = np.union1d(needed, np.intersect1d(data_edges, forced.get(feature, [])))
            edges[feature] = merged = _merge_edges(data_edges, staying, int(max_bins[feature]) - nan_bins)
            if len(merged) + nan_bins > MOST_BINS:
                raise InputError(f"the model's thresholds on {name} need more than the {MOST_BINS:,} bins of a feature")
            is_nan_bin = fullest[feature] == len(data_edges)
            fullest[feature] = len(merged) if is_nan_bin else np.searchsorted(merged, data_edges[fullest[feature]])

        categories = dict(table.categories)
        for feature in self._categories.keys() & categories.keys():
            found, kept = categories[feature], self._merge_categories(table, feature)
            codes = range(len(kept)) if feature in self._named else kept
            minimum[feature], maximum[feature] = min(codes, default=0), max(codes, default=0)
            if fullest[feature]:
                commonest = found[fullest[feature] - 1]
                fullest[feature] = kept.index(commonest) + 1 if commonest in kept else 0
            categories[feature] = kept
        facts = (missing, minimum, maximum, fullest, table.split_support)
        return FeatureTable.create(table.names, *_with_edges(table, edges), *facts, categories=categories)

    def _merge_categories(self, table: FeatureTable, feature: int) -> list[Any]:
        found, needed = table.categories[feature], self._categories[feature]
        if len(needed) > MOST_CATEGORIES:
            raise InputError(f"the model has over {MOST_CATEGORIES:,} categories of {quote(table.names[feature])}")
        kept = list(dict.fromkeys([*needed, *found]))[:MOST_CATEGORIES]
        if feature in self._named:
            return kept
        admitted = set(kept)  # codes stay in the order of their counts
        return [code for code in dict.fromkeys([*found, *needed]) if code in admitted]


def _with_edges(table: FeatureTable, changed: dict[int, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `edges` and `edge_offsets` of `table`, once the features in `changed` have the edges given there."""
    counts, pieces, start = np.diff(table.edge_offsets), [], 0
    for feature in sorted(changed):
        pieces += [table.edges[start : table.edge_offsets[feature]], changed[feature]]
        counts[feature], start = len(changed[feature]), table.edge_offsets[feature + 1]
    return np.concatenate([*pieces, table.edges[start:]]), np.concatenate([[0], np.cumsum(counts)])


def _category_codes(model: Model, forest: Forest) -> dict[int, list[int]]:
    """Returns the category codes of each categorical feature of a model, from its `feature_infos` and its splits."""
    codes: dict[int, set[int]] = defaultdict(set)
    for feature in split_by_category(model):
        codes[feature].update(int(word) for word in model.feature_infos[feature].split(":") if _is_code(word))
    for split in forest.splits[forest.splits["rule"] == CATEGORY_RULE]:
        codes[int(split["column"])].update(members_of(forest.set_starts, forest.set_words, split["threshold"]).tolist())
    return {feature: sorted(some) for feature, some in codes.items()}


def _numerical_needs(
    model: Model, forest: Forest, split_features: np.ndarray
) -> tuple[dict[int, list[float]], np.ndarray]:
    """Returns the edges needed by feature, and the features that need a NaN bin. Split i is on `split_features[i]`."""
    is_numerical = forest.splits["rule"] != CATEGORY_RULE
    splits, features = forest.splits[is_numerical], split_features[is_numerical]
    thresholds = model.join_trees("threshold", np.float64)[is_numerical]
    children, zero_is_missing = splits["children"], splits["rule"] == ZERO_RULE
    parts_missing = children[:, MISSING] != np.where(thresholds >= 0, children[:, LEFT], children[:, RIGHT])
    edges: dict[int, list[float]] = defaultdict(list)
    for feature, edge, needs_zero in zip(features.tolist(), thresholds.tolist(), zero_is_missing.tolist(), strict=True):
        edges[feature] += [edge, *_AROUND_ZERO] if needs_zero else [edge]
    return edges, np.unique(features[parts_missing & ~zero_is_missing])


def _is_code(word: str) -> bool:
    return word.isascii() and word.isdecimal() and len(word) <= 10 and int(word) < 2**31


def _merge_edges(data_edges: np.ndarray, needed: np.ndarray, most: int) -> np.ndarray:
    """Adds `needed` to `data_edges`, then drops others to keep at most `most` edges, so that bins take no more bits."""
    edges = np.union1d(data_edges, needed)
    spare = np.flatnonzero(~np.isin(edges, [*needed, *_AROUND_ZERO, np.inf]))
    excess = min(len(edges) - most, len(spare))
    if excess <= 0:
        return edges
    # Edges next to a new edge are dropped first, since the new one nearly replaces them.
    new = np.flatnonzero(~np.isin(edges, data_edges))
    is_near = np.isin(spare + 1, new) | np.isin(spare - 1, new)
    near = _spread_over(spare[is_near], excess)
    return np.delete(edges, [*near, *_spread_over(spare[~is_near], excess - len(near))])


def _spread_over(places: np.ndarray, count: int) -> np.ndarray:
    count = min(count, len(places))
    return places[(2 * np.arange(count) + 1) * len(places) // max(2 * count, 1)]
