"""The CPU's `SurvivalKernels`. `survival_protocol.py` describes each."""

from collections.abc import Callable
from functools import partial

import numpy as np

from oocgbm_kernels.cpu import concordance, risk_sets
from oocgbm_kernels.cpu.auc import columns_of
from oocgbm_kernels.cpu.threads import run_ranges
from oocgbm_kernels.metric_records import ScoreBatch
from oocgbm_kernels.records import Buffer
from oocgbm_kernels.survival_records import OutcomeFilter, RankSums

_STEPS_PER_RISK = 4
# A further thread needs a table of its own, which pays only if it gets this many rows for each rank.
_LEAST_ROWS_PER_RANK = 8


class CpuSurvivalKernels:
    """The `SurvivalKernels` of the CPU. Those of the loss share their work among up to `threads` threads."""

    def __init__(self, threads: int) -> None:
        self._threads = threads

    def raise_exponents(self, batch: ScoreBatch, rules: RankSums) -> None:
        work = partial(risk_sets.raise_exponents, columns_of(batch), rules.of_events)
        self._fill_table(work, len(batch.labels), rules.exponents, np.maximum)

    def add_terms(self, batch: ScoreBatch, rules: RankSums, sums: Buffer) -> None:
        self._fill_table(partial(risk_sets.add_terms, columns_of(batch), *rules), len(batch.labels), sums, np.add)

    def cox_gradients(self, batch: ScoreBatch, hazards: Buffer, gradients: Buffer) -> None:
        work = partial(risk_sets.cox_gradients, columns_of(batch), hazards, gradients)
        run_ranges(self._threads, len(batch.labels), _STEPS_PER_RISK, work)

    def gather_outcomes(
        self, batch: ScoreBatch, chosen: OutcomeFilter, by_outcome: Buffer, count: Buffer, gathered: Buffer
    ) -> None:
        concordance.gather_outcomes(columns_of(batch), chosen, by_outcome, count, gathered)

    def weigh_concordant(self, gathered: Buffer, rows: int, spare: Buffer | None) -> int:
        return concordance.weigh_concordant(gathered[:, :rows])

    def _fill_table(self, work: Callable[..., None], rows: int, table: np.ndarray, combine: np.ufunc) -> None:
        """Has threads call `work(own table, start, stop)`. The first has `table`, and the others' are merged in."""

        def fill(start: int, stop: int) -> np.ndarray:
            work(own := np.zeros_like(table) if start else table, start, stop)
            return own

        threads = min(self._threads, 1 + rows // (_LEAST_ROWS_PER_RANK * len(table)))
        for own in run_ranges(threads, rows, _STEPS_PER_RISK, fill)[1:]:
            combine(table, own, out=table)
