"""A matrix whose file lists each entry's row and column. Only reading it shows whether it has a column at a time."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from oocgbm.readers.scratch_file import ScratchFile
from oocgbm.readers.source import ReadLimits
from oocgbm.readers.sparse_columns import SparseColumns
from oocgbm.readers.sparse_files.entries import ReadEntries, SpooledEntries
from oocgbm.readers.sparse_files.stored_columns import StoredColumns
from oocgbm.readers.sparse_rows import starts_of
from oocgbm.readers.typed.field_columns import Opening
from oocgbm.readers.typed.table import Table
from oocgbm.runtime.progress import task


class ListedEntries(SpooledEntries):
    """Entries that are copied to `scratch` as a CSC matrix if their columns ascend, and are otherwise sorted by row."""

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
        super().__init__(origin, shape, dtype, count, read, opening, scratch)
        self._stored = functools.partial(StoredColumns, origin, shape, dtype, opening=opening, scratch=scratch)
        self.held_bytes += 8 * self._width

    def sparse_columns(self, fields: np.ndarray, limits: ReadLimits) -> Iterator[SparseColumns] | None:
        return None if self._by_column is None else self._by_column.sparse_columns(fields, limits)

    def narrowed(self, fields: np.ndarray) -> Table:
        return self._by_column.narrowed(fields) if len(fields) and self._by_column else super().narrowed(fields)

    @functools.cached_property
    def _by_column(self) -> StoredColumns | None:
        """The matrix as CSC, or None. A file in another order mostly shows that in its first entries."""
        row_type, value_type = self._type["row"], self._type["value"]
        row_file, value_file = ScratchFile(self._scratch), ScratchFile(self._scratch)
        counts, last = np.zeros(self._width, np.int64), 0
        with task("Reading entries", self._count * value_type.itemsize, "bytes") as bar:
            for rows, columns, values in (entries for entries in self._read(self._run_entries) if len(entries[0])):
                self._check_places(rows, columns)
                if columns[0] < last or (columns[1:] < columns[:-1]).any():
                    return None
                first, last = int(columns[0]), int(columns[-1])
                counts[first : last + 1] += np.bincount((columns - first).astype(np.int64, copy=False))
                row_file.append(rows.astype(row_type, copy=False))
                value_file.append(values.astype(value_type, copy=False))
                bar.advance(min(value_file.size, bar.total or 0) - bar.completed)

        def read(start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
            rows = row_file.read(start * row_type.itemsize, stop - start, row_type)
            return rows, value_file.read(start * value_type.itemsize, stop - start, value_type)

        return self._stored(starts_of(counts), lambda: contextlib.nullcontext(read))
