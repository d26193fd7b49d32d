"""Reads the entries of a sparse matrix in a file as batches of rows, in bounded memory."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from oocgbm.errors import InputError
from oocgbm.readers.scratch_file import ScratchFile
from oocgbm.readers.source import ReadLimits
from oocgbm.readers.sparse_rows import cut_by_entries
from oocgbm.readers.typed.field_columns import Opening
from oocgbm.readers.typed.matrix import matrix_layout
from oocgbm.readers.typed.sparse_matrix import SparseMatrix
from oocgbm.readers.typed.sparse_windows import RowCensus, cut_batches
from oocgbm.readers.typed.table import PART_BYTES, SparseBatch, StoredTable, Table, row_ranges, rows_to_copy
from oocgbm.runtime.progress import task

_STORED_BYTES_PER_ENTRY = 8
# This is room for a row's id and its other annotations.
_ANNOTATION_BYTES = 1024
# A run of entries is sorted by keys that have each entry's place in their low bits.
_RUN_BITS = 22
_SORTING_BYTES_PER_ENTRY = 96
_MOST_ROWS = 1 << 63 - _RUN_BITS
# The row of one in this many of a run's entries stays in memory.
_ENTRIES_PER_MARK = 512

# The rows, the columns and the values of some entries.
Entries = tuple[np.ndarray, np.ndarray, np.ndarray]
# Yields all of a matrix's entries, about so many at a time.
ReadEntries = Callable[[int], Iterator[Entries]]
# Returns the indices and the values of the entries from a start to a stop.
ReadRange = Callable[[int, int], tuple[np.ndarray, np.ndarray]]


class Window(NamedTuple):
    """Some rows in memory, with the attributes of a SciPy matrix that `SparseMatrix` reads."""

    format: str
    shape: tuple[int, int]
    data: np.ndarray
    indptr: Any = None
    indices: Any = None
    row: Any = None
    col: Any = None

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype


class _SparseFile(StoredTable):
    def __init__(self, origin: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.layout, self._origin = matrix_layout(origin, shape, dtype), origin
        self.rows, self._width = shape
        if min(shape) < 0 or self.rows >= _MOST_ROWS:
            raise InputError(f"{origin} is damaged: it gives its shape as {shape}")
        self.sparse_fields = np.broadcast_to(True, self._width)

    def narrowed(self, fields: np.ndarray) -> Table:
        return self if len(fields) else _NoEntries(self._origin, (self.rows, self._width), np.dtype(np.float32))

    def _batches_of(self, window: Window, fields: np.ndarray, limits: ReadLimits) -> Iterator[SparseBatch]:
        return self._matrix_of(window).batches(0, window.shape[0], fields, limits)

    def _matrix_of(self, window: Window) -> SparseMatrix:
        native = window.data.astype(window.dtype.newbyteorder("="), copy=False)
        return SparseMatrix(window._replace(data=native), self._origin)


class _NoEntries(_SparseFile):
    """The rows of a matrix, for a reader of only their annotations."""

    def batches(self, start: int, stop: int, fields: np.ndarray, limits: ReadLimits) -> Iterator[SparseBatch]:
        for first, last in row_ranges(start, stop, min(rows_to_copy(limits, _ANNOTATION_BYTES), 1 << _RUN_BITS)):
            empty = np.empty(0, np.float32), np.zeros(last - first + 1, np.int64), np.empty(0, np.int32)
            yield from self._batches_of(Window("csr", (last - first, self._width), *empty), fields, limits)


def checked_pointers(origin: str, pointers: np.ndarray, lines: int, entries: int) -> np.ndarray:
    """Return a compressed matrix's `indptr` as int64, if it fits so many rows or columns, and `entries`."""
    fits = pointers.shape == (lines + 1,) and pointers.dtype.kind in "iu" and pointers[0] == 0
    if not fits or pointers[-1] > entries or (pointers[1:] < pointers[:-1]).any():
        raise InputError(f"{origin} is a damaged sparse matrix: its indptr must ascend, up to its entries")
    return pointers.astype(np.int64, copy=False)


