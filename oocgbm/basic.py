"""Offers the names that scripts import from `lightgbm.basic`, so that they work with `oocgbm.basic`."""

from oocgbm.booster import Booster
from oocgbm.callback import EvalResult
from oocgbm.datasets.dataset import Dataset
from oocgbm.datasets.sequence import Sequence
from oocgbm.errors import InputError
from oocgbm.runtime.progress import register_logger

__all__ = ["Booster", "Dataset", "EvalResult", "LGBMDeprecationWarning", "LightGBMError", "Sequence", "register_logger"]

LightGBMError = InputError


class LGBMDeprecationWarning(FutureWarning):
    """The category of LightGBM's deprecation warnings, which scripts filter. oocgbm gives none."""
