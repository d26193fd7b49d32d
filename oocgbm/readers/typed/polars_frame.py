"""Polars frames."""

import functools
from collections.abc import Iterator

import numpy as np
import polars as pl
import pyarrow as pa

from oocgbm.readers.source import ReadLimits
from oocgbm.readers.typed.field_columns import Layout, Opening
from oocgbm.readers.typed.matrix import MatrixBatch
from oocgbm.readers.typed.numpy_vectors import unreadable_vector
from oocgbm.readers.typed.table import FrameBatch, Table, TypedBatch, row_ranges, rows_to_copy
from oocgbm.readers.values.arrow_columns import as_one_array

_ROWS_TO_FIND_A_LIST = 1024


class PolarsFrame(Table):
    """A Polars frame. Its columns of numbers are copied together, and each other column is converted to Arrow."""

    def __init__(self, frame: pl.DataFrame, origin: str, opening: Opening) -> None:
        self.rows, self._frame = frame.height, frame
        # A wide frame has many columns but few types.
        dtypes = frame.dtypes
        types = {t: pa.int64() if _is_too_wide(t) else _to_arrow(pl.Series(dtype=t)).type for t in set(dtypes)}
        self.layout = Layout.of_fields(origin, frame.columns, [types[t] for t in dtypes], opening, self._read_field)

    def batches(self, start: int, stop: int, fields: np.ndarray, limits: ReadLimits) -> Iterator[TypedBatch]:
        plain = np.intersect1d(fields, self.layout.fields[self.layout.is_plain])
        plain_frame = self._frame if len(plain) == self._frame.width else self._frame[:, plain.tolist()]
        for first, last in row_ranges(start, stop, rows_to_copy(limits, self.layout.row_bytes(fields))):
            numbers = functools.partial(_numbers, plain_frame.slice(first, last - first), plain)
            yield FrameBatch(last - first, numbers, functools.partial(self._field, first, last))

    def _field(self, start: int, stop: int, field: int) -> pa.Array:
        return _to_arrow(self._frame.to_series(field)[start:stop])

    def _read_field(self, field: int) -> Iterator[pa.Array]:
        return (self._field(start, stop, field) for start, stop in row_ranges(0, self.rows, _ROWS_TO_FIND_A_LIST))


def _numbers(rows: pl.DataFrame, plain_fields: np.ndarray, fields: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    dtypes = set(rows.dtypes)
    # Polars' common type of several is not always exact, and booleans with nulls would become objects.
    if len(dtypes) > 1 or not all(dtype.is_numeric() and not _is_too_wide(dtype) for dtype in dtypes):
        rows = rows.cast(pl.Float64)
    return MatrixBatch(rows.to_numpy(), plain_fields).numbers(fields)


def _is_too_wide(dtype: pl.DataType) -> bool:
    """Return whether this is an integer type of 128 bits, which neither Arrow nor NumPy has."""
    return dtype.is_integer() and str(dtype).endswith("128")


def _to_arrow(column: pl.Series) -> pa.Array:
    if column.dtype == pl.Object:
        return unreadable_vector(len(column))
    return as_one_array((column.cast(pl.String) if _is_too_wide(column.dtype) else column).to_arrow())
