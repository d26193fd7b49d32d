"""What the reader of a typed format implements: `Table` for data in memory, and `StoredTable` for a file.

A *field* is a column as the format stores it. A field of lists becomes several of the source's columns.
"""

import abc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from oocgbm.readers.source import ReadLimits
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
        """Return a float matrix that holds these numeric fields, which ascend, and each field's column in it."""

    def field(self, field: int) -> pa.Array:
        """Return one field of any type as an Arrow array."""


class FrameBatch(NamedTuple):
    """A `TypedBatch` that is made of functions, for a table that converts its fields only when they are read."""

    rows: int
    numbers: Callable[[np.ndarray], tuple[Any, np.ndarray]]
    field: Callable[[int], pa.Array]


class Table(abc.ABC):
    """A table whose fields have types. A subclass sets the attributes when it is made, and implements `batches`."""

    layout: Layout  # its fields and columns, from `matrix_layout`, `arrow_layout` or `Layout.of_fields`
    rows: int

    @abc.abstractmethod
    def batches(self, start: int, stop: int, fields: np.ndarray, limits: ReadLimits) -> Iterator[TypedBatch]:
        """Yield rows [start, stop) of at least these fields: one or more, ascending. See `rows_to_copy`."""

    def most_columns(self, start: int, stop: int, limits: ReadLimits) -> int | None:
        """Return how many columns of these rows fit the limits at a time. None means that whole rows are read."""
        return None


class StoredTable(Table):
    """A table in a file. To add a format, subclass this and return the class from `formats.find_opener`.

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
    """Return the most rows of a batch, leaving room for the batch before it and for the copies of a conversion."""
    return max(1, limits.memory // 4 // (row_bytes + _BYTES_BESIDE_A_ROW))


def cut_rows(rows: int, row_bytes: int, multiple: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `cuts` and `sizes` of a file whose rows all have one size. Parts start at a `multiple` of rows."""
    wanted = max(PART_BYTES // max(row_bytes, 1), _LEAST_PART_ROWS, rows // _MOST_PARTS)
    cuts = np.append(np.arange(0, rows, max(1, wanted // multiple) * multiple), rows)
    return cuts, np.diff(cuts) * row_bytes


def row_ranges(start: int, stop: int, most_rows: int) -> Iterator[tuple[int, int]]:
    """Cut [start, stop) into consecutive ranges of at most `most_rows` rows."""
    for first in range(start, stop, most_rows := max(most_rows, 1)):
        yield first, min(first + most_rows, stop)
