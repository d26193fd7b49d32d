"""Arrow tables and record batches, and what the readers of Parquet and Arrow files share."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from oocgbm.errors import InputError
from oocgbm.readers.source import ReadLimits
from oocgbm.readers.typed.field_columns import Layout, Opening
from oocgbm.readers.typed.table import Table, TypedBatch, row_ranges, rows_to_copy
from oocgbm.readers.values.arrow_columns import as_one_array
from oocgbm_storage.locations import Location
from oocgbm_storage.remote.path import RemotePath

# What pandas and dask call an unnamed index, which is a row number and not data.
_INDEX_NAMES = ("__index_level_", "__null_dask_index__")
_ROWS_TO_FIND_A_LIST = 1024
_NOT_IN_TENSORS = frozenset([pa.bool_().id, pa.float16().id])


def arrow_layout(
    origin: str, schema: pa.Schema, opening: Opening, read_field: Callable[[int], Iterable[pa.Array]]
) -> Layout:
    """Return the `Layout` of an Arrow schema, without an unnamed index of pandas or dask. See `Layout.of_fields`."""
    names = schema.names
    left_out = [field for field, name in enumerate(names) if name.startswith(_INDEX_NAMES)]
    return Layout.of_fields(origin, names, schema.types, opening, read_field, left_out=left_out)


def open_for_arrow(path: Location) -> pa.NativeFile:
    return pa.PythonFile(path.open(), "r") if isinstance(path, RemotePath) else pa.OSFile(str(path))


@contextlib.contextmanager
def reading_arrow(path: Location, format_name: str) -> Iterator[None]:
    """Turn Arrow's errors into an `InputError` that names the file and its format."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())
        raise InputError(f"cannot read {path} as {format_name}: {ascii(cause)[1:-1][:300]}") from None


class ArrowTable(Table):
    """An Arrow table or record batch in memory."""

    def __init__(self, table: pa.Table | pa.RecordBatch, origin: str, opening: Opening) -> None:
        self._table = table
        self.rows: int = table.num_rows
        self.layout = arrow_layout(origin, table.schema, opening, self._read_field)

    def batches(self, start: int, stop: int, fields: np.ndarray, limits: ReadLimits) -> Iterator[TypedBatch]:
        picked = self._table.select(fields.tolist())
        # A record batch is sliced much faster than a table. But many small chunks must not become as many batches.
        if isinstance(picked, pa.Table) and all(each.num_chunks == 1 for each in picked.columns):
            (picked,) = picked.to_batches() or [picked]
        for first, last in row_ranges(start, stop, rows_to_copy(limits, self.layout.row_bytes(fields))):
            yield ArrowBatch(picked.slice(first, last - first), fields, last - first)

    def _read_field(self, field: int) -> Iterator[pa.Array]:
        column = self._table.column(field)
        return (column[start:stop] for start, stop in row_ranges(0, self.rows, _ROWS_TO_FIND_A_LIST))


@dataclasses.dataclass(frozen=True)
class ArrowBatch:
    """A `TypedBatch` of rows that Arrow holds."""

    table: Any  # a table or a record batch
    fields: np.ndarray  # the field that each of its columns is, ascending
    rows: int

    def numbers(self, fields: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        table = self.table
        if len(fields) < len(self.fields):
            table = table.select(np.searchsorted(self.fields, fields).tolist())
        if _NOT_IN_TENSORS.isdisjoint(each.id for each in table.schema.types):
            (batch,) = table.combine_chunks().to_batches() if isinstance(table, pa.Table) else [table]
            # Arrow picks float32 only if that holds every value.
            return batch.to_tensor(null_to_nan=True, row_major=False).to_numpy(), np.arange(len(fields))
        values = np.empty((self.rows, len(fields)), order="F")
        for position, column in enumerate(table.columns):
            if column.null_count and pa.types.is_boolean(column.type):
                column = column.cast(pa.float32())
            values[:, position] = column.to_numpy(zero_copy_only=False)
        return values, np.arange(len(fields))

    def field(self, field: int) -> pa.Array:
        return as_one_array(self.table.column(int(np.searchsorted(self.fields, field))))
