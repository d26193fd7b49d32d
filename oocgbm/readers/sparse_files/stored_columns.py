"""A CSC matrix in a file. Binning takes its columns as they are, and only a reader of rows has it sorted."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from oocgbm.readers.source import ReadLimits
from oocgbm.readers.sparse_columns import SparseColumns
from oocgbm.readers.sparse_files.entries import Entries, ReadRange, SpooledEntries, Window, compressed_entries
from oocgbm.readers.typed.field_columns import Opening
from oocgbm.readers.typed.sparse_windows import cut_columns
from oocgbm.readers.typed.table import Table

# Opens the entries, whose ranges are then read in ascending order.
OpenEntries = Callable[[], AbstractContextManager[ReadRange]]

# A run reads its labels and its features, each more than once.
_MOST_NARROWED = 2


class StoredColumns(SpooledEntries):
    """A CSC matrix with these `pointers`."""

    def __init__(
        self,
        origin: str,
        shape: tuple[int, ...],
        dtype: np.dtype,
        pointers: np.ndarray,
        open_entries: OpenEntries,
        opening: Opening,
        scratch: Path,
    ) -> None:
        read = functools.partial(_entries, pointers, open_entries)
        super().__init__(origin, shape, dtype, int(pointers[-1]), functools.partial(read, None), opening, scratch)
        self._pointers, self._open_entries, self._read_some = pointers, open_entries, read
        self._spool = functools.partial(SpooledEntries, origin, shape, dtype, opening=opening, scratch=scratch)
        self._narrowed: dict[bytes, Table] = {}
        self.held_bytes += pointers.nbytes

    def sparse_columns(self, fields: np.ndarray, limits: ReadLimits) -> Iterator[SparseColumns] | None:
        runs = cut_columns(self._pointers, fields, self.rows, limits)
        return None if runs is None else self._whole_columns(runs)

    def narrowed(self, fields: np.ndarray) -> Table:
        if not len(fields):
            return super().narrowed(fields)
        is_wanted = np.bincount(fields, minlength=self._width) > 0
        if 2 * (count := int(np.diff(self._pointers)[is_wanted].sum())) > self._count:
            return self
        if (key := is_wanted.tobytes()) not in self._narrowed:
            if len(self._narrowed) == _MOST_NARROWED:
                self._narrowed.popitem()
            self._narrowed[key] = self._spool(count, functools.partial(self._read_some, is_wanted))
        return self._narrowed[key]

    def _whole_columns(self, runs: list[np.ndarray]) -> Iterator[SparseColumns]:
        with self._open_entries() as read:
            for fields in runs:
                pointers = self._pointers[fields[0] : fields[-1] + 2]
                rows, values = read(int(pointers[0]), int(pointers[-1]))
                window = Window("csc", (self.rows, len(pointers) - 1), values, pointers - pointers[0], rows)
                yield self._matrix_of(window).whole_columns(fields - fields[0])


def _entries(
    pointers: np.ndarray, open_entries: OpenEntries, is_wanted: np.ndarray | None, most: int
) -> Iterator[Entries]:
    """Yield the entries of all columns, or of those that `is_wanted` marks."""
    with open_entries() as read:
        for rows, columns, values in compressed_entries(pointers, read, False, most):
            kept = slice(None) if is_wanted is None else is_wanted[columns]
            yield rows[kept], columns[kept], values[kept]
