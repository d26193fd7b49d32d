"""Finds how many non-zero values the table's rows have where they are fullest, since that limits the sample's size.

The measure is the most values in any *stretch*: `STRETCH_ROWS` rows that start at a multiple of that number. It only
grows as more rows are seen, so a sample can shrink while it is drawn, and the order of the pieces does not matter.
"""

import functools
from typing import Any

import numpy as np

from oocgbm.readers.packed_genotypes import ROWS_PER_WORD, PackedGenotypes
from oocgbm.readers.source import is_on_gpu
from oocgbm.readers.sparse_columns import SparseColumns
from oocgbm.readers.sparse_rows import SparseRows
from oocgbm.readers.table_memory import STRETCH_ROWS
from oocgbm_kernels.cpu.threads import compiled, run_ranges

_GPU_CELLS_AT_ONCE = 1 << 20


class FullestRows:
    """Counts the values of each stretch that are not 0. NaN counts, and so does every cell of a text feature."""

    def __init__(self, is_text: np.ndarray, threads: int) -> None:
        self.most_values = 0
        self._is_text, self._threads = is_text, threads
        self._texts = int(is_text.sum())
        self._open: dict[int, tuple[int, int]] = {}  # the cells and the values so far of each unfinished stretch
        # This replaces `_open` for genotypes, of which every batch adds to all the table's stretches.
        self._totals: np.ndarray | None = None
        self._by_row = np.empty(0, np.int64)  # the values so far in each row of a part that comes as sparse columns

    def add(self, values: Any, positions: np.ndarray, features: np.ndarray, first_row: int) -> None:
        """Counts a batch, whose `values` have the `features` in the columns `positions`."""
        if isinstance(values, SparseRows):
            counts, nan_fill = np.full(len(values), self._texts), np.empty(0, bool)
            if values.nan_fill is not None:
                nan_fill = values.nan_fill
                counts += np.count_nonzero(nan_fill & ~self._is_text)
            is_text = self._is_text[: None if self._texts else 0]
            _count_entries(values.starts, values.columns, values.values, is_text, nan_fill, counts)
        elif isinstance(values, SparseColumns):
            counts = self._by_row = self._by_row if features[0] else np.zeros(len(values), np.int64)
            _count_by_row(values.rows, values.values, counts)
            # The part's stretches are noted only once, with its last feature.
            features = np.arange(len(self._is_text) if features[-1] == len(self._is_text) - 1 else 0)
        elif isinstance(values, PackedGenotypes):
            # A word lies within one stretch, so its first row may stand for all.
            counts = np.zeros(len(values), np.int64)
            counts[::ROWS_PER_WORD] = values.values_by_word()
            if self._totals is None:
                self._totals = np.zeros(-(-len(values) // STRETCH_ROWS), np.int64)
                self._totals[list(self._open)] = [so_far for _, so_far in self._open.values()]
        else:
            is_counted = np.zeros(values.shape[1], bool)
            is_counted[positions] = ~self._is_text[features]
            counts = self._count_cells(values, is_counted) + np.count_nonzero(self._is_text[features])
        cuts = np.append(0, np.arange(STRETCH_ROWS - first_row % STRETCH_ROWS, len(counts), STRETCH_ROWS))
        sums, cells = np.add.reduceat(counts, cuts), np.diff(cuts, append=len(counts)) * len(features)
        if self._totals is not None:
            totals = self._totals[first_row // STRETCH_ROWS :][: len(sums)]
            totals += sums
            self.most_values = max(self.most_values, int(totals.max()))
            return
        self.most_values = max(self.most_values, int(sums.max()))
        for index in np.flatnonzero((cells > 0) & (cells < STRETCH_ROWS * len(self._is_text))).tolist():
            self._add_part(first_row // STRETCH_ROWS + index, int(cells[index]), int(sums[index]))

    def _count_cells(self, values: Any, is_counted: np.ndarray) -> np.ndarray:
        counts = np.zeros(len(values), np.int64)
        if not is_on_gpu(values):
            count_range = functools.partial(_count_rows, values, is_counted, counts)
            run_ranges(self._threads, len(values), values.shape[1], count_range)
            return counts
        import cupy

        with values.device:
            mask, step = cupy.asarray(is_counted), max(1, _GPU_CELLS_AT_ONCE // values.shape[1])
            for start in range(0, len(values), step):
                counts[start : start + step] = ((values[start : start + step] != 0) & mask).sum(axis=1).get()
        return counts

    def _add_part(self, stretch: int, cells: int, values: int) -> None:
        old_cells, old_values = self._open.pop(stretch, (0, 0))
        self.most_values = max(self.most_values, old_values + values)
        if old_cells + cells < STRETCH_ROWS * len(self._is_text):
            self._open[stretch] = old_cells + cells, old_values + values

    def to_record(self) -> dict[str, Any]:
        return {"most": self.most_values, "open": [[stretch, *counts] for stretch, counts in self._open.items()]}

    def add_record(self, record: dict[str, Any]) -> None:
        self.most_values = max(self.most_values, record["most"])
        for part in record["open"]:
            self._add_part(*part)


@compiled
def _count_by_row(rows: np.ndarray, values: np.ndarray, counts: np.ndarray) -> None:
    for entry in range(len(rows)):
        counts[rows[entry]] += values[entry] != 0


@compiled
def _count_rows(values: np.ndarray, is_counted: np.ndarray, counts: np.ndarray, start: int, stop: int) -> None:
    if values.strides[1] <= values.strides[0]:
        for row in range(start, stop):
            count = 0
            for column in range(len(is_counted)):
                count += (values[np.uint64(row), np.uint64(column)] != 0) & is_counted[np.uint64(column)]
            counts[row] = count
        return
    for column in range(len(is_counted)):
        if is_counted[column]:
            for row in range(start, stop):
                counts[np.uint64(row)] += values[np.uint64(row), np.uint64(column)] != 0


@compiled
def _count_entries(
    starts: np.ndarray,
    features: np.ndarray,
    values: np.ndarray,
    is_text: np.ndarray,
    nan_fill: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Corrects `counts`, which suppose that the rows list nothing. `is_text` and `nan_fill` are empty if all false."""
    for row in range(len(counts)):
        for entry in range(starts[row], starts[row + 1]):
            if not (len(is_text) and is_text[features[entry]]):
                counts[row] += np.int64(values[entry] != 0) - (len(nan_fill) > 0 and nan_fill[features[entry]])
