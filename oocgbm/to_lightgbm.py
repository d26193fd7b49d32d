"""Hands a model over to LightGBM, for the tools that take only LightGBM's own objects."""

import importlib
import warnings
from typing import Any

from oocgbm.model import Model
from oocgbm.model.text_writer import model_text
from oocgbm.runtime.user_text import quote


def import_lightgbm() -> Any:
    try:
        return importlib.import_module("lightgbm")
    except ImportError as error:
        raise ImportError("to_lightgbm needs LightGBM: pip install lightgbm") from error


def lightgbm_booster(model: Model) -> Any:
    """Return `model` as a `lightgbm.Booster`. Warn if LightGBM would read the training data in another way."""
    booster = import_lightgbm().Booster(model_str=model_text(model))
    if model.has_missing_values:
        _warn("LightGBM does not know this model's missing_values: give it NaN in their place")
    for feature in model.column_record.dates[:1]:
        _warn(f"LightGBM reads no dates: give it seconds since 1970 for {quote(model.feature_names[feature])}")
    for feature in sorted(model.categories)[:1]:
        _warn(
            f"LightGBM reads no text: give it {quote(model.feature_names[feature])} and the other text features as "
            "pandas category columns, or as the codes of category_codes(), which are not pandas' codes"
        )
    return booster


def _warn(message: str) -> None:
    # This is not a log line, which verbosity=-1 would hide, since LightGBM may predict wrongly without an error.
    warnings.warn(message, stacklevel=4)
