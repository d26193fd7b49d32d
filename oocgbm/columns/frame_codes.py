"""Features that are binned as the codes of a pandas frame's `category` columns, as LightGBM bins them.

The store records each one's list of values, so that later data, which has the values, is given the same codes.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from oocgbm.columns.model_categories import distinct_names, listed_values, spellings, with_codes
from oocgbm.columns.model_columns import present_columns, table_of_features
from oocgbm.columns.names import columns_without
from oocgbm.columns.roles import ColumnRoles
from oocgbm.model import Model
from oocgbm.model.pandas_categories import frame_lists, has_pandas_lists, lists_by_feature
from oocgbm.params import Params
from oocgbm.readers.source import Source

Lists = Mapping[int, list[Any]]
"""By feature, its values by code."""


def with_frame_labels(source: Source, roles: ColumnRoles) -> ColumnRoles:
    """Whole numbers that label a frame's columns name its features, unless they only count them."""
    if source.frame is None or source.schema.names is not None:
        return roles
    labels = source.frame.columns.tolist()
    if labels == list(range(len(labels))) or len(set(labels)) < len(labels):
        return roles
    return dataclasses.replace(roles, names=[str(labels[column]) for column in _feature_columns(source, roles)])


def own_lists(source: Source, roles: ColumnRoles, missing: tuple[str, ...]) -> dict[int, list[Any]]:
    """Those of a frame's category columns. As in LightGBM, one that is ignored has a list too."""
    if source.frame is None:
        return {}
    dtypes = source.frame.dtypes.tolist()
    return {
        feature: _without(missing, listed_values(dtypes[column].categories, roles.names[feature]))
        for feature, column in enumerate(_feature_columns(source, roles))
        if hasattr(dtypes[column], "ordered")
    }


def continued_lists(source: Source, roles: ColumnRoles, own: Lists, model: Model) -> Lists:
    """The lists under which the codes of `model` still hold. A frame's further values follow the model's."""
    table = table_of_features(source.schema.origin, roles.names)
    places = present_columns(table, Params(), model.feature_names)
    known = frame_lists(model)
    if own and has_pandas_lists(model):
        text = {*own, *roles.features[np.isin(roles.columns, list(roles.as_text))].tolist()}
        found = lists_by_feature(model, [feature for feature, place in places.items() if place in text])
        known = {feature: values for feature, values in found.items() if places.get(feature) in own}
    lists = dict(own)
    for feature, place in places.items():
        if feature in model.categories:
            lists.pop(place, None)
        # Categories that come by name are binned as text, which can take in new ones.
        elif feature in known and (place in own or source.holds_codes or model.feature_infos[feature][:1] == "["):
            lists[place] = list(dict.fromkeys([*known[feature], *own.get(place, ())]))
    return lists


def as_codes(source: Source, roles: ColumnRoles, lists: Lists, caseless: np.ndarray) -> tuple[Source, ColumnRoles]:
    """The features that have lists are read as their codes. Whether they are categorical is left as it is."""
    if not lists:
        return source, roles
    read = zip(roles.features.tolist(), roles.columns.tolist(), strict=True)
    features = {column: feature for feature, column in read if feature in lists}
    roles = dataclasses.replace(roles, lists=lists, as_text=roles.as_text.difference(features))
    if source.holds_codes:
        return source, roles
    if source.reopen is not None:
        by_column = {column: lists[feature] for column, feature in features.items()}
        blind = {column for column, feature in features.items() if feature in caseless}
        return source.reopen(with_codes(source.frame, by_column, blind)), roles
    names = {column: distinct_names(lists[feature], roles.names[feature]) for column, feature in features.items()}
    return source, dataclasses.replace(roles, names_by_code=names)


def categorical_if_declared(roles: ColumnRoles) -> ColumnRoles:
    """Codes are numbers like any others."""
    is_number = np.isin(roles.features, list(roles.lists)) & ~np.isin(roles.columns, list(roles.may_be_text))
    return dataclasses.replace(roles, categorical=roles.categorical & ~is_number)


def _without(missing: tuple[str, ...], values: list[Any]) -> list[Any]:
    if not missing:
        return values
    # The usual spellings of missing, such as "NA", stay categories in a frame.
    named = zip(values, spellings(values), spellings(values, missing), strict=True)
    return [value for value, usual, name in named if name == usual]


def _feature_columns(source: Source, roles: ColumnRoles) -> list[int]:
    return [int(column) for column in columns_without(source.schema.width, roles.label, *roles.kept.values())]
