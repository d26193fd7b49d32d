"""The metrics ndcg and map: means over the queries, from exact sums."""

import math
from collections.abc import Iterable
from functools import partial

import numpy as np

from oocgbm.metrics.row_sums import sum_over_workers
from oocgbm.metrics.settings import MetricResult, MetricSettings
from oocgbm.objectives.lambdarank import rank_discounts
from oocgbm.runtime.exact_sum import ExactSum
from oocgbm.runtime.team import Team
from oocgbm.training_data.whole_queries import QueryBatch, QueryRows
from oocgbm_kernels.cpu.ranking import ideal_gains
from oocgbm_kernels.cpu.score_order import rank_rows
from oocgbm_kernels.cpu.threads import compiled, run_queries

_MOST_TERM_BYTES = 4 << 20
_STEPS_PER_ROW = 16


def ranking_metric(
    settings: MetricSettings, name: str, batches: Iterable[QueryBatch], threads: int, team: Team
) -> list[MetricResult]:
    """Return the metric `name`, "ndcg" or "map", over each query's top k rows, for each k in `settings.eval_at`.

    For ndcg the labels must have passed `settings.check_labels`. If the queries' total weight is 0, the value is NaN.
    """
    gains = np.array(settings.objective.ranking.gains if name == "ndcg" else ())
    step = max(_MOST_TERM_BYTES // (8 * len(settings.eval_at)), 1)
    sums = [ExactSum() for _ in range(1 + len(settings.eval_at))]
    for batch in batches:
        for first in range(0, 0 if batch.first_own else len(batch.starts) - 1, step):
            starts = batch.starts[first : first + step + 1]
            longest, count = int(np.diff(starts).max()), len(starts) - 1
            tops = np.array([min(top, longest) for top in settings.eval_at])
            terms, weights = np.empty((len(tops), count)), np.empty(count)
            rules = (tops, gains, rank_discounts(int(tops[-1])))
            work = partial(_score_queries, *rules, batch.members, starts, longest, terms, weights)
            run_queries(threads, starts, _STEPS_PER_ROW, work)
            for total, values in zip(sums, [weights, *terms], strict=True):
                total.add(values)
    weight, *totals = sum_over_workers(sums, team)
    return [
        (f"{name}@{top}", total / weight if weight else math.nan, True)
        for top, total in zip(settings.eval_at, totals, strict=True)
    ]


@compiled
def _score_queries(
    tops: np.ndarray,
    gains: np.ndarray,
    discounts: np.ndarray,
    members: QueryRows,
    starts: np.ndarray,
    longest: int,
    terms: np.ndarray,
    weights: np.ndarray,
    first: int,
    stop: int,
) -> None:
    """Compute the metric of the queries `first` to `stop`: ndcg, or average precision if `gains` is empty.

    `starts` cuts the rows, `members`, into queries of at most `longest` rows. `weights[query]` gets a query's weight,
    and `terms[i, query]` that times the metric over its top `tops[i]` rows.
    """
    room, counts, values = np.empty((2, longest), np.int64), np.zeros(len(gains), np.int64), np.empty(tops[-1])
    for query in range(first, stop):
        rows = slice(starts[query], starts[query + 1])
        labels, order = members.labels[rows], rank_rows(members.scores[rows], tops[-1], room)
        weight = weights[query] = _mean_weight(members.weights[rows])
        if len(gains):
            ideal_gains(labels, gains, discounts, counts, values[: len(order)])
            # LightGBM counts 1 for a query with nothing to find, whatever its weight.
            if not values[min(tops[0], len(order)) - 1] > 0:
                for line in range(len(tops)):
                    terms[line, query] = 1.0
                continue
            gained = 0.0
            for rank in range(len(order)):
                gained += gains[int(labels[order[rank]])] * discounts[rank]
                values[rank] = gained / values[rank]
        else:
            _average_precisions(labels, order, values)
        for line in range(len(tops)):
            terms[line, query] = values[min(tops[line], len(order)) - 1] * weight


@compiled
def _mean_weight(weights: np.ndarray) -> float:
    """Return a query's weight: the mean of its rows' weights, in single precision as in LightGBM, or 1 without any."""
    total = np.float32(0)
    for row in range(len(weights)):
        total += np.float32(weights[row])
    return float(total / np.float32(len(weights))) if len(weights) else 1.0


@compiled
def _average_precisions(labels: np.ndarray, order: np.ndarray, out: np.ndarray) -> None:
    relevant, hits, total = 0, 0, 0.0
    for row in range(len(labels)):
        relevant += labels[row] > 0.5
    for rank in range(len(order)):
        if labels[order[rank]] > 0.5:
            hits += 1
            total += hits / (rank + 1.0)
        out[rank] = total / min(relevant, rank + 1) if relevant else 1.0
