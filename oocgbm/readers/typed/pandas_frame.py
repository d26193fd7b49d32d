"""pandas frames."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from oocgbm.readers.source import ReadLimits, check_width
from oocgbm.readers.typed.field_columns import Layout, Opening
from oocgbm.readers.typed.matrix import NUMERIC_KINDS
from oocgbm.readers.typed.numpy_vectors import arrow_type, arrow_vector, object_type, object_vector
from oocgbm.readers.typed.table import FrameBatch, Table, TypedBatch, row_ranges, rows_to_copy
from oocgbm.readers.values.arrow_columns import as_one_array

_BOOLEAN, _NUMBER = pa.bool_(), pa.float64()
_Convert = Callable[[Any], pa.Array]


class PandasFrame(Table):
    """A pandas frame. Its columns of numbers are copied together, and each other column is converted to Arrow."""

    def __init__(self, frame: pd.DataFrame, origin: str, opening: Opening) -> None:
        check_width(origin, frame.shape[1])
        self.rows, self._frame = len(frame), frame
        self._dtypes = frame.dtypes.to_numpy()
        plain = np.array([dtype.kind in NUMERIC_KINDS for dtype in self._dtypes], bool)
        self._converters: dict[int, _Convert] = {}
        types = []
        for field, dtype in enumerate(self._dtypes):
            if plain[field]:
                types.append(_BOOLEAN if dtype.kind == "b" else _NUMBER)
            else:
                found, self._converters[field] = _conversion(frame.iloc[:, field].array)
                types.append(found)
        labels = frame.columns.tolist()
        names = None if all(isinstance(name, int | np.integer) for name in labels) else [str(name) for name in labels]
        self.layout = Layout.of_fields(origin, names, types, opening, self._read_field, plain=plain)

    def batches(self, start: int, stop: int, fields: np.ndarray, limits: ReadLimits) -> Iterator[TypedBatch]:
        for first, last in row_ranges(start, stop, rows_to_copy(limits, self.layout.row_bytes(fields))):
            yield self.rows_of(slice(first, last))

    def rows_of(self, chosen: slice) -> FrameBatch:
        rows = self._frame.iloc[chosen]
        return FrameBatch(len(rows), functools.partial(self._numbers, rows), functools.partial(self._field, rows))

    def _numbers(self, rows: pd.DataFrame, fields: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        picked = rows if len(fields) == rows.shape[1] else rows.iloc[:, fields]
        exact_type = np.float32 if set(self._dtypes[fields]) == {np.dtype(np.float32)} else np.float64
        values = picked.to_numpy(exact_type, na_value=np.nan)
        return values if min(values.strides) >= 0 else values.copy(), np.arange(len(fields))

    def _field(self, rows: pd.DataFrame, field: int) -> pa.Array:
        return self._converted(field, rows.iloc[:, field].array)

    def _converted(self, field: int, array: Any) -> pa.Array:
        return (self._converters.get(field) or _conversion(array)[1])(array)

    def _read_field(self, field: int) -> Iterator[pa.Array]:
        array = self._frame.iloc[:, field].array
        return (self._converted(field, array[start:stop]) for start, stop in row_ranges(0, self.rows, 256))


def _conversion(array: Any) -> tuple[pa.DataType, _Convert]:
    """Return the Arrow type for a pandas array, and a function that converts any slice of the array to Arrow."""
    dtype = array.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        categories = _conversion(dtype.categories.array)[1](dtype.categories.array)
        return pa.dictionary(pa.int32(), categories.type), functools.partial(_with_categories, categories)
    if isinstance(dtype, pd.PeriodDtype):
        return pa.timestamp("ns"), lambda rows: pa.array(rows.to_timestamp())
    if hasattr(array, "__arrow_array__") and not isinstance(dtype, pd.IntervalDtype):
        return _through_arrow(array[:0]).type, _through_arrow
    if isinstance(dtype, pd.DatetimeTZDtype):
        return pa.timestamp(dtype.unit), lambda rows: pa.array(pd.Series(rows))
    if (dense := np.asarray(array[:0]).dtype).kind != "O":
        return arrow_type(dense), lambda rows: arrow_vector(np.asarray(rows))
    found = object_type(np.asarray(array))
    return found, lambda rows: object_vector(np.asarray(rows), found)


def _with_categories(categories: pa.Array, rows: Any) -> pa.Array:
    return pa.DictionaryArray.from_arrays(pa.array(rows.codes, mask=rows.codes < 0), categories, safe=False)


def _through_arrow(rows: Any) -> pa.Array:
    return as_one_array(pa.array(rows))
