"""The loss of each row, clamped and rounded as in LightGBM's metrics. Each step is the same as in `row_losses.cu`.

A loss takes the predictions [classes, rows], the labels and its one parameter, and returns a new array.
"""

import math
from collections.abc import Callable

import numpy as np

from oocgbm_kernels.cpu.exact_sums import add_exactly
from oocgbm_kernels.cpu.portable_math import log_of_one_plus, whole_exp, whole_log
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.metric_records import LIMBS, Output, RowLoss, RowLossRules, ScoreBatch
from oocgbm_kernels.rules import EPSILON

_LARGEST_LOG_LOSS = float(np.float32(-math.log(EPSILON)))
_LEAST_RATE = float(np.float32(1e-10))
_LEAST_PROBABILITY = 1e-12
_DEVIANCE_OFFSET = 1e-9
# A thread works on so few rows at a time that they stay in the processor's cache.
_MOST_BYTES_AT_ONCE, _LEAST_ROWS_AT_ONCE = 4 << 20, 256
_WORKING_COLUMNS = 8


def sum_losses(rules: RowLossRules, batch: ScoreBatch, memory: int, start: int, stop: int) -> np.ndarray:
    """Returns the exact sum of each loss over rows [start, stop), using about `memory` bytes."""
    sums, row_bytes = np.zeros((len(rules.losses), LIMBS), np.int64), 8 * (2 * len(batch.scores) + _WORKING_COLUMNS)
    step = max(min(memory, _MOST_BYTES_AT_ONCE) // row_bytes, _LEAST_ROWS_AT_ONCE)
    for first in range(start, stop, step):
        scores, labels, weights, selected, divisor = batch.part(first, min(first + step, stop))
        if selected is not None:
            chosen = np.flatnonzero(selected)
            scores, labels, weights = scores[:, chosen], labels[chosen], None if weights is None else weights[chosen]
        with np.errstate(all="ignore"):  # A loss may well be infinite.
            predictions = _predict(np.divide(scores, divisor, order="C"), rules)
            for limbs, (loss, shape) in zip(sums, rules.losses, strict=True):
                add_exactly(_weighted_losses(loss, predictions, labels, weights, shape), limbs)
    return sums


def _weighted_losses(
    loss: RowLoss, predictions: np.ndarray, labels: np.ndarray, weights: np.ndarray | None, shape: float
) -> np.ndarray:
    if loss == RowLoss.ROWS:
        return np.ones(len(labels))
    if loss == RowLoss.INTENSITY:
        rates = _log_of_one_plus(_exp(predictions[0].copy())) if shape == 1 else predictions[0]
        return _cross_entropy(1 - _exp(-(rates if weights is None else rates * weights))[None], labels, shape)
    values = _LOSSES[loss](predictions, labels, shape)
    return values if weights is None else np.multiply(values, weights, out=values)


def _predict(scores: np.ndarray, rules: RowLossRules) -> np.ndarray:
    """Turns raw `scores` into predictions, in place."""
    if rules.output == Output.SIGNED_SQUARE:
        scores *= np.abs(scores)
    elif rules.output == Output.SIGMOID:
        _exp(np.multiply(scores, -rules.slope, out=scores).reshape(-1))
        np.reciprocal(np.add(scores, 1, out=scores), out=scores)
    elif rules.output == Output.SOFTMAX:
        _exp(np.subtract(scores, scores.max(axis=0), out=scores).reshape(-1))
        scores /= sum(scores)  # NumPy's own sum may add in another order.
    elif rules.output == Output.EXPONENTIAL:
        _exp(scores.reshape(-1))
    elif rules.output == Output.SOFTPLUS:
        _log_of_one_plus(_exp(scores.reshape(-1)))
    return scores


def _squared_error(predictions: np.ndarray, labels: np.ndarray, shape: float) -> np.ndarray:
    errors = predictions[0] - labels
    return np.square(errors, out=errors)


def _absolute_error(predictions: np.ndarray, labels: np.ndarray, shape: float) -> np.ndarray:
    errors = predictions[0] - labels
    return np.abs(errors, out=errors)


def _relative_error(predictions: np.ndarray, labels: np.ndarray, shape: float) -> np.ndarray:
    return _absolute_error(predictions, labels, shape) / np.maximum(np.abs(labels), 1.0)


def _huber(predictions: np.ndarray, labels: np.ndarray, shape: float) -> np.ndarray:
    errors = _absolute_error(predictions, labels, shape)
    slopes = np.minimum(errors, shape)
    return slopes * (errors - 0.5 * slopes)


def _fair(predictions: np.ndarray, labels: np.ndarray, shape: float) -> np.ndarray:
    errors = _absolute_error(predictions, labels, shape)
    return shape * errors - shape * shape * _log_of_one_plus(errors / shape)


def _quantile(predictions: np.ndarray, labels: np.ndarray, shape: float) -> np.ndarray:
    shortfalls = labels - predictions[0]
    return (shape - (shortfalls < 0)) * shortfalls


def _poisson(predictions: np.ndarray, labels: np.ndarray, shape: float) -> np.ndarray:
    return np.maximum(predictions[0], _LEAST_RATE) - labels * _log(predictions[0].copy(), _LEAST_RATE)


def _gamma(predictions: np.ndarray, labels: np.ndarray, shape: float) -> np.ndarray:
    inverses = 1 / predictions[0]
    return labels * inverses - _log(inverses.copy(), 0.0)


def _gamma_deviance(predictions: np.ndarray, labels: np.ndarray, shape: float) -> np.ndarray:
    ratios = labels / (predictions[0] + _DEVIANCE_OFFSET)
    return 2 * (ratios - _log(ratios.copy(), 0.0) - 1)


def _tweedie(predictions: np.ndarray, labels: np.ndarray, shape: float) -> np.ndarray:
    logs = _log(predictions[0].copy(), _LEAST_RATE)
    return _exp((2 - shape) * logs) / (2 - shape) - labels * _exp((1 - shape) * logs) / (1 - shape)


def _binary_logloss(predictions: np.ndarray, labels: np.ndarray, shape: float) -> np.ndarray:
    # Arithmetic is several times faster than np.where on labels in no order.
    is_negative = (labels <= 0).astype(np.float64)
    return _negative_log(is_negative + (1 - 2 * is_negative) * predictions[0])


def _binary_error(predictions: np.ndarray, labels: np.ndarray, shape: float) -> np.ndarray:
    return ((predictions[0] <= 0.5) == (labels > 0)).astype(np.float64)


def _cross_entropy(predictions: np.ndarray, labels: np.ndarray, shape: float) -> np.ndarray:
    losses = -labels * _log(predictions[0].copy(), _LEAST_PROBABILITY)
    # LightGBM takes this complement in single precision.
    losses -= (1 - labels).astype(np.float32) * _log(1 - predictions[0], _LEAST_PROBABILITY)
    return losses


def _kullback_leibler(predictions: np.ndarray, labels: np.ndarray, shape: float) -> np.ndarray:
    losses = _cross_entropy(predictions, labels, shape)
    for shares in (labels, 1 - labels):
        losses += shares * _log(shares.copy(), math.ulp(0.0))
    return losses


def _multi_logloss(predictions: np.ndarray, labels: np.ndarray, shape: float) -> np.ndarray:
    return _negative_log(_of_true_class(predictions, labels))


def _multi_error(predictions: np.ndarray, labels: np.ndarray, shape: float) -> np.ndarray:
    rank = (predictions >= _of_true_class(predictions, labels)).sum(axis=0, dtype=np.int32)
    return (rank > shape).astype(np.float64)


def _event_score(predictions: np.ndarray, labels: np.ndarray, shape: float) -> np.ndarray:
    """The labels are outcomes, which are odd if censored. Scores count up to `shape` from 0."""
    return np.where(labels.astype(np.int64) & 1, 0.0, np.clip(predictions[0], -shape, shape))


def _of_true_class(predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return predictions.ravel().take(labels.astype(np.int64) * len(labels) + np.arange(len(labels)), mode="clip")


# The functions below work in place. NumPy's own would give other bits than a GPU's.


@compiled
def _negative_log(probabilities: np.ndarray) -> np.ndarray:
    for row in range(len(probabilities)):
        probabilities[row] = -whole_log(probabilities[row]) if probabilities[row] > EPSILON else _LARGEST_LOG_LOSS
    return probabilities


@compiled
def _log(values: np.ndarray, floor: float) -> np.ndarray:
    for row in range(len(values)):
        values[row] = whole_log(floor if values[row] < floor else values[row])
    return values


@compiled
def _log_of_one_plus(values: np.ndarray) -> np.ndarray:
    for row in range(len(values)):
        values[row] = log_of_one_plus(values[row])
    return values


@compiled
def _exp(values: np.ndarray) -> np.ndarray:
    for row in range(len(values)):
        values[row] = whole_exp(values[row])
    return values


_LOSSES: dict[RowLoss, Callable[[np.ndarray, np.ndarray, float], np.ndarray]] = {
    RowLoss.ONE: lambda _, labels, shape: np.ones(len(labels)),
    RowLoss.IS_NEGATIVE: lambda _, labels, shape: 1.0 - (labels > 0),
    RowLoss.IS_POSITIVE: lambda _, labels, shape: 1.0 * (labels > 0),
    RowLoss.LABEL: lambda _, labels, shape: labels.copy(),
    RowLoss.LABEL_SPREAD: lambda _, labels, shape: np.square(labels - shape),
    RowLoss.SQUARED_ERROR: _squared_error,
    RowLoss.ABSOLUTE_ERROR: _absolute_error,
    RowLoss.RELATIVE_ERROR: _relative_error,
    RowLoss.HUBER: _huber,
    RowLoss.FAIR: _fair,
    RowLoss.QUANTILE: _quantile,
    RowLoss.POISSON: _poisson,
    RowLoss.GAMMA: _gamma,
    RowLoss.GAMMA_DEVIANCE: _gamma_deviance,
    RowLoss.TWEEDIE: _tweedie,
    RowLoss.BINARY_LOGLOSS: _binary_logloss,
    RowLoss.BINARY_ERROR: _binary_error,
    RowLoss.CROSS_ENTROPY: _cross_entropy,
    RowLoss.KULLBACK_LEIBLER: _kullback_leibler,
    RowLoss.MULTI_LOGLOSS: _multi_logloss,
    RowLoss.MULTI_ERROR: _multi_error,
    RowLoss.EVENT_SCORE: _event_score,
}
