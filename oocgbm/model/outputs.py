"""Turns raw scores into predictions, as each of LightGBM's objectives does."""

import functools
import math
from collections.abc import Callable

import numpy as np

from oocgbm.errors import InputError
from oocgbm_kernels.cpu.threads import compiled

# The transforms are plain loops because NumPy's vector code may round an element by its place in the array.


@compiled
def _sigmoid(scores: np.ndarray, slope: float) -> None:
    for k in range(scores.shape[0]):
        for row in range(scores.shape[1]):
            scores[k, row] = 1.0 / (1.0 + math.exp(-slope * scores[k, row]))


@compiled
def _softmax(scores: np.ndarray, slope: float) -> None:
    for row in range(scores.shape[1]):
        largest = scores[0, row]
        for k in range(1, scores.shape[0]):
            largest = max(largest, scores[k, row])
        total = 0.0
        for k in range(scores.shape[0]):
            scores[k, row] = math.exp(scores[k, row] - largest)
            total += scores[k, row]
        for k in range(scores.shape[0]):
            scores[k, row] /= total


@compiled
def _exponential(scores: np.ndarray, slope: float) -> None:
    for row in range(scores.shape[1]):
        scores[0, row] = math.exp(scores[0, row])


@compiled
def _softplus(scores: np.ndarray, slope: float) -> None:
    for row in range(scores.shape[1]):
        scores[0, row] = math.log1p(math.exp(scores[0, row]))


def _signed_square(scores: np.ndarray, slope: float) -> None:
    scores *= np.abs(scores)


def _identity(scores: np.ndarray, slope: float) -> None:
    pass


_Function = Callable[[np.ndarray, float], None]
_REGRESSIONS = ("regression", "regression_l1", "huber", "fair", "quantile", "mape")
_FUNCTIONS: dict[str, _Function] = {
    **dict.fromkeys((*_REGRESSIONS, "lambdarank", "rank_xendcg", "custom"), _identity),
    **dict.fromkeys(("poisson", "gamma", "tweedie"), _exponential),
    **dict.fromkeys(("binary", "multiclassova", "cross_entropy"), _sigmoid),
    "multiclass": _softmax,
    "cross_entropy_lambda": _softplus,
}


def output_transform(objective: str) -> Callable[[np.ndarray], np.ndarray]:
    """Return the function from raw scores to predictions for a model's objective line, such as "binary sigmoid:1".

    The function returns a new float64 [classes, rows] array. It runs on one thread, without the GIL.
    """
    name, *words = objective.split() or ["custom"]
    if name not in _FUNCTIONS:
        raise InputError(f"objective {name[:40]!r} is not one of LightGBM's")
    options = dict(word.partition(":")[::2] for word in words)
    try:
        slope = float(options.get("sigmoid", 1)) if name in ("binary", "multiclassova") else 1.0
    except ValueError:
        slope = math.nan
    if not 0 < slope < math.inf:
        raise InputError(f"objective {objective[:60]!r} needs a positive sigmoid")
    function = _signed_square if name in _REGRESSIONS and "sqrt" in options else _FUNCTIONS[name]
    return functools.partial(_apply, function, slope)


def _apply(function: _Function, slope: float, raw_scores: np.ndarray) -> np.ndarray:
    predictions = np.array(raw_scores, np.float64, order="C")
    function(predictions, slope)
    return predictions
