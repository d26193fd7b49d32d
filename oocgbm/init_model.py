"""Turns the `init_model` argument of `train`, `cv` and the estimators into the parameter `input_model`."""

import contextlib
import os
from typing import Protocol

from oocgbm.booster import Booster, state_of
from oocgbm.errors import ParameterError
from oocgbm.files.origins import NO_ORIGINS
from oocgbm.params import Params
from oocgbm.runs.opening import continuing


class _AnyBooster(Protocol):
    """An oocgbm or LightGBM Booster: anything that can give its model as text."""

    def model_to_string(self) -> str: ...


InputModel = _AnyBooster | str | os.PathLike[str]


def with_input_model(params: Params, model: InputModel | None) -> contextlib.AbstractContextManager[Params]:
    """Return a context manager that yields `params` with `input_model` naming `model`'s file (a Booster gets one)."""
    if model is not None and params.input_model:
        raise ParameterError("give init_model or the parameter input_model, not both")
    if model is None or isinstance(model, str | os.PathLike):
        return contextlib.nullcontext(params if model is None else params.updated({"input_model": model}))
    if not hasattr(model, "model_to_string"):
        raise TypeError(f"init_model must be a Booster or the path of a model, not {type(model).__name__}")
    # LightGBM's Booster does not know which files it was made from.
    origins = state_of(model).origins if isinstance(model, Booster) else NO_ORIGINS
    return continuing(params, model.model_to_string(), origins)
