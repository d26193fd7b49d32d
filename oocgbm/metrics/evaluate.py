"""Computes a run's metrics from scored rows. Sums are exact, so no result depends on batches, threads or workers."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from oocgbm.metrics.auc import area_under_curve, average_precision
from oocgbm.metrics.auc_mu import auc_mu
from oocgbm.metrics.ranking import ranking_metric
from oocgbm.metrics.row_losses import ROW_LOSSES, RowLoss
from oocgbm.metrics.row_sums import ReadBatches, ScoreBatch, rounded_weight, sum_over_rows
from oocgbm.metrics.settings import MetricResult, MetricSettings
from oocgbm.model.outputs import output_transform
from oocgbm.runtime.team import Team
from oocgbm.training_data.whole_queries import QueryBatch

# LightGBM's r2 treats a sum of squares below this as 0.
_LEAST_SQUARES = float(np.float32(1e-35))


def evaluate_metrics(
    settings: MetricSettings,
    read_batches: ReadBatches,
    read_queries: Callable[[str], Iterator[QueryBatch]],
    memory: int,
    threads: int,
    team: Team,
) -> list[MetricResult]:
    """Compute each metric in `settings` over all workers' rows, using about `memory` bytes.

    `settings.check_objective` and `check_labels` must have passed. `read_queries(metric)` gives the rows grouped by
    query, for "ndcg" and "map". A mean is NaN if the weights sum to 0. A worker of higher rank must have later rows.
    """
    summed = _Sums(settings, read_batches, memory, threads, team).values()
    areas: dict[str, Callable[..., float]] = {
        "auc": area_under_curve,
        "average_precision": average_precision,
        "auc_mu": functools.partial(auc_mu, settings),
    }
    results: list[MetricResult] = []
    for metric in settings.names:
        if metric in summed:
            is_top_k = metric == "multi_error" and settings.multi_error_top_k > 1
            name = f"{metric}@{settings.multi_error_top_k}" if is_top_k else metric
            results.append((name, summed[metric], metric == "r2"))
        elif metric in areas:
            results.append((metric, areas[metric](read_batches, memory, threads, team), True))
        else:
            results += ranking_metric(settings, metric, read_queries(metric), threads, team)
    return results


@dataclasses.dataclass(frozen=True)
class _Sums:
    """Computes the metrics that are sums over rows, in one pass. r2 and weighted cross-entropies need a second pass."""

    settings: MetricSettings
    read_batches: ReadBatches
    memory: int
    threads: int
    team: Team

    def values(self) -> dict[str, float]:
        metrics = [metric for metric in self.settings.names if metric in ROW_LOSSES]
        if not metrics:
            return {}
        losses = [*dict.fromkeys(ROW_LOSSES[metric] for metric in metrics), *([_label] if "r2" in metrics else [])]
        transform = output_transform(self.settings.objective.text)
        weight, *sums = self._add_up(losses, transform)
        totals = dict(zip(losses, sums, strict=True))
        divisors = dict.fromkeys(metrics, weight)
        if entropies := {"cross_entropy", "kullback_leibler"}.intersection(metrics):
            divisors |= dict.fromkeys(entropies, rounded_weight(self.read_batches, weight, self.team))
        return {metric: self._value(metric, totals, divisors[metric]) for metric in metrics}

    def _value(self, metric: str, totals: dict[RowLoss, float], weight: float) -> float:
        total = totals[ROW_LOSSES[metric]]
        if metric == "gamma_deviance":  # LightGBM reports the sum
            return total
        if not weight:
            return math.nan
        if metric == "r2":
            return self._r2(total, totals[_label] / weight, weight)
        return math.sqrt(total / weight) if metric == "rmse" else total / weight

    def _r2(self, squared_errors: float, mean_label: float, weight: float) -> float:
        _, spread = self._add_up([lambda _, labels, settings: np.square(labels - mean_label)], lambda scores: scores)
        # Equal labels may still differ from their mean by its rounding.
        if spread < _LEAST_SQUARES or math.sqrt(spread / weight) <= 2 * math.ulp(mean_label):
            return float(squared_errors < _LEAST_SQUARES)
        return 1 - squared_errors / spread

    def _add_up(self, losses: list[RowLoss], transform: Callable[[np.ndarray], np.ndarray]) -> list[float]:
        """Return the rows' total weight, and then each loss's weighted sum. `transform` turns scores to predictions."""

        def terms(batch: ScoreBatch) -> list[np.ndarray]:
            scores, labels, weights = batch
            predictions = transform(scores)
            with np.errstate(all="ignore"):  # a loss may well be infinite
                row_losses = [loss(predictions, labels, self.settings) for loss in losses]
                if weights is None:
                    return [np.array([float(len(labels))]), *row_losses]
                return [weights, *(np.multiply(values, weights, out=values) for values in row_losses)]

        return sum_over_rows(self.read_batches(), terms, 1 + len(losses), self.memory, self.threads, self.team)


def _label(predictions: np.ndarray, labels: np.ndarray, settings: MetricSettings) -> np.ndarray:
    return labels.copy()
