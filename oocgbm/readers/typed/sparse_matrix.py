"""SciPy's sparse matrices and arrays, which are read as `SparseRows`, or for CSC also as `SparseColumns`."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from oocgbm.errors import InputError
from oocgbm.readers.source import ReadLimits
from oocgbm.readers.sparse_columns import SparseColumns
from oocgbm.readers.sparse_rows import SparseRows, starts_of
from oocgbm.readers.typed.matrix import matrix_layout
from oocgbm.readers.typed.numpy_vectors import arrow_vector
from oocgbm.readers.typed.sparse_windows import RowCensus, cut_batches, cut_columns, rows_of_entries
from oocgbm.readers.typed.table import SparseBatch, Table
from oocgbm_kernels.cpu.threads import compiled

# A COO matrix is searched in runs of this many entries. A run is passed over if its rows lie outside the window.
_RUN_ENTRIES = 1 << 14


class SparseMatrix(Table):
    """A sparse matrix. An absent entry is 0, and repeated entries add up, as in SciPy."""

    def __init__(self, matrix: Any, origin: str) -> None:
        self.layout = matrix_layout(origin, matrix.shape, matrix.dtype)
        self.rows: int = matrix.shape[0]
        self.sparse_fields = np.broadcast_to(True, matrix.shape[1])
        self._matrix = matrix if matrix.format in ("csr", "csc", "coo") else matrix.tocsr()

    def batches(self, start: int, stop: int, fields: np.ndarray, limits: ReadLimits) -> Iterator[SparseBatch]:
        places = np.zeros(0, np.int32)
        for rows in self._batches(start, stop, 8 * len(fields), limits):
            if not _ascends(rows.starts, rows.columns):
                places = places if len(places) else np.zeros(rows.width, np.int32)
                rows = _with_repeats_added(rows, places)
            floats = rows.as_floats()
            yield SparseBatch(floats, functools.partial(_numbers, floats), functools.partial(_field, rows))

    def sparse_columns(self, fields: np.ndarray, limits: ReadLimits) -> Iterator[SparseColumns] | None:
        if self._matrix.format != "csc":
            return None
        self._check_pointers()
        runs = cut_columns(self._matrix.indptr, fields, self.rows, limits)
        return None if runs is None else map(self.whole_columns, runs)

    def whole_columns(self, fields: np.ndarray) -> SparseColumns:
        """Return the ascending `fields` of a CSC matrix."""
        matrix, starts = self._matrix, self._matrix.indptr[fields[0] : fields[-1] + 2].astype(np.int64)
        entries = slice(starts[0], starts[-1])
        rows = self._checked(matrix.indices[entries], axis=0).astype(np.int32, copy=False)
        turned = SparseRows(starts - starts[0], rows, matrix.data[entries], self.rows)
        turned = turned if len(turned) == len(fields) else turned[fields - fields[0]]
        if not _ascends(turned.starts, turned.columns):
            turned = _with_repeats_added(turned, np.zeros(self.rows, np.int32))
        return SparseColumns(turned.starts, turned.columns, turned.as_floats().values, self.rows)

    def _batches(self, start: int, stop: int, row_bytes: int, limits: ReadLimits) -> Iterator[SparseRows]:
        matrix, width = self._matrix, self._matrix.shape[1]
        if matrix.format != "coo":
            self._check_pointers()
        if matrix.format == "csr":
            for first, last in cut_batches(matrix.indptr, start, stop, row_bytes, limits):
                starts = matrix.indptr[first : last + 1].astype(np.int64)
                entries = slice(starts[0], starts[-1])
                columns = self._checked(matrix.indices[entries], axis=1).astype(np.int32, copy=False)
                yield SparseRows(starts - starts[0], columns, matrix.data[entries], width)
            return
        for first, last in self._census.windows(start, stop, limits):
            window = self._csc_window(first, last) if matrix.format == "csc" else self._coo_window(first, last)
            for begin, end in cut_batches(window.starts, 0, len(window), row_bytes, limits):
                yield window[begin:end]

    @functools.cached_property
    def _entry_rows(self) -> np.ndarray:
        matrix = self._matrix
        return self._checked(matrix.row if matrix.format == "coo" else matrix.indices[: matrix.nnz], axis=0)

    @functools.cached_property
    def _census(self) -> RowCensus:
        census = RowCensus(self.rows)
        census.add(self._entry_rows)
        return census

    @functools.cached_property
    def _has_sorted_rows(self) -> bool:
        return _ascends(self._matrix.indptr, self._entry_rows)

    @functools.cached_property
    def _rows_of_runs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The starts of a COO matrix's runs of entries, and each run's lowest and highest row."""
        starts = np.append(np.arange(0, len(self._entry_rows), _RUN_ENTRIES), len(self._entry_rows))
        lowest, highest = (each.reduceat(self._entry_rows, starts[:-1]) for each in (np.minimum, np.maximum))
        return starts, lowest, highest

    def _csc_window(self, first: int, last: int) -> SparseRows:
        matrix = self._matrix
        begins, ends = matrix.indptr[:-1].astype(np.int64), matrix.indptr[1:].astype(np.int64)
        if self._has_sorted_rows:
            _narrow(self._entry_rows, first, last, begins, ends)
        starts, entries, columns = rows_of_entries(self._entry_rows, begins, ends, first, last)
        return SparseRows(starts, columns, matrix.data[entries], matrix.shape[1])

    def _coo_window(self, first: int, last: int) -> SparseRows:
        matrix, (cuts, lowest, highest) = self._matrix, self._rows_of_runs
        runs = np.flatnonzero((lowest < last) & (highest >= first))
        starts, entries, _ = rows_of_entries(self._entry_rows, cuts[runs], cuts[runs + 1], first, last)
        columns = self._checked(matrix.col[entries], axis=1).astype(np.int32, copy=False)
        return SparseRows(starts, columns, matrix.data[entries], matrix.shape[1])

    def _checked(self, indices: np.ndarray, axis: int) -> np.ndarray:
        """Return `indices` if they lie inside the matrix. SciPy does not check arrays that it is handed."""
        size, noun = self._matrix.shape[axis], ("row", "column")[axis]
        for index in (indices.min(), indices.max()) if len(indices) else ():
            if not 0 <= index < size:
                raise InputError(
                    f"{self.layout.schema.origin} has an entry in {noun} {index:,}, but only {size:,} {noun}s"
                )
        return indices

    def _check_pointers(self) -> None:
        matrix, step = self._matrix, 1 << 20
        pointers, cuts = matrix.indptr, range(0, len(matrix.indptr) + step, step)
        falls = any((np.diff(pointers[first : stop + 1]) < 0).any() for first, stop in itertools.pairwise(cuts))
        if falls or pointers[0] < 0 or pointers[-1] > min(len(matrix.indices), len(matrix.data)):
            raise InputError(
                f"{self.layout.schema.origin} is a damaged sparse matrix: its indptr must ascend, up to its entries"
            )


