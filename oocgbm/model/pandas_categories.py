"""Matches the lists of categories in a model's `pandas_categorical` to its features.

A model of a pandas frame lists the values of each category column. LightGBM's models do not say which columns.
"""

import json
from collections.abc import Mapping
from typing import Any

from oocgbm.errors import InputError
from oocgbm.model.ensemble import Model


def has_pandas_lists(model: Model) -> bool:
    """Return whether `pandas_categorical` lists categories but not their features, as in LightGBM's models."""
    return not (model.categories or model.pandas_features) and model.pandas_categorical.strip() not in ("null", "[]")


def pandas_categorical(model: Model) -> list[list[Any]] | None:
    """Parse the model's `pandas_categorical`, which is a list of categories for each category column, or None."""
    try:
        lists: list[list[Any]] | None = json.loads(model.pandas_categorical)
        if lists is not None and not all(type(values) is list and len(set(values)) == len(values) for values in lists):
            raise ValueError
    except (ValueError, TypeError, RecursionError):
        raise InputError("the model's pandas_categorical is not a JSON list of lists of distinct values") from None
    return lists


def frame_lists(model: Model) -> dict[int, list[Any]]:
    """Return the categories, in code order, of each feature that was a pandas category column. oocgbm's models only."""
    if not model.pandas_features:
        return {}
    owners, lists = sorted({*model.categories, *model.pandas_features}), pandas_categorical(model) or []
    if len(lists) != len(owners):
        raise InputError(f"the model's pandas_categorical has {len(lists)} lists, but {len(owners)} features need one")
    return {feature: values for feature, values in zip(owners, lists, strict=True) if feature not in model.categories}


def lists_by_feature(model: Model, text_features: list[int]) -> dict[int, list[Any]]:
    """Match the lists in a LightGBM model's `pandas_categorical` to features, and return them by feature number.

    `text_features` are the features with text or categories in the data to predict. Each must get a list.
    """
    lists = pandas_categorical(model) or []
    for features in (text_features, split_by_category(model)):
        if len(features) == len(lists) and set(features) >= set(text_features):
            return dict(zip(features, lists, strict=True))
    raise InputError(
        f"the model was trained on a pandas frame with {len(lists)} category columns, but the data has "
        f"{len(text_features)} columns of text or categories; give the same columns the category dtype"
    )


def known_lists(model: Model) -> Mapping[int, list[Any]]:
    """Return the names or values of each categorical feature's categories, in code order, by feature number.

    A model that LightGBM trained does not say which feature each list in `pandas_categorical` is for. Its result is
    empty unless there are just as many lists as categorical features.
    """
    if not has_pandas_lists(model):
        return dict(sorted((model.categories | frame_lists(model)).items()))
    features, lists = split_by_category(model), pandas_categorical(model) or []
    return dict(zip(features, lists, strict=True)) if len(features) == len(lists) else {}


def split_by_category(model: Model) -> list[int]:
    """Return the features that training treated as categorical. By default, ordered pandas categories are not."""
    declared = model.parameters.get("categorical_feature", "").split(",")
    used = (feature for feature, info in enumerate(model.feature_infos) if info != "none" and not info.startswith("["))
    numbers = {int(word) for word in declared if word.isdecimal() and len(word) < 10}
    return sorted({*used, *(feature for feature in numbers if feature < len(model.feature_names))})
