"""LightGBM's metrics, over rows that arrive in blocks. Sums are exact, so blocks and threads change no bit."""

import math
from collections.abc import Callable

import numpy as np

from oocgbm.boosting.auc import area_under_curve
from oocgbm.boosting.row_sums import Blocks, sum_over_rows
from oocgbm.boosting.team import ALONE, Team
from oocgbm.errors import InputError, ParameterError
from oocgbm.model.outputs import OutputTransform
from oocgbm.params import Params
from oocgbm_kernels.cpu.threads import compiled

# LightGBM's floor under a probability, and the loss there, which it takes in single precision.
_EPSILON = float(np.float32(1e-15))
_LARGEST_SURPRISE = float(np.float32(-math.log(_EPSILON)))


def check_metrics(params: Params) -> None:
    for metric in params.metric:
        if metric.startswith("multi_") != (params.objective == "multiclass"):
            needs = "objective=multiclass" if metric.startswith("multi_") else "an objective with one output"
            raise ParameterError(f"metric={metric} needs {needs}, not objective={params.objective}")


def evaluate_metrics(
    params: Params, blocks: Blocks, *, memory: int, threads: int, team: Team = ALONE
) -> list[tuple[str, float, bool]]:
    """The name and value of each of `params.metric`, and whether higher is better.

    Every call of `blocks()` must give the same rows in the same order. A mean over no weight at all is NaN.
    The other members of `team` have the other rows.
    """
    check_metrics(params)
    losses = list(dict.fromkeys(_LOSSES[metric] for metric in params.metric if metric != "auc"))
    means = dict(zip(losses, _mean_losses(params, losses, blocks, memory, threads, team), strict=True))
    results = []
    for metric in params.metric:
        if metric == "auc":
            value = area_under_curve(blocks, memory=memory, threads=threads, team=team)
        else:
            value = math.sqrt(means[_LOSSES[metric]]) if metric == "rmse" else means[_LOSSES[metric]]
        is_top_k = metric == "multi_error" and params.multi_error_top_k > 1
        results.append((f"{metric}@{params.multi_error_top_k}" if is_top_k else metric, value, metric == "auc"))
    return results


# Each row's loss, from the predictions [classes, rows] and the labels.
_Loss = Callable[[np.ndarray, np.ndarray, Params], np.ndarray]


def _mean_losses(
    params: Params, losses: list[_Loss], blocks: Blocks, memory: int, threads: int, team: Team
) -> list[float]:
    if not losses:
        return []
    transform = OutputTransform.parse(f"{params.objective} sigmoid:{params.sigmoid!r}")

    def terms(first_row: int, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray | None) -> list[np.ndarray]:
        if len(scores) > 1:
            _check_classes(labels, len(scores), first_row)
        predictions = transform.apply(scores)
        row_losses = [loss(predictions, labels, params) for loss in losses]
        if weights is None:
            return [np.array([float(len(labels))]), *row_losses]
        return [weights, *(np.multiply(values, weights, out=values) for values in row_losses)]

    weight, *totals = sum_over_rows(blocks(), terms, 1 + len(losses), memory=memory, threads=threads, team=team)
    return [total / weight if weight else math.nan for total in totals]


def _check_classes(labels: np.ndarray, classes: int, first_row: int) -> None:
    if not (labels.min() >= 0 and labels.max() < classes):
        row = int(np.argmin((labels >= 0) & (labels < classes)))
        raise InputError(f"label {labels[row]:g} in row {first_row + row} is not a class from 0 to {classes - 1}")


def _squared_error(predictions: np.ndarray, labels: np.ndarray, params: Params) -> np.ndarray:
    errors = predictions[0] - labels
    with np.errstate(over="ignore"):
        return np.square(errors, out=errors)


def _absolute_error(predictions: np.ndarray, labels: np.ndarray, params: Params) -> np.ndarray:
    errors = predictions[0] - labels
    return np.abs(errors, out=errors)


def _binary_logloss(predictions: np.ndarray, labels: np.ndarray, params: Params) -> np.ndarray:
    # Arithmetic is several times faster than np.where on labels in no order.
    is_negative = (labels <= 0).astype(np.float64)
    return _surprise(is_negative + (1 - 2 * is_negative) * predictions[0])


def _binary_error(predictions: np.ndarray, labels: np.ndarray, params: Params) -> np.ndarray:
    return ((predictions[0] <= 0.5) == (labels > 0)).astype(np.float64)


def _multi_logloss(predictions: np.ndarray, labels: np.ndarray, params: Params) -> np.ndarray:
    return _surprise(_of_own_class(predictions, labels))


def _multi_error(predictions: np.ndarray, labels: np.ndarray, params: Params) -> np.ndarray:
    rank = (predictions >= _of_own_class(predictions, labels)).sum(axis=0, dtype=np.int32)
    return (rank > params.multi_error_top_k).astype(np.float64)


def _of_own_class(predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return predictions.ravel().take(labels.astype(np.int64) * len(labels) + np.arange(len(labels)))


@compiled
def _surprise(probabilities: np.ndarray) -> np.ndarray:
    """In place. NumPy's vector logarithm may round an element by its place in the array."""
    for row in range(len(probabilities)):
        probabilities[row] = -math.log(probabilities[row]) if probabilities[row] > _EPSILON else _LARGEST_SURPRISE
    return probabilities


_LOSSES: dict[str, _Loss] = {
    "l2": _squared_error,
    "rmse": _squared_error,
    "l1": _absolute_error,
    "binary_logloss": _binary_logloss,
    "binary_error": _binary_error,
    "multi_logloss": _multi_logloss,
    "multi_error": _multi_error,
}
