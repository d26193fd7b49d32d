"""Turns raw scores into predictions, as each of LightGBM's objectives does."""

import functools
import math
from collections.abc import Callable

import numpy as np

from oocgbm.errors import InputError
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.metric_records import Output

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


_FUNCTIONS: dict[Output, Callable[[np.ndarray, float], None]] = {
    Output.IDENTITY: _identity,
    Output.EXPONENTIAL: _exponential,
    Output.SIGMOID: _sigmoid,
    Output.SOFTMAX: _softmax,
    Output.SOFTPLUS: _softplus,
    Output.SIGNED_SQUARE: _signed_square,
}
_REGRESSIONS = ("regression", "regression_l1", "huber", "fair", "quantile", "mape")
_OUTPUTS = {
    **dict.fromkeys((*_REGRESSIONS, "lambdarank", "rank_xendcg", "cox", "custom"), Output.IDENTITY),
    **dict.fromkeys(("poisson", "gamma", "tweedie"), Output.EXPONENTIAL),
    **dict.fromkeys(("binary", "multiclassova", "cross_entropy"), Output.SIGMOID),
    "multiclass": Output.SOFTMAX,
    "cross_entropy_lambda": Output.SOFTPLUS,
}


def output_of(objective: str) -> tuple[Output, float]:
    """Return the `Output`, and the slope of a sigmoid, for a model's objective line, such as "binary sigmoid:1"."""
    name, *words = objective.split() or ["custom"]
    if name not in _OUTPUTS:
        raise InputError(f"objective {name[:40]!r} is not one of LightGBM's")
    options = dict(word.partition(":")[::2] for word in words)
    try:
        slope = float(options.get("sigmoid", 1)) if name in ("binary", "multiclassova") else 1.0
    except ValueError:
        slope = math.nan
    if not 0 < slope < math.inf:
        raise InputError(f"objective {objective[:60]!r} needs a positive sigmoid")
    return Output.SIGNED_SQUARE if name in _REGRESSIONS and "sqrt" in options else _OUTPUTS[name], slope


def output_transform(objective: str) -> Callable[[np.ndarray], np.ndarray]:
    """Return the function from raw scores to predictions for a model's objective line.

    The function returns a new float64 [classes, rows] array. It runs on one thread, without the GIL.
    """
    return functools.partial(_apply, *output_of(objective))


def _apply(output: Output, slope: float, raw_scores: np.ndarray) -> np.ndarray:
    predictions = np.array(raw_scores, np.float64, order="C")
    _FUNCTIONS[output](predictions, slope)
    return predictions
