"""The CPU's `MetricKernels`. `metric_protocol.py` describes each."""

from collections.abc import Callable
from functools import partial

import numpy as np

from oocgbm_kernels.cpu import auc, query_scores, row_losses
from oocgbm_kernels.cpu.threads import run_parts, run_ranges
from oocgbm_kernels.metric_records import (
    STRIPE_ROWS,
    GatheredScores,
    Marking,
    QueryRules,
    RowLossRules,
    ScoreBatch,
    ScoreBuckets,
)
from oocgbm_kernels.records import Buffer

_STEPS_PER_SCORE = 4


class CpuMetricKernels:
    """The `MetricKernels` of the CPU. Each method shares its work among up to `threads` threads."""

    def __init__(self, threads: int) -> None:
        self._threads = threads

    def sum_losses(self, rules: RowLossRules, batch: ScoreBatch, memory: int) -> np.ndarray:
        work = partial(row_losses.sum_losses, rules, batch, memory // self._threads)
        return np.sum(run_ranges(self._threads, len(batch.labels), len(batch.scores) * _STEPS_PER_SCORE, work), axis=0)

    def sum_query_scores(self, rules: QueryRules, batch: ScoreBatch, starts: np.ndarray) -> np.ndarray:
        return query_scores.sum_query_scores(self._threads, rules, batch, starts)

    def count_scores(self, batch: ScoreBatch, first_row: int, buckets: ScoreBuckets, tables: Buffer) -> None:
        self._run_lanes(auc.count_scores, batch, first_row, buckets, tables)

    def gather_scores(
        self, batch: ScoreBatch, first_row: int, buckets: ScoreBuckets, cursors: Buffer, gathered: GatheredScores
    ) -> None:
        weights = gathered.keys[:0] if gathered.weights is None else gathered.weights
        self._run_lanes(partial(auc.gather_scores, gathered.keys, weights), batch, first_row, buckets, cursors)

    def sum_marks(self, gathered: GatheredScores, spare: GatheredScores | None, marking: Marking) -> int:
        return auc.sum_marks_in_threads(self._threads, gathered, marking)

    def _run_lanes(
        self, work: Callable[..., None], batch: ScoreBatch, first_row: int, buckets: ScoreBuckets, by_lane: np.ndarray
    ) -> None:
        """Has a thread for each lane call `work` on that lane's stripes of rows, and its line of `by_lane`."""
        columns, lanes = auc.columns_of(batch), len(by_lane)

        def run_lane(part: int) -> None:
            stripe = first_row // STRIPE_ROWS + part
            work(columns, buckets, by_lane[stripe % lanes], stripe * STRIPE_ROWS - first_row, lanes * STRIPE_ROWS)

        stripes = (first_row % STRIPE_ROWS + len(batch.labels) - 1) // STRIPE_ROWS + 1
        run_parts(max(self._threads, lanes), min(stripes, lanes), run_lane)
