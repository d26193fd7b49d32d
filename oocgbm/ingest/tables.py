"""Tables in memory as parts: NumPy and CuPy matrices, Arrow tables and pandas frames."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from oocgbm.errors import InputError
from oocgbm.ingest.source import Block, ReadLimits, Schema, is_on_gpu, place_rows, quote

_NUMERIC_KINDS = "biuf"
# A block that is only a view costs no memory. This bounds a kernel launch, and the wait for a progress bar.
_MOST_VIEW_CELLS = 1 << 28
# Labels, weights and sampling keys, with their temporary copies.
_BYTES_BESIDE_A_ROW = 64

_Reader = Callable[[int, int], tuple[Any, np.ndarray]]


class TablePart:
    """A whole table, or one batch. Only one block of it is ever copied at a time."""

    def __init__(self, table: Any, origin: str, label: Any = None, weight: Any = None) -> None:
        self._open: Callable[[Any, np.ndarray, Schema, ReadLimits], tuple[int, _Reader]]
        if _is_instance(table, "pandas", "DataFrame"):
            named = not all(isinstance(name, int | np.integer) for name in table.columns)
            names, self._open = [str(name) for name in table.columns] if named else None, _open_frame
        elif _is_instance(table, "pyarrow", "Table", "RecordBatch"):
            names, self._open = table.schema.names, _open_arrow
        else:
            table, names, self._open = _as_matrix(table, origin), None, _open_matrix
        self.rows: int = table.shape[0]
        self.schema = Schema(origin, table.shape[1], None) if names is None else Schema.named(origin, names)
        self.order = np.arange(self.schema.width)  # where each of the source's columns is in this part
        self.first_row = 0
        self._table = table
        self._beside = [
            None if vector is None else as_vector(vector, f"{origin}: the {role}", self.rows)
            for role, vector in (("label", label), ("weight", weight))
        ]

    def release(self) -> None:
        """Lets go of the user's batch, so that its memory is free for the next one."""
        self._table, self._beside = None, []

    def most_columns(self, limits: ReadLimits) -> None:
        return None

    def blocks(self, columns: np.ndarray, limits: ReadLimits) -> Iterator[Block]:
        most_rows, read = self._open(self._table, self.order[columns], self.schema, limits)
        step = max(1, min(most_rows, limits.memory // 2 // _BYTES_BESIDE_A_ROW))
        for start in range(0, self.rows, step):
            stop = min(start + step, self.rows)
            label, weight = (None if vector is None else vector[start:stop] for vector in self._beside)
            yield Block(*read(start, stop), place_rows("the data", self.first_row + start), label, weight)


def as_vector(values: Any, description: str, rows: int | None) -> Any:
    """One number a row, as a NumPy or CuPy vector. An array is not copied."""
    if _is_instance(values, "pandas", "Series") and not isinstance(values.dtype, np.dtype):
        if values.dtype.kind in _NUMERIC_KINDS:
            values = values.to_numpy(np.float64, na_value=np.nan)
    elif np.ma.is_masked(values):
        values = values.astype(np.float64).filled(np.nan)
    vector = values if is_on_gpu(values) else np.asarray(values)
    if vector.ndim == 2 and vector.shape[1] == 1:
        vector = vector[:, 0]
    if vector.ndim != 1 or rows not in (None, len(vector)):
        wanted = "each row" if rows is None else f"each of the {rows} rows"
        raise InputError(f"{description} must have one value for {wanted}, but its shape is {vector.shape}")
    if vector.dtype.kind not in _NUMERIC_KINDS:
        raise InputError(f"{description} must be numbers, not {vector.dtype}")
    return vector


def checked_row_column(name: str, vector: Any, place: Callable[[int], str]) -> np.ndarray:
    """Labels or weights as float64 on the host. `place` says where a row is, for the error."""
    values = np.ascontiguousarray(vector.get() if is_on_gpu(vector) else vector, np.float64)
    allowed = np.isfinite(values) & (values >= 0) if name == "weight" else np.isfinite(values)
    if not allowed.all():
        row = int(allowed.argmin())
        found = "missing" if np.isnan(values[row]) else f"{values[row]:g}"
        expected = "a finite number" + (" >= 0" if name == "weight" else "")
        raise InputError(f"{place(row)}: the {name} is {found}; expected {expected}")
    return values


def arrow_matrix(table: Any, origin: str) -> np.ndarray:
    """An Arrow table or record batch as a column-major matrix, with NaN for null."""
    import pyarrow as pa

    types = set(table.schema.types)
    if isinstance(table, pa.RecordBatch) and types in ({pa.float32()}, {pa.float64()}):
        return table.to_tensor(null_to_nan=True, row_major=False).to_numpy()
    matrix = np.empty((table.num_rows, table.num_columns), np.float32 if types == {pa.float32()} else np.float64, "F")
    for index, column in enumerate(table.columns):
        kind = column.type
        if pa.types.is_decimal(kind):
            # By way of text, because the direct cast is not correctly rounded.
            column = column.cast(pa.string()).cast(pa.float64())
        elif pa.types.is_boolean(kind) or pa.types.is_null(kind):
            column = column.cast(pa.float64())
        elif not (pa.types.is_floating(kind) or pa.types.is_integer(kind)):
            raise _not_numeric(origin, f"column {quote(table.schema.names[index])}", kind)
        matrix[:, index] = np.asarray(column)
    return matrix


def _not_numeric(origin: str, column: str, kind: Any) -> InputError:
    return InputError(f"{origin}: {column} holds {kind}, not numbers; convert it, or name it in ignore_column")


def _is_instance(value: Any, module: str, *classes: str) -> bool:
    """Without importing the module: whoever has such a value has done that."""
    return module in sys.modules and isinstance(value, tuple(getattr(sys.modules[module], name) for name in classes))


def _as_matrix(table: Any, origin: str) -> Any:
    if not (is_on_gpu(table) and hasattr(table, "strides")) and not isinstance(table, np.ndarray):
        if not isinstance(table, Sequence) or isinstance(table, str | bytes):
            kind = type(table).__name__
            raise InputError(f"{origin} is a {kind}; expected a NumPy or CuPy array, a pandas frame or an Arrow table")
        try:
            table = np.array(table, np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"{origin} is not a table of numbers: {error}") from None
    if table.ndim != 2:
        raise InputError(f"{origin} must have two dimensions, rows and columns, but its shape is {table.shape}")
    if table.dtype.kind not in _NUMERIC_KINDS:
        raise InputError(f"{origin} must be numbers, not {table.dtype}")
    return table


def _rows_to_copy(limits: ReadLimits, columns: int) -> int:
    """Room for the block, for the one before it, and for the copies that a conversion makes."""
    return limits.memory // 4 // (8 * max(columns, 1))


def _open_matrix(matrix: Any, columns: np.ndarray, schema: Schema, limits: ReadLimits) -> tuple[int, _Reader]:
    width = max(schema.width, 1)
    usable_strides = all(stride >= 0 and stride % matrix.itemsize == 0 for stride in matrix.strides)
    if matrix.dtype in (np.float32, np.float64) and usable_strides and not np.ma.isMaskedArray(matrix):
        plain = matrix if is_on_gpu(matrix) else np.asarray(matrix)
        return _MOST_VIEW_CELLS // width, lambda start, stop: (plain[start:stop], columns)

    # Either type holds every value exactly, but for integers beyond 2**53.
    exact_type = np.float32 if np.can_cast(matrix.dtype, np.float32) else np.float64

    def convert_on_gpu(start: int, stop: int) -> tuple[Any, np.ndarray]:
        with matrix.device:
            return matrix[start:stop].astype(exact_type, order="C"), columns

    def convert(start: int, stop: int) -> tuple[Any, np.ndarray]:
        return np.asarray(np.ma.filled(matrix[start:stop].astype(exact_type, order="C"), np.nan)), columns

    if is_on_gpu(matrix):
        return limits.gpu_memory // 2 // (8 * width), convert_on_gpu
    return _rows_to_copy(limits, width), convert


def _open_arrow(table: Any, columns: np.ndarray, schema: Schema, limits: ReadLimits) -> tuple[int, _Reader]:
    picked, positions = table.select(columns.tolist()), np.arange(len(columns))

    def read(start: int, stop: int) -> tuple[Any, np.ndarray]:
        return arrow_matrix(picked.slice(start, stop - start), schema.origin), positions

    return _rows_to_copy(limits, len(columns)), read


def _open_frame(frame: Any, columns: np.ndarray, schema: Schema, limits: ReadLimits) -> tuple[int, _Reader]:
    types = frame.dtypes.to_numpy()[columns]
    for column, kind in zip(columns, types, strict=True):
        if kind.kind not in _NUMERIC_KINDS:
            raise _not_numeric(schema.origin, schema.describe(column), kind)
    exact_type = np.float32 if set(types) == {np.dtype(np.float32)} else np.float64

    def read(start: int, stop: int) -> tuple[Any, np.ndarray]:
        values = frame.iloc[start:stop].iloc[:, columns].to_numpy(exact_type, na_value=np.nan)
        return values if min(values.strides) >= 0 else values.copy(), np.arange(len(columns))

    return _rows_to_copy(limits, len(columns)), read
