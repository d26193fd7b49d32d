"""The names of categories in the model text: our own header lines, and LightGBM's `pandas_categorical`."""

import json
import math
from collections.abc import Mapping
from typing import Any

from oocgbm.errors import InputError


def pandas_lists(categories: Mapping[int, list[str]], frame_lists: Mapping[int, list[Any]]) -> str:
    """The `pandas_categorical` with which LightGBM turns a frame's category columns into our codes.

    Where all categories are their own codes the list is empty, so that LightGBM refuses a category column instead of
    taking its positions.
    """
    lists = {feature: _typed(names) for feature, names in categories.items()} | dict(frame_lists)
    return json.dumps([lists[feature] for feature in sorted(lists)])


def _typed(names: list[str]) -> list[Any]:
    """LightGBM compares values, not their spelling, so a column of numbers or booleans needs them as such."""
    try:
        values = [json.loads(name) for name in names]
    except (ValueError, RecursionError):
        return names
    are_numbers = all(type(value) is int or (type(value) is float and math.isfinite(value)) for value in values)
    are_booleans = all(type(value) is bool for value in values)
    return values if (are_numbers or are_booleans) and len(set(values)) == len(values) else names


def parse_category_names(text: str, features: int) -> dict[int, list[str]]:
    try:
        categories = {int(feature): _distinct_texts(names) for feature, names in json.loads(text or "{}").items()}
        if not all(0 <= feature < features for feature in categories):
            raise ValueError
    except (ValueError, AttributeError, RecursionError):
        raise InputError("category_names is not a JSON object of lists of distinct names by feature index") from None
    return categories


def parse_pandas_features(text: str, features: int) -> list[int]:
    words = text.split()
    if not all(word.isascii() and word.isdecimal() and len(word) < 10 and int(word) < features for word in words):
        raise InputError("pandas_features is not a list of feature indices")
    return sorted(set(map(int, words)))


def parse_column_names(text: str, features: int) -> list[str]:
    try:
        names = _distinct_texts(json.loads(text or "[]"))
        if len(names) not in (0, features):
            raise ValueError
    except (ValueError, RecursionError):
        raise InputError("column_names is not a JSON list of a name for each feature") from None
    return names


def parse_label_classes(text: str) -> list[str]:
    try:
        classes = _distinct_texts(json.loads(text or "[]"))
        if len(classes) == 1:
            raise ValueError
    except (ValueError, RecursionError):
        raise InputError("label_classes is not a JSON list of two names or more") from None
    return classes


def _distinct_texts(names: Any) -> list[str]:
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError
    "".join(names).encode()  # a lone surrogate is in no input
    return names
