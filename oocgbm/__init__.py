"""Out-of-core GPU training of gradient-boosted trees, with LightGBM's parameters and model format."""

import importlib
from typing import TYPE_CHECKING, Any

from oocgbm.callback import (
    EarlyStopException,
    EvalResult,
    early_stopping,
    log_evaluation,
    record_evaluation,
    reset_parameter,
)
from oocgbm.errors import InputError, ParameterError
from oocgbm.runtime.progress import register_logger
from oocgbm.version import __version__

if TYPE_CHECKING:
    from oocgbm.binning.build import build_store
    from oocgbm.booster import Booster
    from oocgbm.cross_validation import cv
    from oocgbm.cv_booster import CVBooster
    from oocgbm.dask import *  # noqa: F403
    from oocgbm.datasets.dataset import Dataset
    from oocgbm.datasets.sequence import Sequence
    from oocgbm.many_models import cv_many, train_many
    from oocgbm.plotting import *  # noqa: F403
    from oocgbm.sklearn import *  # noqa: F403
    from oocgbm.training import train
    from oocgbm_kernels import DeviceError
    from oocgbm_storage import StoreError

# The names that need an optional dependency are left out, so that `import *` works without them.
__all__ = [
    "Booster",
    "CVBooster",
    "Dataset",
    "DeviceError",
    "EarlyStopException",
    "EvalResult",
    "InputError",
    "ParameterError",
    "Sequence",
    "StoreError",
    "__version__",
    "build_store",
    "cv",
    "cv_many",
    "early_stopping",
    "log_evaluation",
    "record_evaluation",
    "register_logger",
    "reset_parameter",
    "train",
    "train_many",
]

_PLOTS = ("create_tree_digraph", "plot_importance", "plot_metric", "plot_split_value_histogram", "plot_tree")
_ESTIMATORS = [
    prefix + kind for prefix in ("LGBM", "OOCGBM") for kind in ("Classifier", "Model", "Ranker", "Regressor")
]

# These are imported on first use, so that `oocgbm --help` and a mistyped parameter do not wait for numba and pyarrow.
_HEAVY_EXPORTS = {
    "Booster": "oocgbm.booster",
    "CVBooster": "oocgbm.cv_booster",
    "Dataset": "oocgbm.datasets.dataset",
    "DeviceError": "oocgbm_kernels",
    "Sequence": "oocgbm.datasets.sequence",
    "StoreError": "oocgbm_storage",
    "StoreRows": "oocgbm.sklearn",
    "build_store": "oocgbm.binning.build",
    "cv": "oocgbm.cross_validation",
    "train": "oocgbm.training",
    **dict.fromkeys(("cv_many", "train_many"), "oocgbm.many_models"),
    **dict.fromkeys(_PLOTS, "oocgbm.plotting"),
    **dict.fromkeys(_ESTIMATORS, "oocgbm.sklearn"),
    **dict.fromkeys(("DaskLGBMClassifier", "DaskLGBMRanker", "DaskLGBMRegressor"), "oocgbm.dask"),
}
_MODULES_OF_LIGHTGBM = ("basic", "compat", "dask", "engine", "plotting", "sklearn")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _MODULES_OF_LIGHTGBM:
            return importlib.import_module(f"oocgbm.{name}")
        if name not in _HEAVY_EXPORTS:
            raise AttributeError(f"module 'oocgbm' has no attribute {name!r}")
        return getattr(importlib.import_module(_HEAVY_EXPORTS[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
