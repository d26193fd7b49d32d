"""Offers the names that scripts import from `lightgbm.engine`, so that they work with `oocgbm.engine`."""

from oocgbm.cross_validation import cv
from oocgbm.cv_booster import CVBooster
from oocgbm.training import train

__all__ = ["CVBooster", "cv", "train"]
