"""A model's categories, as the readers spell them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from oocgbm.errors import InputError
from oocgbm.ingest.typed.values import as_names
from oocgbm.model import Model
from oocgbm.model.pandas_categories import has_pandas_lists, lists_by_feature
from oocgbm.user_text import quote


def category_names(model: Model, find_text_features: Callable[[], list[int]]) -> Mapping[int, list[str]]:
    """By feature, the names of its categories as the readers spell them. Data without any text holds codes."""
    if not has_pandas_lists(model) or not (text_features := find_text_features()):
        return model.categories
    lists = lists_by_feature(model, text_features)
    return {feature: _spelt(values, model.feature_names[feature]) for feature, values in lists.items()}


def _spelt(values: list[Any], feature_name: str) -> list[str]:
    try:
        indices, names = as_names(pa.array(values))
        if np.array_equal(indices, np.arange(len(values))):
            return names.to_pylist()
    except (pa.ArrowException, OverflowError, UnicodeError):
        pass
    raise InputError(
        f"the model's categories of {quote(feature_name)} cannot be told from each other, or from missing values, "
        "once they are text; predict from a pandas frame"
    )
