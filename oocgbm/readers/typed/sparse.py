"""SciPy's sparse matrices, made dense one batch at a time. An absent entry is 0."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from oocgbm.readers.source import ReadLimits
from oocgbm.readers.typed.matrix import MatrixBatch, matrix_layout
from oocgbm.readers.typed.part import TypedBatch, rows_to_copy, runs_of_rows

# A value and its two indices, in the rows that are picked and in their copy by row.
_BYTES_PER_ENTRY = 40
_SAMPLED_ENTRIES = 1 << 16


class SparseMatrix:
    def __init__(self, matrix: Any, origin: str) -> None:
        self.layout = matrix_layout(origin, matrix.shape, matrix.dtype)
        self.rows: int = matrix.shape[0]
        self._matrix = matrix if matrix.format in ("csr", "csc", "coo") else matrix.tocsr()

    def most_columns(self, start: int, stop: int, limits: ReadLimits) -> None:
        return None

    def batches(
        self, start: int, stop: int, fields: np.ndarray, limits: ReadLimits, *, copied: bool
    ) -> Iterator[TypedBatch]:
        # The rows that are picked keep all their entries until the columns are.
        most_rows = rows_to_copy(limits, 8 * len(fields) + _BYTES_PER_ENTRY * self._matrix.nnz // max(self.rows, 1))
        for window, first, last in self._windows(start, stop, limits):
            for begin, end in runs_of_rows(first, last, most_rows):
                picked = window[begin:end]
                yield MatrixBatch((picked if len(fields) == picked.shape[1] else picked[:, fields]).toarray(), fields)

    def _windows(self, start: int, stop: int, limits: ReadLimits) -> Iterator[tuple[Any, int, int]]:
        """CSR matrices, each with the range of its rows to read. Taking one from another format reads all entries."""
        matrix = self._matrix
        if matrix.format == "csr":
            yield matrix, start, stop
            return
        entry_rows = matrix.indices if matrix.format == "csc" else matrix.row
        sample = np.sort(
            entry_rows[np.random.default_rng(0).integers(len(entry_rows), size=_SAMPLED_ENTRIES)] if matrix.nnz else []
        )
        windows = (matrix.nnz * _BYTES_PER_ENTRY + 8 * self.rows) * 4 // limits.memory + 1
        cuts = np.unique(np.clip([start, stop, *sample[:: max(1, _SAMPLED_ENTRIES // windows)][1:]], start, stop))
        for first, last in itertools.pairwise(cuts.tolist()):
            if matrix.format == "csc":
                window = matrix[first:last]
            else:
                inside = np.flatnonzero((entry_rows >= first) & (entry_rows < last))
                places = (entry_rows[inside] - first, matrix.col[inside])
                window = type(matrix)((matrix.data[inside], places), shape=(last - first, matrix.shape[1]))
            yield window.tocsr(), 0, last - first
