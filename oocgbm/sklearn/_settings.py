"""An estimator's parameters as those of `train` and `Booster.predict`."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from oocgbm.errors import ParameterError
from oocgbm.params import PARAMETERS, Params, Role, canonical_names
from oocgbm.runtime.resources import thread_count

_NOT_FOR_TRAIN = ("class_weight", "client", "importance_type")
# Any other spelling among the keyword arguments overrides these.
_WEAK = ("n_estimators", "n_jobs", "objective")
_FOR_PREDICT = ("pred_early_stop", "pred_early_stop_freq", "pred_early_stop_margin", "predict_disable_shape_check")


def training_settings(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Under canonical names. `defaults` are those of the constructor's named arguments."""
    given = {name: value for name, value in values.items() if name not in _NOT_FOR_TRAIN and value is not None}
    for name, default in defaults.items():
        if name in given and type(given[name]) is type(default) and given[name] == default:
            (canonical,) = canonical_names({name: default})
            # An untouched default gives way without a warning, and a store keeps the sample that it was binned with.
            if (canonical != name and canonical in given) or name == "subsample_for_bin":
                del given[name]
    weak = {name: given.pop(name) for name in _WEAK if name in given}
    settings = canonical_names(weak) | canonical_names(given)
    if isinstance(seed := settings.get("seed"), np.random.RandomState | np.random.Generator):
        draw = seed.randint if isinstance(seed, np.random.RandomState) else seed.integers
        settings["seed"] = int(draw(2**31 - 1))
    if values["importance_type"] not in ("split", "gain"):
        raise ParameterError(f"importance_type={values['importance_type']}: expected split or gain")
    return _with_thread_count(settings)


def prediction_settings(values: Mapping[str, Any], of_call: Mapping[str, Any]) -> dict[str, Any]:
    """Threads, budgets and the like, which may have been set since the fit. A cluster must be named in the call."""
    spellings = {
        spelling
        for name, parameter in PARAMETERS.items()
        if (parameter.role == Role.MACHINE and name not in ("num_workers", "scheduler")) or name in _FOR_PREDICT
        for spelling in (name, *parameter.aliases)
    }
    own = canonical_names({name: value for name, value in values.items() if name in spellings - {"n_jobs"}})
    machine = canonical_names({name: value for name, value in of_call.items() if name in spellings})
    others = {name: value for name, value in of_call.items() if name not in spellings}
    return _with_thread_count({"num_threads": values["n_jobs"] or 0} | own | machine) | others


def _with_thread_count(settings: dict[str, Any]) -> dict[str, Any]:
    """As in joblib, -1 is every core and -2 all but one."""
    threads = settings.get("num_threads")
    if isinstance(threads, numbers.Integral) and int(threads) < -1:
        return settings | {"num_threads": max(thread_count(Params()) + 1 + int(threads), 1)}
    return settings
