"""The loss of each row, for the metrics that are sums over rows. Each is clamped and rounded as in LightGBM."""

import math
from collections.abc import Callable

import numpy as np

from oocgbm.metrics.settings import MetricSettings
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.rules import EPSILON

RowLoss = Callable[[np.ndarray, np.ndarray, MetricSettings], np.ndarray]
"""Takes the predictions [classes, rows] and the labels, and returns a new array with each row's loss."""

_LARGEST_LOG_LOSS = float(np.float32(-math.log(EPSILON)))
_LEAST_RATE = float(np.float32(1e-10))
_LEAST_PROBABILITY = 1e-12
_DEVIANCE_OFFSET = 1e-9


def _squared_error(predictions: np.ndarray, labels: np.ndarray, settings: MetricSettings) -> np.ndarray:
    errors = predictions[0] - labels
    return np.square(errors, out=errors)


def _absolute_error(predictions: np.ndarray, labels: np.ndarray, settings: MetricSettings) -> np.ndarray:
    errors = predictions[0] - labels
    return np.abs(errors, out=errors)


def _relative_error(predictions: np.ndarray, labels: np.ndarray, settings: MetricSettings) -> np.ndarray:
    return _absolute_error(predictions, labels, settings) / np.maximum(np.abs(labels), 1.0)


def _huber(predictions: np.ndarray, labels: np.ndarray, settings: MetricSettings) -> np.ndarray:
    errors = _absolute_error(predictions, labels, settings)
    slopes = np.minimum(errors, settings.alpha)
    return slopes * (errors - 0.5 * slopes)


def _fair(predictions: np.ndarray, labels: np.ndarray, settings: MetricSettings) -> np.ndarray:
    errors, scale = _absolute_error(predictions, labels, settings), settings.fair_c
    return scale * errors - scale * scale * _log_of_one_plus(errors / scale)


def _quantile(predictions: np.ndarray, labels: np.ndarray, settings: MetricSettings) -> np.ndarray:
    shortfalls = labels - predictions[0]
    return (settings.alpha - (shortfalls < 0)) * shortfalls


def _poisson(predictions: np.ndarray, labels: np.ndarray, settings: MetricSettings) -> np.ndarray:
    return np.maximum(predictions[0], _LEAST_RATE) - labels * _log(predictions[0].copy(), _LEAST_RATE)


def _gamma(predictions: np.ndarray, labels: np.ndarray, settings: MetricSettings) -> np.ndarray:
    inverses = 1 / predictions[0]
    return labels * inverses - _log(inverses.copy(), 0.0) - _single_log_error(labels.copy())


def _gamma_deviance(predictions: np.ndarray, labels: np.ndarray, settings: MetricSettings) -> np.ndarray:
    ratios = labels / (predictions[0] + _DEVIANCE_OFFSET)
    return 2 * (ratios - _log(ratios.copy(), 0.0) - 1)


def _tweedie(predictions: np.ndarray, labels: np.ndarray, settings: MetricSettings) -> np.ndarray:
    power = settings.tweedie_variance_power
    if power == 1:  # the formula divides by 0 here, and this is its limit but for a constant
        return _poisson(predictions, labels, settings)
    logs = _log(predictions[0].copy(), _LEAST_RATE)
    return _exp((2 - power) * logs) / (2 - power) - labels * _exp((1 - power) * logs) / (1 - power)


def _binary_logloss(predictions: np.ndarray, labels: np.ndarray, settings: MetricSettings) -> np.ndarray:
    # Arithmetic is several times faster than np.where on labels in no order.
    is_negative = (labels <= 0).astype(np.float64)
    return _negative_log(is_negative + (1 - 2 * is_negative) * predictions[0])


def _binary_error(predictions: np.ndarray, labels: np.ndarray, settings: MetricSettings) -> np.ndarray:
    return ((predictions[0] <= 0.5) == (labels > 0)).astype(np.float64)


def _cross_entropy(predictions: np.ndarray, labels: np.ndarray, settings: MetricSettings) -> np.ndarray:
    losses = -labels * _log(predictions[0].copy(), _LEAST_PROBABILITY)
    # LightGBM takes this complement in single precision.
    losses -= (1 - labels).astype(np.float32) * _log(1 - predictions[0], _LEAST_PROBABILITY)
    return losses


def _kullback_leibler(predictions: np.ndarray, labels: np.ndarray, settings: MetricSettings) -> np.ndarray:
    losses = _cross_entropy(predictions, labels, settings)
    for shares in (labels, 1 - labels):
        losses += shares * _log(shares.copy(), math.ulp(0.0))
    return losses


def _multi_logloss(predictions: np.ndarray, labels: np.ndarray, settings: MetricSettings) -> np.ndarray:
    return _negative_log(_of_true_class(predictions, labels))


def _multi_error(predictions: np.ndarray, labels: np.ndarray, settings: MetricSettings) -> np.ndarray:
    rank = (predictions >= _of_true_class(predictions, labels)).sum(axis=0, dtype=np.int32)
    return (rank > settings.multi_error_top_k).astype(np.float64)


def _of_true_class(predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return predictions.ravel().take(labels.astype(np.int64) * len(labels) + np.arange(len(labels)))


# The functions below work in place. They are plain loops because NumPy's vector code may round an element differently
# according to its place in the array.


@compiled
def _negative_log(probabilities: np.ndarray) -> np.ndarray:
    for row in range(len(probabilities)):
        probabilities[row] = -math.log(probabilities[row]) if probabilities[row] > EPSILON else _LARGEST_LOG_LOSS
    return probabilities


@compiled
def _log(values: np.ndarray, floor: float) -> np.ndarray:
    for row in range(len(values)):
        values[row] = math.log(floor if values[row] < floor else values[row])
    return values


@compiled
def _single_log_error(values: np.ndarray) -> np.ndarray:
    """Replace each value by its float64 log minus its float32 log, a rounding error that LightGBM's gamma has."""
    for row in range(len(values)):
        single = np.float32(values[row])
        values[row] = math.log(np.float64(single)) - math.log(single) if 0 < single < math.inf else 0.0
    return values


@compiled
def _log_of_one_plus(values: np.ndarray) -> np.ndarray:
    for row in range(len(values)):
        values[row] = math.log1p(values[row])
    return values


@compiled
def _exp(values: np.ndarray) -> np.ndarray:
    for row in range(len(values)):
        values[row] = math.exp(values[row])
    return values


ROW_LOSSES: dict[str, RowLoss] = {
    "l2": _squared_error,
    "rmse": _squared_error,
    "r2": _squared_error,
    "l1": _absolute_error,
    "mape": _relative_error,
    "huber": _huber,
    "fair": _fair,
    "quantile": _quantile,
    "poisson": _poisson,
    "gamma": _gamma,
    "gamma_deviance": _gamma_deviance,
    "tweedie": _tweedie,
    "binary_logloss": _binary_logloss,
    "binary_error": _binary_error,
    "cross_entropy": _cross_entropy,
    "kullback_leibler": _kullback_leibler,
    "multi_logloss": _multi_logloss,
    "multi_error": _multi_error,
}
