"""`bin input_model=`: bins that can tell apart all that a given model does."""

import dataclasses
from collections import defaultdict

import numpy as np

from oocgbm.errors import InputError
from oocgbm.ingest.category_rule import MOST_CATEGORIES
from oocgbm.ingest.column_names import has_own_names
from oocgbm.ingest.columns import ColumnRoles, find_model_columns
from oocgbm.ingest.prediction import present_columns
from oocgbm.ingest.source import Schema, Source, quote
from oocgbm.model.forest import CATEGORY_RULE, LEFT, MISSING, RIGHT, ZERO_BAND, ZERO_RULE, Forest
from oocgbm.model.pandas_categories import category_names, split_by_category
from oocgbm.model.text_reader import read_model
from oocgbm.model.tree import members_of
from oocgbm.params import Params
from oocgbm_storage import MISSING_NAN, FeatureTable

_MOST_BINS = 1 << 16
_AROUND_ZERO = [-ZERO_BAND, ZERO_BAND]


class ModelNeeds:
    """What the bins of each feature must have. All numbers are those of the new store's features."""

    def __init__(self, path: str, origin: str, roles: ColumnRoles) -> None:
        model = read_model(path)
        forest = Forest.from_model(model)
        splits, used = forest.splits, forest.splits["column"].astype(np.int64)
        schema = Schema(origin, len(roles.names), roles.names if has_own_names(roles.names) else None)
        table = Source(schema, lambda: (part for part in ()))
        feature = find_model_columns(table, Params(), model.feature_names, used, model.label_index)
        for unread in np.setdiff1d(feature, roles.features)[:1]:
            raise InputError(
                f"{path} uses the column {quote(roles.names[unread])}, which is ignored or has another role"
            )

        places = present_columns(table, Params(), model.feature_names, model.label_index)
        is_text = np.isin(roles.columns, list(roles.as_text))
        text = set(roles.features[is_text].tolist())
        names = category_names(model, lambda: [own for own, place in places.items() if place in text])
        by_category = splits["rule"] == CATEGORY_RULE
        codes: dict[int, set[int]] = defaultdict(set)
        for own in split_by_category(model):
            codes[own].update(int(word) for word in model.feature_infos[own].split(":") if _is_code(word))
        for own, index in zip(used[by_category].tolist(), splits["threshold"][by_category].tolist(), strict=True):
            codes[own].update(members_of(forest.set_starts, forest.set_words, index).tolist())
        # Names stay in the model's order, so that its codes are also those of a model that is trained on this store.
        self._categories: dict[int, list] = {
            places[own]: list(names[own]) if own in names else sorted(codes[own]) for own in codes if own in places
        }
        self._named = {places[own] for own in codes if own in names and own in places}
        for place in sorted(
            text.intersection([*feature[~by_category].tolist(), *self._categories.keys() - self._named])
        )[:1]:
            raise InputError(f"{origin} has text in the column {quote(roles.names[place])}, but {path} takes numbers")

        threshold = model.join_trees("threshold", np.float64)[~by_category]
        splits, feature = splits[~by_category], feature[~by_category]
        children, zero_is_missing = splits["children"], splits["rule"] == ZERO_RULE
        parts_missing = children[:, MISSING] != np.where(threshold >= 0, children[:, LEFT], children[:, RIGHT])
        self._with_nan_bin = np.unique(feature[parts_missing & ~zero_is_missing])
        self._edges: dict[int, list[float]] = defaultdict(list)
        for place, edge, needs_zero in zip(feature.tolist(), threshold.tolist(), zero_is_missing.tolist(), strict=True):
            self._edges[place] += [edge, *_AROUND_ZERO] if needs_zero else [edge]

    def adapt_roles(self, roles: ColumnRoles) -> ColumnRoles:
        """The model decides which of its features are categorical, whatever `categorical_feature` says."""
        categorical = roles.categorical & ~np.isin(roles.features, list(self._edges))
        categorical |= np.isin(roles.features, list(self._categories))
        settled = roles.columns[np.isin(roles.features, [*self._edges, *self._categories])].tolist()
        roles = dataclasses.replace(roles, categorical=categorical, may_be_text=roles.may_be_text.difference(settled))
        return roles.with_text(roles.columns[np.isin(roles.features, list(self._named))].tolist())

    def adapt_table(self, table: FeatureTable, max_bin: int) -> FeatureTable:
        missing, fullest = table.missing.copy(), table.most_frequent_bin.copy()
        minimum, maximum = table.minimum.copy(), table.maximum.copy()
        missing[self._with_nan_bin] = MISSING_NAN
        edges = [table.edges_of(feature) for feature in range(len(table))]
        for feature, needed in self._edges.items():
            if table.categorical[feature]:
                raise InputError(f"the column {quote(table.names[feature])} holds text, but the model takes numbers")
            own, has_nan_bin = edges[feature], int(missing[feature] == MISSING_NAN)
            edges[feature] = merged = _merge_edges(own, np.unique(needed), max_bin - has_nan_bin)
            if len(merged) + has_nan_bin > _MOST_BINS:
                raise InputError(
                    f"the model has {len(set(needed)):,} thresholds on {quote(table.names[feature])}, "
                    f"but a feature can have only {_MOST_BINS:,} bins"
                )
            is_nan_bin = fullest[feature] == len(own)
            fullest[feature] = len(merged) if is_nan_bin else np.searchsorted(merged, own[fullest[feature]])

        categories = dict(table.categories)
        for feature in self._categories.keys() & categories.keys():
            own, needed = categories[feature], self._categories[feature]
            if len(needed) > MOST_CATEGORIES:
                raise InputError(f"the model has over {MOST_CATEGORIES:,} categories of {quote(table.names[feature])}")
            kept = list(dict.fromkeys([*needed, *own]))[:MOST_CATEGORIES]
            if feature not in self._named:  # codes keep the order of their counts
                admitted = set(kept)
                kept = [code for code in dict.fromkeys([*own, *needed]) if code in admitted]
            codes = range(len(kept)) if feature in self._named else kept
            minimum[feature], maximum[feature] = min(codes, default=0), max(codes, default=0)
            if fullest[feature]:
                value = own[fullest[feature] - 1]
                fullest[feature] = kept.index(value) + 1 if value in kept else 0
            categories[feature] = kept
        offsets = np.cumsum([0, *map(len, edges)])
        facts = (missing, minimum, maximum, fullest, table.split_support)
        return FeatureTable.create(table.names, np.concatenate(edges), offsets, *facts, categories=categories)


def _is_code(word: str) -> bool:
    return word.isascii() and word.isdecimal() and len(word) <= 10 and int(word) < 2**31


def _merge_edges(own: np.ndarray, needed: np.ndarray, most: int) -> np.ndarray:
    """The data's own edges give way to the model's, so that a bin takes no more bits unless the model needs them."""
    edges = np.union1d(own, needed)
    spare = np.flatnonzero(~np.isin(edges, [*needed, *_AROUND_ZERO, np.inf]))
    excess = min(len(edges) - most, len(spare))
    if excess <= 0:
        return edges
    # An edge beside a new one bounds a bin that has just been cut, and is the least missed.
    new = np.flatnonzero(~np.isin(edges, own))
    is_near = np.isin(spare + 1, new) | np.isin(spare - 1, new)
    near = _spread_over(spare[is_near], excess)
    return np.delete(edges, [*near, *_spread_over(spare[~is_near], excess - len(near))])


def _spread_over(places: np.ndarray, count: int) -> np.ndarray:
    count = min(count, len(places))
    return places[(2 * np.arange(count) + 1) * len(places) // max(2 * count, 1)]
