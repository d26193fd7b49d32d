"""pandas frames in which most columns are sparse."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from oocgbm.readers.source import ReadLimits
from oocgbm.readers.sparse_rows import SparseRows, starts_of
from oocgbm.readers.typed.field_columns import Opening
from oocgbm.readers.typed.matrix import NUMERIC_KINDS
from oocgbm.readers.typed.pandas_frame import PandasFrame
from oocgbm.readers.typed.sparse_windows import RowCensus, cut_batches, rows_of_entries
from oocgbm.readers.typed.table import SparseBatch, Table

# A dense cell is copied from the frame, and then into the entries with its column.
_COPIES_OF_A_DENSE_CELL = 5


def open_frame(frame: pd.DataFrame, origin: str, opening: Opening) -> Table:
    is_sparse = find_sparse_fields(frame)
    return PandasFrame(frame, origin, opening) if is_sparse is None else SparseFrame(frame, origin, opening, is_sparse)


def find_sparse_fields(frame: pd.DataFrame) -> np.ndarray | None:
    """Return a mask of the sparse columns, or None if they are so few that the frame is read faster as a dense one."""
    is_sparse = np.array([_is_sparse(dtype) for dtype in frame.dtypes], bool)
    return is_sparse if 2 * is_sparse.sum() > len(is_sparse) else None


def _is_sparse(dtype: Any) -> bool:
    """Return whether a column holds numbers, and leaves out its zeros or its missing values."""
    if not isinstance(dtype, pd.SparseDtype) or dtype.kind not in NUMERIC_KINDS:
        return False
    return bool(pd.isna(dtype.fill_value) or dtype.fill_value == 0)


class SparseFrame(PandasFrame):
    """A frame whose `sparse_fields` are read as entries. It is never sliced, as pandas does that by column."""

    sparse_fields: np.ndarray

    def __init__(self, frame: pd.DataFrame, origin: str, opening: Opening, is_sparse: np.ndarray) -> None:
        self.sparse_fields, self._dense_fields = is_sparse, np.flatnonzero(~is_sparse)
        super().__init__(frame, origin, opening)
        self._arrays = [column.array for _, column in frame.items()]
        self._fields = np.flatnonzero(is_sparse).astype(np.int32)
        sparse = [self._arrays[field] for field in self._fields.tolist()]
        self._entries = [(array.sp_index.to_int_index().indices, array.sp_values) for array in sparse]
        fits_float32 = all(np.can_cast(dtype, np.float32) for dtype in {array.sp_values.dtype for array in sparse})
        self._type = np.float32 if fits_float32 else np.float64
        nan_fill = np.zeros(len(is_sparse), bool)
        nan_fill[self._fields] = [pd.isna(array.fill_value) for array in sparse]
        self._nan_fill = nan_fill if nan_fill.any() else None
        self._dense = PandasFrame(frame.iloc[:, self._dense_fields], origin, opening)
        self._census = RowCensus(self.rows)
        for rows, _ in self._entries:
            self._census.add(rows)

    def batches(self, start: int, stop: int, fields: np.ndarray, limits: ReadLimits) -> Iterator[SparseBatch]:
        row_bytes = _COPIES_OF_A_DENSE_CELL * self.layout.row_bytes(fields)
        for first, last in self._census.windows(start, stop, limits):
            window = self._window(first, last)
            for begin, end in cut_batches(window.starts, 0, len(window), row_bytes, limits):
                entries, rows = window[begin:end], slice(first + begin, first + end)
                numbers = functools.partial(self._mixed_numbers, entries, rows)
                yield SparseBatch(entries, numbers, functools.partial(self._field_of, rows))

    def _window(self, first: int, last: int) -> SparseRows:
        entries = self._entries
        if last - first < self.rows:
            bounds = np.array([first, last], np.int32)
            cuts = (slice(*rows.searchsorted(bounds).tolist()) for rows, _ in entries)
            entries = [(rows[cut], values[cut]) for (rows, values), cut in zip(entries, cuts, strict=True)]
        runs = starts_of(np.array([len(rows) for rows, _ in entries]))
        entry_rows = np.concatenate([rows for rows, _ in entries])
        starts, places, columns = rows_of_entries(entry_rows, runs[:-1], runs[1:], first, last)
        del entry_rows
        values = np.concatenate([values for _, values in entries], dtype=self._type, casting="unsafe")[places]
        return SparseRows(starts, self._fields[columns], values, len(self.sparse_fields), self._nan_fill)

    def _mixed_numbers(self, entries: SparseRows, rows: slice, fields: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        is_dense = ~self.sparse_fields[fields]
        values = entries.dense(fields)
        if is_dense.any():
            dense, places = self._dense.rows_of(rows).numbers(self._dense_fields.searchsorted(fields[is_dense]))
            values = values.astype(np.result_type(values, dense), copy=False)
            values[:, is_dense] = dense[:, places]
        return values, np.arange(len(fields))

    def _field_of(self, rows: slice, field: int) -> pa.Array:
        return self._converted(field, self._arrays[field][rows])
