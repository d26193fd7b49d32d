"""Bins the `category` columns of a pandas frame by their codes, as LightGBM does.

The store records each such column's list of values, so that later data, which has the values, gets the same codes.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from oocgbm.columns.model_categories import distinct_names, listed_values, spellings, with_codes
from oocgbm.columns.model_columns import present_features
from oocgbm.columns.names import columns_without
from oocgbm.columns.roles import ColumnRoles
from oocgbm.model import Model
from oocgbm.model.pandas_categories import frame_lists, has_pandas_lists, lists_by_feature
from oocgbm.readers.source import Source
from oocgbm_storage import Names

Lists = Mapping[int, list[Any]]
"""For each feature that is binned as codes, the value that each code stands for."""


def with_frame_labels(source: Source, roles: ColumnRoles) -> ColumnRoles:
    """Returns `roles` with a frame's integer column labels as the feature names, unless they are just 0, 1, 2, ..."""
    if source.frame is None or source.schema.names is not None:
        return roles
    labels = source.frame.columns.tolist()
    if labels == list(range(len(labels))) or len(set(labels)) < len(labels):
        return roles
    return dataclasses.replace(roles, names=Names.of(str(labels[c]) for c in _feature_columns(source, roles)))


def lists_of_frame(source: Source, roles: ColumnRoles, missing: tuple[str, ...]) -> Lists:
    """Maps each feature that is a `category` column, ignored or not, to its categories, except the `missing` values."""
    if source.frame is None:
        return {}
    dtypes = source.frame.dtypes.tolist()
    return {
        feature: _without(missing, listed_values(dtypes[column].categories, roles.names[feature]))
        for feature, column in enumerate(_feature_columns(source, roles))
        if hasattr(dtypes[column], "ordered")
    }


def continued_lists(source: Source, roles: ColumnRoles, found: Lists, model: Model) -> Lists:
    """Returns each feature's pandas categories: the model's first, so that codes agree, then the frame's (`found`)."""
    places = present_features(model, source.schema.origin, roles.names)
    known = frame_lists(model)
    if found and has_pandas_lists(model):
        text = {*found, *roles.features[roles.is_text].tolist()}
        of_pandas = lists_by_feature(model, places.features_in(text))
        known = {feature: values for feature, values in of_pandas.items() if places.get(feature) in found}
    lists = dict(found)
    for feature in sorted(feature for feature in {*model.categories, *known} if feature in places):
        place = places[feature]
        if feature in model.categories:
            lists.pop(place, None)
        # Categories that come by name are binned as text, which can take in new ones.
        elif place in found or source.holds_codes or model.feature_infos[feature][:1] == "[":
            lists[place] = list(dict.fromkeys([*known[feature], *found.get(place, ())]))
    return lists


def as_codes(source: Source, roles: ColumnRoles, lists: Lists, caseless: np.ndarray) -> tuple[Source, ColumnRoles]:
    """Returns a source and roles that read each feature in `lists` as codes: each value's index in its list.

    In a frame, the values of the features in `caseless` match their lists whatever their letter case.
    """
    if not lists:
        return source, roles
    read = zip(roles.features.tolist(), roles.columns.tolist(), strict=True)
    features = {column: feature for feature, column in read if feature in lists}
    roles = dataclasses.replace(roles, lists=lists, as_text=roles.as_text.difference(features))
    if source.holds_codes:
        return source, roles
    if source.reopen is not None:
        by_column = {column: lists[feature] for column, feature in features.items()}
        ignoring_case = {column for column, feature in features.items() if feature in caseless}
        return source.reopen(with_codes(source.frame, by_column, ignoring_case)), roles
    names = {column: distinct_names(lists[feature], roles.names[feature]) for column, feature in features.items()}
    return source, dataclasses.replace(roles, names_by_code=names)


def categorical_if_declared(roles: ColumnRoles) -> ColumnRoles:
    """Returns `roles` in which pandas `category` columns are numerical, unless `categorical_feature` names them."""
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
