"""The metrics ndcg and map of each query. Every floating-point step repeats `query_scores.cu`."""

from functools import partial

import numpy as np

from oocgbm_kernels.cpu.auc import Columns, columns_of
from oocgbm_kernels.cpu.exact_sums import add_exactly
from oocgbm_kernels.cpu.gradients import to_float
from oocgbm_kernels.cpu.ranking import ideal_gains
from oocgbm_kernels.cpu.score_order import rank_rows
from oocgbm_kernels.cpu.threads import compiled, run_queries
from oocgbm_kernels.metric_records import LIMBS, QueryRules, ScoreBatch

_MOST_TERM_BYTES = 4 << 20
_STEPS_PER_ROW = 16


def sum_query_scores(threads: int, rules: QueryRules, batch: ScoreBatch, starts: np.ndarray) -> np.ndarray:
    """Does `MetricKernels.sum_query_scores`."""
    sums, step = np.zeros((1 + len(rules.tops), LIMBS), np.int64), max(_MOST_TERM_BYTES // (8 * len(rules.tops)), 1)
    for first in range(0, len(starts) - 1, step):
        some = starts[first : first + step + 1]
        terms, longest = np.zeros((len(sums), len(some) - 1)), int(np.diff(some).max())
        work = partial(_score_queries, *rules, columns_of(batch), some, longest, terms[1:], terms[0])
        run_queries(threads, some, _STEPS_PER_ROW, work)
        for values, limbs in zip(terms, sums, strict=True):
            add_exactly(values, limbs)
    return sums


@compiled
def _score_queries(
    tops: np.ndarray,
    gains: np.ndarray,
    discounts: np.ndarray,
    columns: Columns,
    starts: np.ndarray,
    longest: int,
    terms: np.ndarray,
    weights: np.ndarray,
    first: int,
    stop: int,
) -> None:
    """Computes the metric of the queries `first` to `stop`: ndcg, or average precision if `gains` is empty.

    `starts` cuts the rows into queries of at most `longest` rows. `weights[query]` gets a query's weight,
    and `terms[i, query]` that times the metric over its top `tops[i]` rows.
    """
    room, counts, values = np.empty((2, longest), np.int64), np.zeros(len(gains), np.int64), np.empty(tops[-1])
    scores, all_labels, row_weights, selected, divisor = columns
    divided = np.empty(longest)
    for query in range(first, stop):
        rows = slice(starts[query], starts[query + 1])
        if len(selected) and not selected[rows.start]:
            continue
        for row in range(rows.stop - rows.start):
            divided[row] = scores[rows.start + row] / divisor
        labels, order = all_labels[rows], rank_rows(divided[: rows.stop - rows.start], tops[-1], room)
        weight = weights[query] = _mean_weight(row_weights[rows])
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
    """Returns a query's weight: the mean of its rows' weights, in single precision as in LightGBM, or 1 without any."""
    total = np.float32(0)
    for row in range(len(weights)):
        total += to_float(weights[row])
    return float(to_float(np.float64(total) / len(weights))) if len(weights) else 1.0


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
