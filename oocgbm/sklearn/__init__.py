"""Estimators for scikit-learn, with the interface of LightGBM's. They also train on stores and files, out of core.

Start at `_model.py`, the estimators' base class. `_fitting.py` turns one call of `fit` into a call of `train`. Pickles
name the estimators' modules and attributes, so those must keep their names.
"""

try:
    from sklearn.utils.validation import validate_data as _validate_data  # noqa: F401 (it came with version 1.6)
except ImportError as error:
    raise ImportError("oocgbm's estimators need scikit-learn 1.6 or later: pip install 'oocgbm[sklearn]'") from error

from oocgbm.sklearn._classifier import OOCGBMClassifier
from oocgbm.sklearn._model import OOCGBMModel
from oocgbm.sklearn._ranker import OOCGBMRanker
from oocgbm.sklearn._regressor import OOCGBMRegressor
from oocgbm.sklearn._store_rows import StoreRows

LGBMModel = OOCGBMModel


# These are not aliases, because `make_pipeline` names a step by its class, as in "lgbmclassifier__num_leaves".
class LGBMClassifier(OOCGBMClassifier):
    """`OOCGBMClassifier` under LightGBM's name."""


class LGBMRanker(OOCGBMRanker):
    """`OOCGBMRanker` under LightGBM's name."""


class LGBMRegressor(OOCGBMRegressor):
    """`OOCGBMRegressor` under LightGBM's name."""


__all__ = [
    "LGBMClassifier",
    "LGBMModel",
    "LGBMRanker",
    "LGBMRegressor",
    "OOCGBMClassifier",
    "OOCGBMModel",
    "OOCGBMRanker",
    "OOCGBMRegressor",
    "StoreRows",
]
