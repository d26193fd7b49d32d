"""Offers the names that scripts import from `lightgbm.basic`, so that they work with `oocgbm.basic`."""

from oocgbm.booster import Booster
from oocgbm.datasets.dataset import Dataset, Sequence
from oocgbm.errors import InputError
from oocgbm.runtime.progress import register_logger

__all__ = ["Booster", "Dataset", "LightGBMError", "Sequence", "register_logger"]

LightGBMError = InputError
