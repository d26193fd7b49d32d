"""Converts an estimator's parameters into those of `train` and of `Booster.predict`."""

import numbers
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from oocgbm.errors import UnknownChoiceError
from oocgbm.params import PARAMETERS, Params, Role, canonical_name, canonical_names
from oocgbm.params.kinds import METRICS, as_list, as_word
from oocgbm.params.spellings import as_shown, overridden
from oocgbm.runtime.resources import thread_count

_NOT_FOR_TRAIN = ("class_weight", "client", "importance_type")
# A keyword argument for the same parameter overrides these, whatever its spelling.
_OVERRIDABLE = ("n_estimators", "n_jobs", "objective")
_MULTICLASS_OBJECTIVES = ("multiclass", "softmax", "multiclassova", "multiclass_ova", "ova", "ovr")
FOR_PREDICT = ("pred_early_stop", "pred_early_stop_freq", "pred_early_stop_margin", "predict_disable_shape_check")


def training_settings(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Convert an estimator's parameters, `values`, for `train`. A value equal to its `defaults` loses to a synonym."""
    given = {name: value for name, value in values.items() if name not in _NOT_FOR_TRAIN and value is not None}
    for name, default in defaults.items():
        if name in given and type(given[name]) is type(default) and given[name] == default:
            (canonical,) = canonical_names({name: default})
            # A default must not clash with a keyword's value, or with the sample size that a store was binned with.
            if (canonical != name and canonical in given) or name == "subsample_for_bin":
                del given[name]
    overridable = {name: given.pop(name) for name in _OVERRIDABLE if name in given}
    settings = canonical_names(overridable) | canonical_names(given)
    if isinstance(seed := settings.get("seed"), np.random.RandomState | np.random.Generator):
        draw = seed.randint if isinstance(seed, np.random.RandomState) else seed.integers
        settings["seed"] = int(draw(2**31 - 1))
    if any(value is None and canonical_name(name) == "metric" for name, value in values.items()):
        settings.setdefault("metric", [])  # As in LightGBM, `eval_metric` then replaces the objective's metric.
    if values["importance_type"] not in ("split", "gain"):
        raise UnknownChoiceError(f"importance_type={values['importance_type']}: expected split or gain")
    return _with_thread_count(settings)


def with_objective(
    settings: dict[str, Any], default: str | None, classes: np.ndarray | None, eval_metrics: list[str]
) -> dict[str, Any]:
    """Return `settings` with "objective" set, to `default` if absent, and with `eval_metrics` added to "metric".

    `classes` is None except for a classifier. Over two classes make the default "multiclass" and set `num_class`. The
    `eval_metrics` "logloss" and "error" become the binary or the multiclass ones.
    """
    if classes is not None:
        if len(classes) > 2:
            default, settings = "multiclass", settings | {"num_class": len(classes)}
        elif as_word(settings.get("objective")) in _MULTICLASS_OBJECTIVES:
            settings = {"num_class": 2} | settings
        prefix = "binary" if settings.get("num_class", 1) == 1 else "multi"
        eval_metrics = [re.sub("^(?:binary_|multi_)?(logloss|error)$", rf"{prefix}_\1", name) for name in eval_metrics]
    objective = settings.get("objective", default)
    usual = (METRICS.read(default) if default else "none") if callable(objective) else objective
    named = as_list(settings.get("metric", usual))
    added = [name for name in eval_metrics if name not in named]
    return settings | {"objective": objective, "metric": [*added, *named]}


def as_spelled(settings: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` under the names that the estimator's parameters, `values`, have for them, as LightGBM does."""
    spellings = {canonical_name(name): name for name in values if name not in _OVERRIDABLE}
    return {spellings.get(name, name): value for name, value in settings.items()}


def with_defaults_shown(shown: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a trained Booster's `shown` parameters with those that LightGBM's estimators add, such as the threads."""
    threads = canonical_names(shown).get("num_threads", -1)
    own = as_shown({name: value for name, value in values.items() if name not in _OVERRIDABLE})
    counted = {"num_threads": thread_count(Params()) if threads == -1 else threads}
    return overridden(own | dict(shown), counted)


def prediction_settings(values: Mapping[str, Any], call_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords for `Booster.predict`: the call's own `call_settings`, over the estimator's parameters.

    Of those, `values`, only the device, threads, budgets and other machine settings are used, with the options of
    prediction. `num_workers` and `scheduler` are left out.
    """
    spellings = {
        spelling
        for name, parameter in PARAMETERS.items()
        if (parameter.role == Role.MACHINE and name not in ("num_workers", "scheduler")) or name in FOR_PREDICT
        for spelling in (name, *parameter.aliases)
    }
    inherited = canonical_names({name: value for name, value in values.items() if name in spellings - {"n_jobs"}})
    # As in `Booster.predict`, a model that a GPU trained may be used without one.
    if str(inherited.get("device_type")).lower() in ("cuda", "gpu", "opencl"):
        del inherited["device_type"]
    machine = canonical_names({name: value for name, value in call_settings.items() if name in spellings})
    others = {name: value for name, value in call_settings.items() if name not in spellings}
    return _with_thread_count({"num_threads": values["n_jobs"] or 0} | inherited | machine) | others


def _with_thread_count(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with a `num_threads` below -1 resolved as in joblib: -2 becomes the core count less one."""
    threads = settings.get("num_threads")
    if isinstance(threads, numbers.Integral) and int(threads) < -1:
        return settings | {"num_threads": max(thread_count(Params()) + 1 + int(threads), 1)}
    return settings
