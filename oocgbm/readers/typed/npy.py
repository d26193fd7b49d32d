"""NumPy's .npy files, read a batch at a time. Python objects are never loaded."""

import io
import math
import os
import warnings
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from oocgbm.errors import InputError
from oocgbm.readers.source import ReadLimits, reading_file
from oocgbm.readers.typed.field_columns import Opening
from oocgbm.readers.typed.matrix import MatrixBatch, matrix_layout
from oocgbm.readers.typed.structured import StructuredArray
from oocgbm.readers.typed.table import StoredTable, TypedBatch, cut_rows, row_ranges, rows_to_copy
from oocgbm.runtime.resources import format_bytes
from oocgbm_storage.locations import Location

MAGIC = b"\x93NUMPY"
MOST_HEADER_BYTES = 2_000_000
# In Fortran order, each column of a batch takes a read of its own, which should not be tiny.
_LEAST_ROWS_BY_COLUMN = 4096


class NpyFile(StoredTable):
    """A .npy file of a matrix in C or Fortran order, or of a structured array."""

    def __init__(self, path: Location, opening: Opening) -> None:
        self._path = path
        with path.open("rb") as file:
            self._shape, is_fortran, self._dtype = read_header(file, path)
            self._offset, size = file.tell(), file.seek(0, os.SEEK_END)
        if self._dtype.hasobject:
            raise InputError(f"{path} holds pickled Python objects, which are never loaded; save the table as Parquet")
        self._structured: StructuredArray | None = None
        if self._dtype.names:
            self._structured = StructuredArray(np.empty((0,) * len(self._shape), self._dtype), str(path), opening)
            self.layout = self._structured.layout
        else:
            self.layout = matrix_layout(str(path), self._shape, self._dtype)
        self.rows = self._shape[0]
        self._row_bytes = math.prod(self._shape[1:]) * self._dtype.itemsize
        if size != (expected := self._offset + self.rows * self._row_bytes):
            raise InputError(f"{path} is damaged: it has {size:,} bytes, but its header calls for {expected:,}")
        self._is_by_column = is_fortran and len(self._shape) == 2
        self.cuts, self.sizes = cut_rows(self.rows, self._row_bytes, _LEAST_ROWS_BY_COLUMN if self._is_by_column else 1)

    def most_columns(self, start: int, stop: int, limits: ReadLimits) -> int | None:
        if not self._is_by_column:
            return None
        return max(1, limits.memory // 4 // (8 * min(max(stop - start, 1), _LEAST_ROWS_BY_COLUMN)))

    def batches(self, start: int, stop: int, fields: np.ndarray, limits: ReadLimits) -> Iterator[TypedBatch]:
        row_bytes = 8 * len(fields) if self._is_by_column else max(self._row_bytes, 8 * self.layout.schema.width)
        with reading_file(self._path), self._path.open("rb") as file:
            for first, last in row_ranges(start, stop, rows_to_copy(limits, row_bytes)):
                if self._is_by_column:
                    columns = np.empty((len(fields), last - first), self._dtype)
                    for column, field in zip(columns, fields.tolist(), strict=True):
                        self._fill(file, column, (field * self.rows + first) * self._dtype.itemsize)
                    yield MatrixBatch(columns.T, fields)
                else:
                    rows = np.empty((last - first, *self._shape[1:]), self._dtype)
                    self._fill(file, rows, first * self._row_bytes)
                    yield self._structured.batch_of(rows) if self._structured else MatrixBatch(rows)

    def _fill(self, file: io.BufferedReader, array: np.ndarray, offset: int) -> None:
        file.seek(self._offset + offset)
        if file.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:
            raise InputError(f"{self._path} became shorter while it was being read")


def read_header(file: BinaryIO, path: Location) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return the array's shape, whether it is in Fortran order, and its type. Leave the file at the first value."""
    start = file.read(len(MAGIC) + 6)
    version = start[len(MAGIC) : len(MAGIC) + 2]
    if not start.startswith(MAGIC) or version not in (b"\1\0", b"\2\0", b"\3\0"):
        raise InputError(f"cannot read {path} as .npy: it does not start as versions 1 to 3 of the format do")
    is_first_version = version[0] == 1
    length = int.from_bytes(start[-4:-2] if is_first_version else start[-4:], "little")
    if length > MOST_HEADER_BYTES:
        limit = format_bytes(MOST_HEADER_BYTES)
        raise InputError(f"{path} has a header of {format_bytes(length)}; the limit is {limit}")
    file.seek(len(MAGIC) + 2)
    read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    try:
        with warnings.catch_warnings(action="ignore"):
            shape, is_fortran, dtype = read(file, MOST_HEADER_BYTES)
        if version[0] == 3 and dtype.names:
            # Version 3 is version 2 in UTF-8, and NumPy has no public reader for it.
            dtype.names = tuple(name.encode("latin-1").decode() for name in dtype.names)
    except Exception:  # NumPy lets every kind of error out of its parser.
        raise InputError(f"cannot read {path} as .npy: its header is damaged") from None
    if min(shape, default=0) < 0 or max(shape, default=0) >= 2**62 or dtype.subdtype:
        raise InputError(f"cannot read {path} as .npy: its header is damaged")
    return shape, is_fortran, dtype
