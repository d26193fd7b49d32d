"""SciPy's sparse matrices."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from oocgbm.readers.source import ReadLimits
from oocgbm.readers.typed.matrix import MatrixBatch, matrix_layout
from oocgbm.readers.typed.table import Table, TypedBatch, row_ranges, rows_to_copy

# An entry is a value and two indices. It is held twice: as picked from the matrix, and as converted to CSR.
_BYTES_PER_ENTRY = 40
_SAMPLED_ENTRIES = 1 << 16


class SparseMatrix(Table):
    """A sparse matrix that is made dense one batch at a time. An absent entry is 0."""

    def __init__(self, matrix: Any, origin: str) -> None:
        self.layout = matrix_layout(origin, matrix.shape, matrix.dtype)
        self.rows: int = matrix.shape[0]
        self._matrix = matrix if matrix.format in ("csr", "csc", "coo") else matrix.tocsr()

    def batches(self, start: int, stop: int, fields: np.ndarray, limits: ReadLimits) -> Iterator[TypedBatch]:
        # Rows are picked before columns, so for a moment they have all their entries.
        most_rows = rows_to_copy(limits, 8 * len(fields) + _BYTES_PER_ENTRY * self._matrix.nnz // max(self.rows, 1))
        for window, first, last in self._windows(start, stop, limits):
            for begin, end in row_ranges(first, last, most_rows):
                picked = window[begin:end]
                yield MatrixBatch((picked if len(fields) == picked.shape[1] else picked[:, fields]).toarray(), fields)

    def _windows(self, start: int, stop: int, limits: ReadLimits) -> Iterator[tuple[Any, int, int]]:
        """Yield CSR matrices that fit the limits, each with the range of its rows to read.

        Taking a window from a CSC or COO matrix reads all its entries, so windows are much larger than batches.
        """
        matrix = self._matrix
        if matrix.format == "csr":
            yield matrix, start, stop
            return
        entry_rows = matrix.indices if matrix.format == "csc" else matrix.row
        random = np.random.default_rng(0)
        sample = np.sort(entry_rows[random.integers(len(entry_rows), size=_SAMPLED_ENTRIES)] if matrix.nnz else [])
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
