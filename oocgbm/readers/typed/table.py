"""What the reader of a typed format implements: `Table` for data in memory, and `StoredTable` for a file.

A *field* is a column as the format stores it. A field of lists becomes several of the source's columns.
"""

import abc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from oocgbm.readers.source import ReadLimits
from oocgbm.readers.sparse_columns import SparseColumns
from oocgbm.readers.sparse_rows import SparseRows
from oocgbm.readers.typed.field_columns import Layout

# A file without row groups is cut into parts of about this size.
PART_BYTES = 16 << 20
# Every batch costs some work for each column, so a part should have more than a few rows.
_LEAST_PART_ROWS = 256
_MOST_PARTS = 1 << 20
# Beside its values, a row takes memory for its label, its weight and its sampling key.
_BYTES_BESIDE_A_ROW = 32


class TypedBatch(Protocol):
    """Rows in memory, in the format's own types. `MatrixBatch` serves for NumPy, and `ArrowBatch` for Arrow."""

    @property
    def rows(self) -> int: ...

    def numbers(self, fields: np.ndarray) -> tuple[Any, np.ndarray]:
        """Return a float matrix that includes the numeric `fields` (ascending), and the column of each field in it."""

    def field(self, field: int) -> pa.Array:
        """Return one field of any type as an Arrow array."""


class FrameBatch(NamedTuple):
    """A `TypedBatch` whose two methods are given as functions, for a table that converts fields only on demand."""

    rows: int
    numbers: Callable[[np.ndarray], tuple[Any, np.ndarray]]
    field: Callable[[int], pa.Array]


class SparseBatch(NamedTuple):
    """The `TypedBatch` of a table with `sparse_fields`. Its two functions make only the fields asked for dense."""

    entries: SparseRows  # of all the sparse fields, as floats; its columns are field numbers
    numbers: Callable[[np.ndarray], tuple[Any, np.ndarray]]
    field: Callable[[int], pa.Array]

    @property
    def rows(self) -> int:
        return len(self.entries)


class Table(abc.ABC):
    """A table whose fields have types. A subclass sets `layout` and `rows`, and implements `batches`."""

    layout: Layout  # its fields and columns, from `matrix_layout`, `arrow_layout` or `Layout.of_fields`
    rows: int
    # A sparse table marks the fields that its batches, which are `SparseBatch`es, have as entries. It need not be
    # asked for those, so its `batches` may be given no `fields`.
    sparse_fields: np.ndarray | None = None

    @abc.abstractmethod
    def batches(self, start: int, stop: int, fields: np.ndarray, limits: ReadLimits) -> Iterator[TypedBatch]:
        """Yield rows [start, stop) in batches that fit `limits`. `rows_to_copy` says how many rows that is.

        `fields` is ascending and never empty. A batch must hold those fields, and may hold more.
        """

    def most_columns(self, start: int, stop: int, limits: ReadLimits) -> int | None:
        """Return how many columns of rows [start, stop) fit `limits` at a time, or None if whole rows are read."""
        return None

    def sparse_columns(self, fields: np.ndarray, limits: ReadLimits) -> Iterator[SparseColumns] | None:
        """As `Part.sparse_columns`, for all the rows."""
        return None

    def narrowed(self, fields: np.ndarray) -> "Table":
        """Return a sparse table that is quicker to read, since it has the entries of perhaps only these `fields`."""
        return self


class StoredTable(Table):
    """A table in a file whose metadata gives its number of rows. `readers/__init__.py` says how to add a format.

    The constructor takes the path and an `Opening`, reads only metadata, and raises `InputError` for a damaged file.
    Each worker constructs its own, and one thread reads it at a time. `batches` is asked for one part at a time.
    `npy.NpyFile` is a short example.
    """

    cuts: np.ndarray  # the first row of each part, and then the number of rows; see `cut_rows`
    sizes: np.ndarray  # the bytes of each part
    held_bytes: int = 0  # the memory that the open file needs, whatever the limits
    all_columns_bytes: int = 0  # the further memory that it needs to read more columns at a time than `most_columns`
    metadata_bytes: int = 0  # a file with much metadata is cut into larger pieces, and stays open between them


def rows_to_copy(limits: ReadLimits, row_bytes: int) -> int:
    """Return how many rows of `row_bytes` a batch may have, leaving room for the previous batch and for copies."""
    return max(1, limits.memory // 4 // (row_bytes + _BYTES_BESIDE_A_ROW))


def cut_rows(rows: int, row_bytes: int, multiple: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut `rows` rows into parts that start at multiples of `multiple`. Return the row boundaries, and parts' bytes."""
    wanted = max(PART_BYTES // max(row_bytes, 1), _LEAST_PART_ROWS, rows // _MOST_PARTS)
    cuts = np.append(np.arange(0, rows, max(1, wanted // multiple) * multiple), rows)
    return cuts, np.diff(cuts) * row_bytes


def row_ranges(start: int, stop: int, most_rows: int) -> Iterator[tuple[int, int]]:
    for first in range(start, stop, most_rows := max(most_rows, 1)):
        yield first, min(first + most_rows, stop)
