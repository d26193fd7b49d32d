"""Computes a run's metrics from scored rows. Sums are exact, so no result depends on batches, threads or workers."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from oocgbm.metrics.auc import area_under_curve, average_precision
from oocgbm.metrics.auc_mu import auc_mu
from oocgbm.metrics.ranking import QueryRun, ranking_metric
from oocgbm.metrics.row_sums import ReadBatches, Workplace, sum_losses
from oocgbm.metrics.settings import MetricResult, MetricSettings
from oocgbm.metrics.single_precision import gamma_log_error, rounded_weight
from oocgbm.metrics.survival import concordance, cox_nll
from oocgbm.model.outputs import output_of
from oocgbm.objectives.cox import Cohort
from oocgbm_kernels.metric_records import RowLoss, RowLossRules

_AREAS = {"auc": area_under_curve, "average_precision": average_precision}
_OF_SURVIVAL = {"cox_nll": cox_nll, "concordance": concordance}
SORTING_METRICS = (*_AREAS, "concordance")
"""The metrics that sort the scores on the device."""

# LightGBM's r2 treats a sum of squares below this as 0.
_LEAST_SQUARES = float(np.float32(1e-35))

_Loss = tuple[RowLoss, float]
_WEIGHT = (RowLoss.ONE, 0.0)
# These metrics need one more sum, which does not depend on the scores.
_FIXED_SUMS = {"r2": (RowLoss.LABEL, 0.0), "cross_entropy_lambda": (RowLoss.ROWS, 0.0)}
# These metrics are sums over rows. Each has its loss, and the field of `MetricSettings` with that loss's parameter.
_LOSSES = {
    **dict.fromkeys(("l2", "rmse", "r2"), (RowLoss.SQUARED_ERROR, None)),
    "l1": (RowLoss.ABSOLUTE_ERROR, None),
    "mape": (RowLoss.RELATIVE_ERROR, None),
    "huber": (RowLoss.HUBER, "alpha"),
    "fair": (RowLoss.FAIR, "fair_c"),
    "quantile": (RowLoss.QUANTILE, "alpha"),
    "poisson": (RowLoss.POISSON, None),
    "gamma": (RowLoss.GAMMA, None),
    "gamma_deviance": (RowLoss.GAMMA_DEVIANCE, None),
    "tweedie": (RowLoss.TWEEDIE, "tweedie_variance_power"),
    "binary_logloss": (RowLoss.BINARY_LOGLOSS, None),
    "binary_error": (RowLoss.BINARY_ERROR, None),
    "cross_entropy": (RowLoss.CROSS_ENTROPY, None),
    "cross_entropy_lambda": (RowLoss.INTENSITY, None),
    "kullback_leibler": (RowLoss.KULLBACK_LEIBLER, None),
    "multi_logloss": (RowLoss.MULTI_LOGLOSS, None),
    "multi_error": (RowLoss.MULTI_ERROR, "multi_error_top_k"),
}


class ScoreSource(NamedTuple):
    """The rows to evaluate, in each of the forms that a metric may need."""

    on_device: ReadBatches
    on_host: ReadBatches
    """These batches have only the selected rows, and their scores are divided already."""
    queries: Callable[[str], Iterator[QueryRun]]
    """Gives the rows grouped by query. It takes the name of the metric that needs them, for its error."""
    constants: dict[str, Any]
    """What has been found out about the labels and weights, to be kept from one round to the next."""
    cohort: Cohort | None = None


def evaluate_metrics(settings: MetricSettings, source: ScoreSource, place: Workplace) -> list[MetricResult]:
    """Compute each metric in `settings` over all workers' rows. A mean is NaN if the weights sum to 0.

    `settings.check_objective` and `check_labels` must have passed.
    """
    sums, results = _Sums(settings, source, place), list[MetricResult]()
    for metric in settings.names:
        if metric in _LOSSES:
            is_top_k = metric == "multi_error" and settings.multi_error_top_k > 1
            name = f"{metric}@{settings.multi_error_top_k}" if is_top_k else metric
            results.append((name, sums.value(metric), metric == "r2"))
        elif metric in _AREAS:
            results.append((metric, _AREAS[metric](source.on_device, place), True))
        elif metric in _OF_SURVIVAL:
            assert source.cohort is not None
            value = _OF_SURVIVAL[metric](source.cohort, place, source.constants)
            results.append((metric, value, metric == "concordance"))
        elif metric == "auc_mu":
            results.append((metric, auc_mu(settings, source.on_host, place), True))
        else:
            results += ranking_metric(settings, metric, source.queries(metric), place.team)
    return results


class _Sums:
    """Adds up, in one pass, the losses of all the metrics that are sums over rows."""

    def __init__(self, settings: MetricSettings, source: ScoreSource, place: Workplace) -> None:
        self._source, self._place = source, place
        self._losses = {metric: _loss_of(metric, settings) for metric in settings.names if metric in _LOSSES}
        if not self._losses:
            return
        fixed = [_WEIGHT, *(loss for metric, loss in _FIXED_SUMS.items() if metric in self._losses)]
        losses = (
            *dict.fromkeys(self._losses.values()),
            *(loss for loss in fixed if loss[0].name not in source.constants),
        )
        rules = RowLossRules(losses, *output_of(settings.objective.text))
        self._totals = dict(zip(losses, sum_losses(source.on_device(), rules, place), strict=True))
        source.constants.update({loss[0].name: self._totals[loss] for loss in fixed if loss in losses})

    def value(self, metric: str) -> float:
        total, weight = self._totals[self._losses[metric]], self._source.constants[RowLoss.ONE.name]
        on_host, team = self._source.on_host, self._place.team
        if metric == "gamma_deviance":  # LightGBM reports the sum.
            return total
        if not weight:
            return math.nan
        if metric == "cross_entropy_lambda":
            return total / self._source.constants[RowLoss.ROWS.name]
        if metric == "r2":
            return self._r2(total, self._source.constants[RowLoss.LABEL.name] / weight, weight)
        if metric == "gamma":
            total -= self._constant("log error", lambda: gamma_log_error(on_host, team))
        if metric in ("cross_entropy", "kullback_leibler"):
            return total / self._constant("rounded weight", lambda: rounded_weight(on_host, weight, team))
        return math.sqrt(total / weight) if metric == "rmse" else total / weight

    def _r2(self, squared_errors: float, mean_label: float, weight: float) -> float:
        rules = RowLossRules(((RowLoss.LABEL_SPREAD, mean_label),))
        spread = self._constant("spread", lambda: sum_losses(self._source.on_device(), rules, self._place)[0])
        # Equal labels may still differ from their mean by its rounding.
        if spread < _LEAST_SQUARES or math.sqrt(spread / weight) <= 2 * math.ulp(mean_label):
            return float(squared_errors < _LEAST_SQUARES)
        return 1 - squared_errors / spread

    def _constant(self, name: str, compute: Callable[[], float]) -> float:
        if name not in self._source.constants:
            self._source.constants[name] = compute()
        return self._source.constants[name]


def _loss_of(metric: str, settings: MetricSettings) -> _Loss:
    loss, parameter = _LOSSES[metric]
    if loss == RowLoss.INTENSITY:
        return loss, float(settings.objective.name == "custom")
    shape = float(getattr(settings, parameter)) if parameter else 0.0
    # Tweedie's formula divides by 0 at this power, and Poisson's is its limit but for a constant.
    return (RowLoss.POISSON, 0.0) if (loss, shape) == (RowLoss.TWEEDIE, 1) else (loss, shape)
