"""A user's own objective and metrics. They run in the calling process, on whole arrays, as LightGBM's do."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from oocgbm.boosting.training_protocol import Scores
from oocgbm.errors import InputError, InputTypeError, ParameterError
from oocgbm.params import Params, canonical_names
from oocgbm_kernels.cpu.gradients import to_float
from oocgbm_kernels.cpu.threads import compiled, run_ranges

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)

UserFunction = Callable[[np.ndarray, Any], Any]
"""A user's objective or metric. It takes the predictions, [rows] or [rows, classes], and their Dataset."""
UserMetrics = UserFunction | Sequence[UserFunction] | None


def objective_in(params: Mapping[str, Any] | Params) -> UserFunction | None:
    """Return the function that `params` gives as the objective, under any alias, if there is one."""
    if isinstance(params, Params):
        return None
    return canonical_names({name: value for name, value in params.items() if callable(value)}).get("objective")


def metrics_in(feval: UserMetrics) -> list[UserFunction]:
    functions = [each for each in (feval if isinstance(feval, Sequence) else [feval]) if each is not None]
    if not all(map(callable, functions)):
        raise TypeError(f"feval must be a function or a list of functions, not {feval!r}")
    return functions


def call_objective(function: UserFunction | None, scores: np.ndarray, data: Any, threads: int) -> np.ndarray:
    """Call a custom objective on raw scores [classes, rows]. Return its gradients and hessians, [classes, rows, 2]."""
    if function is None:
        raise ParameterError("objective=custom needs a function: give it as params['objective'] in Python")
    (classes, rows), result = scores.shape, function(_by_row(scores), data)
    if not isinstance(result, Sequence | np.ndarray) or len(result) != 2:
        raise InputError(f"the objective function must return (gradients, hessians), not {type(result).__name__}")
    gradients = np.empty((classes, rows, 2), np.float32)
    for part, (name, given) in enumerate(zip(("gradient", "hessian"), result, strict=True)):
        try:
            values = np.asarray(given, np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"the objective function gave {name}s that are not numbers: {error}") from None
        if values.shape not in ((rows, classes), (rows * classes,)):
            wanted = (rows, classes) if classes > 1 else (rows,)
            raise InputError(f"the objective function gave {name}s of shape {values.shape}; expected {wanted}")
        lines = np.require(values.T if values.ndim == 2 else values.reshape(classes, rows), requirements=["C", "W"])
        if not all(run_ranges(threads, rows, classes, partial(_narrow, lines, gradients, part))):
            line, row = np.argwhere(~(np.abs(lines) <= _LARGEST_FLOAT32))[0]
            raise InputError(f"the objective function gave row {row} the {name} {lines[line, row]}")
    return gradients


@compiled
def _narrow(lines: np.ndarray, gradients: np.ndarray, part: int, start: int, stop: int) -> bool:
    """Copy `lines[:, start:stop]` into `gradients[:, start:stop, part]`. Return whether all are finite as float32."""
    fit = True
    for line in range(len(lines)):
        for row in range(start, stop):
            gradients[line, row, part] = to_float(lines[line, row])
            fit &= abs(lines[line, row]) <= _LARGEST_FLOAT32
    return fit


def call_metrics(functions: Sequence[UserFunction], predictions: np.ndarray, data: Any) -> Scores:
    scores: Scores = []
    for function in functions:
        result = function(_by_row(predictions).copy(), data)
        for entry in result if isinstance(result, list) else [result]:
            try:
                name, value, maximize = entry
                scores.append((str(name), float(value), bool(maximize)))
            except (TypeError, ValueError):
                raise InputTypeError(
                    f"feval must return (name, value, is_higher_better) or a list of those, not {entry!r}"
                ) from None
    return scores


def _by_row(values: np.ndarray) -> np.ndarray:
    return values[0] if len(values) == 1 else values.T
