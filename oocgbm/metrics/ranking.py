"""The metrics ndcg and map: means over the queries, from exact sums."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from oocgbm.metrics.row_sums import sum_over_workers
from oocgbm.metrics.settings import MetricResult, MetricSettings
from oocgbm.objectives.lambdarank import rank_discounts
from oocgbm.runtime.exact_sum import ExactSum
from oocgbm.runtime.team import Team
from oocgbm.training_data.whole_queries import QueryBatch
from oocgbm_kernels.cpu.metric_kernels import CpuMetricKernels
from oocgbm_kernels.metric_protocol import MetricKernels
from oocgbm_kernels.metric_records import QueryRules, ScoreBatch


class QueryRun(NamedTuple):
    """Consecutive whole queries of `batch`, which `starts` bounds, with the kernels of the device that has them."""

    kernels: MetricKernels
    batch: ScoreBatch
    starts: np.ndarray


def runs_on_host(batches: Iterable[QueryBatch], threads: int) -> Iterator[QueryRun]:
    """Yield the queries of `batches`, except those that an earlier worker counts."""
    kernels = CpuMetricKernels(threads)
    for (scores, labels, weights), starts, *_, first_own in batches:
        if len(starts) > 1 and not first_own:
            yield QueryRun(kernels, ScoreBatch(scores[None], labels, weights if len(weights) else None), starts)


def ranking_metric(settings: MetricSettings, name: str, runs: Iterable[QueryRun], team: Team) -> list[MetricResult]:
    """Return the metric `name`, "ndcg" or "map", over each query's top k rows, for each k in `settings.eval_at`.

    For ndcg the labels must have passed `settings.check_labels`. If the queries' total weight is 0, the value is NaN.
    """
    gains = np.array(settings.objective.ranking.gains if name == "ndcg" else (), np.float64)
    sums = [ExactSum() for _ in range(1 + len(settings.eval_at))]
    for kernels, batch, starts in runs:
        longest = int(np.diff(starts).max())
        tops = np.array([min(top, longest) for top in settings.eval_at], np.int64)
        rules = QueryRules(tops, gains, rank_discounts(int(tops[-1])))
        for total, limbs in zip(sums, kernels.sum_query_scores(rules, batch, starts), strict=True):
            total.add_limbs(limbs)
    weight, *totals = sum_over_workers(sums, team)
    return [
        (f"{name}@{top}", total / weight if weight else math.nan, True)
        for top, total in zip(settings.eval_at, totals, strict=True)
    ]