def _numbers(rows: SparseRows, fields: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return rows.dense(fields), np.arange(len(fields))


def _field(rows: SparseRows, field: int) -> pa.Array:
    return arrow_vector(rows.dense(np.array([field]))[:, 0])


def _with_repeats_added(rows: SparseRows, places: np.ndarray) -> SparseRows:
    """Return `rows` with one entry for each cell. `places` is scratch for each column, and may hold anything."""
    slots, columns, counts = np.empty_like(rows.columns), np.empty_like(rows.columns), np.zeros(len(rows), np.int64)
    cells = _number_cells(rows.starts, rows.columns, places, slots, columns, counts)
    if cells == len(slots):
        return rows
    values = np.zeros(cells, rows.values.dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        np.add.at(values, slots, rows.values)
    return SparseRows(starts_of(counts), columns[:cells], values, rows.width)


@compiled
def _number_cells(
    starts: np.ndarray,
    columns: np.ndarray,
    places: np.ndarray,
    slots: np.ndarray,
    found: np.ndarray,
    counts: np.ndarray,
) -> int:
    """Number the distinct cells, and return how many there are.

    `slots` gets each entry's cell, `found` each cell's column, and `counts` each row's number of cells.
    """
    cells = 0
    for row in range(len(counts)):
        first = cells
        for entry in range(starts[row], starts[row + 1]):
            column = columns[entry]
            if not (first <= places[column] < cells and found[places[column]] == column):
                places[column], found[cells] = cells, column
                cells += 1
            slots[entry] = places[column]
        counts[row] = cells - first
    return cells


@compiled
def _ascends(starts: np.ndarray, indices: np.ndarray) -> bool:
    """Return whether `indices` ascend strictly between every two `starts`."""
    for run in range(len(starts) - 1):
        falls = False
        for entry in range(starts[run] + 1, starts[run + 1]):
            falls |= indices[np.uint64(entry)] <= indices[np.uint64(entry - 1)]
        if falls:
            return False
    return True


@compiled
def _narrow(entry_rows: np.ndarray, first: int, last: int, begins: np.ndarray, ends: np.ndarray) -> None:
    """Narrow each run of sorted `entry_rows`, from `begins[i]` to `ends[i]`, to the rows [first, last)."""
    for run in range(len(begins)):
        for bounds, row in ((begins, first), (ends, last)):
            low, high = begins[run], ends[run]
            while low < high:
                middle = (low + high) // 2
                low, high = (middle + 1, high) if entry_rows[middle] < row else (low, middle)
            bounds[run] = low
