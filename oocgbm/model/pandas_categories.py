"""LightGBM's models of pandas frames, which list the values of each category column but not which columns they were."""

import json
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from oocgbm.errors import InputError
from oocgbm.model.ensemble import Model
from oocgbm.user_text import quote


def has_pandas_lists(model: Model) -> bool:
    """Our own models have such lists too, but only for LightGBM to read."""
    return not model.categories and model.pandas_categorical.strip() not in ("null", "[]")


def pandas_categorical(model: Model) -> list[list[Any]] | None:
    return None if model.pandas_categorical.strip() == "null" else _parse_lists(model.pandas_categorical)


def lists_by_feature(model: Model, text_features: list[int]) -> dict[int, list[Any]]:
    """`text_features` hold text or categories in the data at hand, so each must have been a category column."""
    lists = _parse_lists(model.pandas_categorical)
    for features in (text_features, split_by_category(model)):
        if len(features) == len(lists) and set(features) >= set(text_features):
            return dict(zip(features, lists, strict=True))
    raise InputError(
        f"the model was trained on a pandas frame with {len(lists)} category columns, but the data has "
        f"{len(text_features)} columns of text or categories; give the same columns the category dtype"
    )


def known_lists(model: Model) -> Mapping[int, list[Any]]:
    """The values by code, as far as the model alone shows whose they are."""
    if not has_pandas_lists(model):
        return model.categories
    features, lists = split_by_category(model), _parse_lists(model.pandas_categorical)
    return dict(zip(features, lists, strict=True)) if len(features) == len(lists) else {}


def split_by_category(model: Model) -> list[int]:
    """The features that were categorical in training. LightGBM takes ordered categories for numbers."""
    declared = model.parameters.get("categorical_feature", "").split(",")
    used = (feature for feature, info in enumerate(model.feature_infos) if info != "none" and not info.startswith("["))
    numbers = {int(word) for word in declared if word.isdecimal() and len(word) < 10}
    return sorted({*used, *(feature for feature in numbers if feature < len(model.feature_names))})


def with_codes(frame: Any, lists_by_column: Mapping[int, list[Any]]) -> Any:
    """Compares values as LightGBM does, so that a category such as "NA" is not taken for a missing one."""
    pd = sys.modules["pandas"]
    coded = frame.copy(deep=False)
    for column, values in lists_by_column.items():
        given = frame.iloc[:, column]
        if given.dtype.kind in "iuf" and given.notna().any() and all(isinstance(value, str) for value in values):
            raise InputError(
                f"column {quote(str(given.name))} holds numbers, but the model's categories are text; "
                "give their names, or all the columns as an array with their codes"
            )
        codes = pd.Index(values).get_indexer(given)
        coded.isetitem(column, np.where(codes < 0, np.nan, codes))
    return coded


def _parse_lists(text: str) -> list[list[Any]]:
    try:
        lists = json.loads(text)
        if not all(type(values) is list and len(set(values)) == len(values) for values in lists):
            raise ValueError
    except (ValueError, TypeError, RecursionError):
        raise InputError("the model's pandas_categorical is not a JSON list of lists of distinct values") from None
    return lists