class StoredRows(_SparseFile):
    """A CSR matrix with these `pointers`, of which any range of entries can be `read`."""

    def __init__(
        self, origin: str, shape: tuple[int, ...], dtype: np.dtype, pointers: np.ndarray, read: ReadRange
    ) -> None:
        super().__init__(origin, shape, dtype)
        self._pointers, self._read, self.held_bytes = pointers, read, pointers.nbytes
        parts = cut_by_entries(pointers, 0, self.rows, self.rows, PART_BYTES // _STORED_BYTES_PER_ENTRY)
        self.cuts = np.array([0, *(stop for _, stop in parts)])
        self.sizes = np.diff(pointers[self.cuts]) * _STORED_BYTES_PER_ENTRY
        self.metadata_bytes = pointers.nbytes

    def batches(self, start: int, stop: int, fields: np.ndarray, limits: ReadLimits) -> Iterator[SparseBatch]:
        for first, last in cut_batches(self._pointers, start, stop, 8 * len(fields), limits):
            pointers = self._pointers[first : last + 1]
            indices, values = self._read(int(pointers[0]), int(pointers[-1]))
            window = Window("csr", (last - first, self._width), values, pointers - pointers[0], indices)
            yield from self._batches_of(window, fields, limits)


def compressed_entries(pointers: np.ndarray, read: ReadRange, is_by_row: bool, most: int) -> Iterator[Entries]:
    """Yield the entries of a CSR or CSC matrix, `most` at a time. They are `read` in order."""
    for start, stop in row_ranges(0, int(pointers[-1]), most):
        first, last = pointers.searchsorted(start, "right") - 1, pointers.searchsorted(stop)
        lines = np.repeat(np.arange(first, last), np.diff(pointers[first : last + 1].clip(start, stop)))
        indices, values = read(start, stop)
        yield (lines, indices, values) if is_by_row else (indices, lines, values)


class _Run(NamedTuple):
    """Entries in a scratch file that are sorted by row."""

    offset: int
    entries: int
    marks: np.ndarray  # the row of every `_ENTRIES_PER_MARK`th entry, and of the last


class SpooledEntries(_SparseFile):
    """A matrix of about `count` entries that come in any order. The first reading sorts runs of them into `scratch`."""

    def __init__(
        self,
        origin: str,
        shape: tuple[int, ...],
        dtype: np.dtype,
        count: int,
        read: ReadEntries,
        opening: Opening,
        scratch: Path,
    ) -> None:
        super().__init__(origin, shape, dtype)
        self._count, self._read, self._scratch = count, read, scratch
        self._run_entries = min(max(opening.memory // 4 // _SORTING_BYTES_PER_ENTRY, 1), 1 << _RUN_BITS)
        row_type = np.int32 if self.rows < 2**31 else np.int64
        self._type = np.dtype([("row", row_type), ("column", np.int32), ("value", dtype.newbyteorder("="))])
        self.cuts, self.sizes = np.array([0, self.rows]), np.array([count * _STORED_BYTES_PER_ENTRY])
        self.held_bytes = 8 * count // _ENTRIES_PER_MARK
        # Opening the file again would mean sorting it again.
        self.metadata_bytes = 1 << 40

    def batches(self, start: int, stop: int, fields: np.ndarray, limits: ReadLimits) -> Iterator[SparseBatch]:
        file, runs, census = self._sorted
        # A window is held twice: as it was read, and as rows.
        halved = ReadLimits(limits.memory // 2, limits.threads)
        for first, last in census.windows(start, stop, halved):
            found = np.concatenate([np.empty(0, self._type), *(self._between(file, run, first, last) for run in runs)])
            rows, columns = found["row"] - found["row"].dtype.type(first), np.ascontiguousarray(found["column"])
            window = Window("coo", (last - first, self._width), found["value"].copy(), row=rows, col=columns)
            del found
            yield from self._batches_of(window, fields, halved)

    @functools.cached_property
    def _sorted(self) -> tuple[ScratchFile, list[_Run], RowCensus]:
        file, runs, census = ScratchFile(self._scratch), [], RowCensus(self.rows)
        with task("Sorting entries", self._count * self._type.itemsize, "bytes") as bar:
            for entries in self._read(self._run_entries):
                for first, last in row_ranges(0, len(entries[0]), self._run_entries):
                    run = self._sort(*(array[first:last] for array in entries))
                    census.add(rows := np.ascontiguousarray(run["row"]))
                    runs.append(_Run(file.append(run), len(run), np.append(rows[::_ENTRIES_PER_MARK], rows[-1])))
                    bar.advance(min(run.nbytes, (bar.total or 0) - bar.completed))
        return file, runs, census

    def _check_places(self, rows: np.ndarray, columns: np.ndarray) -> None:
        for indices, size, noun in ((rows, self.rows, "row"), (columns, self._width, "column")):
            for index in (indices.min(), indices.max()):
                if not 0 <= index < size:
                    raise InputError(
                        f"{self._origin} has an entry in {noun} {index:,} (counting from 0), but only {size:,} {noun}s"
                    )

    def _sort(self, rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> np.ndarray:
        self._check_places(rows, columns)
        keys = rows.astype(np.int64) << _RUN_BITS | np.arange(len(rows))
        keys.sort()
        order, run = keys & (1 << _RUN_BITS) - 1, np.empty(len(rows), self._type)
        run["row"], run["column"], run["value"] = keys >> _RUN_BITS, columns[order], values[order]
        return run

    def _between(self, file: ScratchFile, run: _Run, first: int, last: int) -> np.ndarray:
        """Return a run's entries in the rows [first, last)."""
        low, high = run.marks.searchsorted([first, last]).tolist()
        if low == len(run.marks) or high == 0:
            return np.empty(0, self._type)
        start, stop = max(low - 1, 0) * _ENTRIES_PER_MARK, min(high * _ENTRIES_PER_MARK, run.entries)
        found = file.read(run.offset + start * self._type.itemsize, stop - start, self._type)
        return found[slice(*found["row"].searchsorted([first, last]))]
