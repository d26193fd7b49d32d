"""NumPy arrays whose columns differ in type: structured ones, and matrices of Python objects."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from oocgbm.errors import InputError
from oocgbm.readers.source import ReadLimits, check_width
from oocgbm.readers.typed.field_columns import Layout, Opening
from oocgbm.readers.typed.matrix import NUMERIC_KINDS
from oocgbm.readers.typed.numpy_vectors import arrow_type, arrow_vector, object_type, object_vector
from oocgbm.readers.typed.table import FrameBatch, Table, TypedBatch, row_ranges, rows_to_copy
from oocgbm.readers.values.arrow_columns import as_numbers


class StructuredArray(Table):
    """A structured array or a matrix of objects, whose fields are converted to Arrow one by one."""

    def __init__(self, array: np.ndarray, origin: str, opening: Opening) -> None:
        names = array.dtype.names
        if array.ndim != (1 if names else 2):
            expected = "one dimension, since it is structured" if names else "two dimensions, rows and columns"
            raise InputError(f"{origin} must have {expected}, but its shape is {array.shape}")
        check_width(origin, width := len(names) if names else array.shape[1])
        self.rows, self._array = len(array), array
        self._types, plain = [], np.zeros(width, bool)
        for field in range(width):
            vector = _vector(array, field)
            is_object, shape = vector.dtype == object, vector.shape[1:]
            self._types.append(object_type(vector) if is_object else arrow_type(np.dtype((vector.dtype, shape))))
            # Objects are never plain: a column that is mostly numbers may still hold words.
            plain[field] = vector.dtype.kind in NUMERIC_KINDS and not shape
        self.layout = Layout.of_fields(origin, names, self._types, opening, self._read_field, plain=plain)

    def batches(self, start: int, stop: int, fields: np.ndarray, limits: ReadLimits) -> Iterator[TypedBatch]:
        for first, last in row_ranges(start, stop, rows_to_copy(limits, self.layout.row_bytes(fields))):
            yield self.batch_of(self._array[first:last])

    def batch_of(self, array: np.ndarray) -> TypedBatch:
        """Wrap `array` as a batch. It must have this table's fields, but may hold other rows, such as a file's."""

        def convert(field: int) -> pa.Array:
            vector = _vector(array, field)
            return object_vector(vector, self._types[field]) if vector.dtype == object else arrow_vector(vector)

        def numbers(fields: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            values = np.empty((len(array), len(fields)), order="F")
            for position, field in enumerate(fields.tolist()):
                values[:, position] = as_numbers(convert(field))[0]
            return values, np.arange(len(fields))

        return FrameBatch(len(array), numbers, convert)

    def _read_field(self, field: int) -> Iterator[pa.Array]:
        return (self.batch_of(self._array[first:last]).field(field) for first, last in row_ranges(0, self.rows, 16))


def _vector(array: np.ndarray, field: int) -> np.ndarray:
    return array[array.dtype.names[field]] if array.dtype.names else array[:, field]
