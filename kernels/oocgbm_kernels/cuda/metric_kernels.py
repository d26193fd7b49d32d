"""Launches the `.cu` kernels of the metrics. `metric_protocol.py` says what each one does."""

import numpy as np

from oocgbm_kernels.cuda.launcher import WARP, Launcher, ceil_divide
from oocgbm_kernels.metric_records import (
    LIMBS,
    GatheredScores,
    Marking,
    QueryRules,
    RowLossRules,
    ScoreBatch,
    ScoreBuckets,
)
from oocgbm_kernels.records import Buffer, record

# These mirror structures and constants in the kernels.
SCORE_BATCH = record(
    scores="u8", labels="u8", weights="u8", selected="u8", class_step="i8", divisor="f8", classes="i4", rows="i4"
)
SCORE_BUCKETS = np.dtype([(name, "i8" if kind is int else "f8") for name, kind in ScoreBuckets.__annotations__.items()])
_SORTED_ROWS_PER_BLOCK = 2048
DIGITS, _DIGIT_BITS = 4, 32

# A block adds its exact sum to the total with atomics, which take as long as this many rows.
_LEAST_SUMMED_ROWS_PER_BLOCK = 2048


def packed_batch(batch: ScoreBatch) -> np.ndarray:
    addresses = (0 if buffer is None else buffer.data.ptr for buffer in batch[:4])
    return np.array([(*addresses, batch.scores.strides[0] // 8, batch.divisor, *batch.scores.shape)], SCORE_BATCH)


def from_digits(digits: np.ndarray) -> int:
    """Returns the sum that `add_product` of `score_keys.cuh` has made."""
    return sum(digit << _DIGIT_BITS * place for place, digit in enumerate(digits.tolist()))


class CudaMetricKernels(Launcher):
    """The `MetricKernels` of an NVIDIA GPU."""

    def sum_losses(self, rules: RowLossRules, batch: ScoreBatch, memory: int) -> np.ndarray:
        sums, rows = self._device.zeros((len(rules.losses), LIMBS), np.int64), packed_batch(batch)
        grid, output = self._grid(len(batch.labels), 1, _LEAST_SUMMED_ROWS_PER_BLOCK), (int(rules.output), rules.slope)
        for line, (loss, shape) in enumerate(rules.losses):
            self._launch("row_losses.cu", "sum_losses", grid, rows, int(loss), float(shape), *output, sums, line)
        return self._device.get(sums)

    def sum_query_scores(self, rules: QueryRules, batch: ScoreBatch, starts: np.ndarray) -> np.ndarray:
        put, sums = self._device.put, self._device.zeros((1 + len(rules.tops), LIMBS), np.int64)
        gains, discounts = put(rules.gains) if len(rules.gains) else None, put(rules.discounts[: rules.tops[-1]])
        arguments = (packed_batch(batch), put(starts), put(rules.tops), len(rules.tops), gains, discounts, sums)
        self._launch("query_scores.cu", "sum_query_scores", (len(starts) - 1,), *arguments, threads=WARP)
        return self._device.get(sums)

    def count_scores(self, batch: ScoreBatch, first_row: int, buckets: ScoreBuckets, tables: Buffer) -> None:
        arguments = (packed_batch(batch), np.array([tuple(buckets)], SCORE_BUCKETS), tables)
        self._launch("auc.cu", "count_scores", self._grid(len(batch.labels)), *arguments)

    def gather_scores(
        self, batch: ScoreBatch, first_row: int, buckets: ScoreBuckets, cursors: Buffer, gathered: GatheredScores
    ) -> None:
        arguments = (packed_batch(batch), np.array([tuple(buckets)], SCORE_BUCKETS), cursors, *gathered)
        self._launch("auc.cu", "gather_scores", self._grid(len(batch.labels)), *arguments)

    def sum_marks(self, gathered: GatheredScores, spare: GatheredScores | None, marking: Marking) -> int:
        assert spare is not None
        on_host = np.concatenate([marking.bounds[0, :-1], marking.bounds[1]], dtype=np.int64)
        starts, upwards = self._device.put(on_host), self._device.put(marking.upwards)
        buckets, rows, total = marking.upwards.shape[1], int(on_host[-1]), self._device.zeros(DIGITS, np.int64)
        grid = (ceil_divide(rows, _SORTED_ROWS_PER_BLOCK),)
        for run_bits in range((int(np.diff(on_host).max()) - 1).bit_length()):
            self._launch("auc.cu", "merge_runs", grid, starts, 2 * buckets, run_bits, *gathered, *spare)
            gathered, spare = spare, gathered
        grid = (max(ceil_divide(rows - int(on_host[buckets]), _SORTED_ROWS_PER_BLOCK), 1),)
        kind = (marking.kind, float(marking.negative_unit))
        self._launch("auc.cu", "sum_marks", grid, starts, buckets, *gathered, upwards, *kind, total)
        return from_digits(self._device.get(total))
