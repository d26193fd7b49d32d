"""Matrices of numbers: NumPy's and CuPy's."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from oocgbm.errors import InputError
from oocgbm.readers.source import ReadLimits, Schema, check_width, host_columns, is_on_gpu
from oocgbm.readers.typed.field_columns import Layout
from oocgbm.readers.typed.numpy_vectors import arrow_vector
from oocgbm.readers.typed.table import Table, TypedBatch, row_ranges, rows_to_copy

NUMERIC_KINDS, TEXT_KINDS = "biuf", "OUST"
# A view costs no memory, but its size still bounds a kernel launch and the wait for a progress bar.
_MOST_VIEW_CELLS = 1 << 28


def matrix_layout(origin: str, shape: tuple[int, ...], dtype: Any) -> Layout:
    """Return the layout of a matrix of numbers, whose columns have no names. Refuse any other array."""
    if len(shape) != 2:
        raise InputError(f"{origin} must have two dimensions, rows and columns, but its shape is {shape}")
    if getattr(dtype, "kind", "O") not in NUMERIC_KINDS:
        raise InputError(f"{origin} must be numbers, not {dtype}")
    check_width(origin, width := shape[1])
    elements, is_plain = np.broadcast_to(-1, width), np.broadcast_to(True, width)
    return Layout(Schema(origin, width, None), np.arange(width), elements, is_plain, {})


class Matrix(Table):
    """A matrix in host or GPU memory. Its batches are views where its type and strides allow."""

    def __init__(self, matrix: Any, origin: str) -> None:
        self.layout = matrix_layout(origin, matrix.shape, matrix.dtype)
        self.rows: int = matrix.shape[0]
        self._matrix = np.asarray(matrix) if isinstance(matrix, np.matrix) else matrix

    def batches(self, start: int, stop: int, fields: np.ndarray, limits: ReadLimits) -> Iterator[TypedBatch]:
        width, copied = max(self._matrix.shape[1], 1), not limits.allows_views
        most_rows = min(_MOST_VIEW_CELLS // width, rows_to_copy(limits, 0))
        if is_on_gpu(self._matrix) and (copied or not _can_be_viewed(self._matrix)):
            most_rows = min(most_rows, limits.gpu_memory // 2 // (8 * width))
        if copied or not (is_on_gpu(self._matrix) or _can_be_viewed(self._matrix)):
            most_rows = min(most_rows, rows_to_copy(limits, 8 * width))
        for first, last in row_ranges(start, stop, most_rows):
            yield MatrixBatch(self._matrix[first:last])


@dataclasses.dataclass(frozen=True)
class MatrixBatch:
    """A `TypedBatch` of rows that a NumPy or CuPy matrix holds."""

    matrix: Any
    fields: np.ndarray | None = None  # the field that each column is, ascending; None if it has all fields

    @property
    def rows(self) -> int:
        return len(self.matrix)

    def numbers(self, fields: np.ndarray) -> tuple[Any, np.ndarray]:
        matrix, positions = self.matrix, self._positions(fields)
        if _can_be_viewed(matrix):
            return matrix if is_on_gpu(matrix) else np.asarray(matrix), positions
        # Either type holds every value exactly, but for integers beyond 2**53.
        exact_type = np.float32 if np.can_cast(matrix.dtype, np.float32) else np.float64
        if is_on_gpu(matrix):
            with matrix.device:
                return matrix.astype(exact_type, order="C"), positions
        return np.asarray(np.ma.filled(matrix.astype(exact_type, order="C"), np.nan)), positions

    def field(self, field: int) -> pa.Array:
        return arrow_vector(host_columns(self.matrix, int(self._positions(field))))

    def _positions(self, fields: Any) -> Any:
        return fields if self.fields is None else np.searchsorted(self.fields, fields)


def _can_be_viewed(matrix: Any) -> bool:
    usable_strides = all(stride >= 0 and stride % matrix.itemsize == 0 for stride in matrix.strides)
    return matrix.dtype in (np.float32, np.float64) and usable_strides and not np.ma.isMaskedArray(matrix)
