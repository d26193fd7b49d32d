"""Arrow tables and record batches, and Polars frames, which hand over their rows as Arrow."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from oocgbm.errors import InputError
from oocgbm.ingest.source import ReadLimits
from oocgbm.ingest.typed.layout import Layout, Opening
from oocgbm.ingest.typed.part import Slice, rows_to_copy, runs_of_rows
from oocgbm.ingest.typed.values import in_one_piece

# What pandas and dask call an unnamed index, which is a row number and not data.
_INDEX_NAMES = ("__index_level_", "__null_dask_index__")
_ROWS_TO_FIND_A_LIST = 1024


def index_fields(names: list[str]) -> list[int]:
    return [field for field, name in enumerate(names) if name.startswith(_INDEX_NAMES)]


@contextlib.contextmanager
def reading_arrow(path: Path, format_name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())
        raise InputError(f"cannot read {path} as {format_name}: {ascii(cause)[1:-1][:300]}") from None


class ArrowTable:
    def __init__(self, table: Any, origin: str, opening: Opening) -> None:
        self._table = table
        self.rows: int = table.shape[0]
        schema = self._take(0, 0).schema
        names = schema.names
        self.layout = Layout.of_fields(
            origin, names, schema.types, opening, self._read_field, left_out=index_fields(names)
        )

    def most_columns(self, start: int, stop: int, limits: ReadLimits) -> None:
        return None

    def slices(self, start: int, stop: int, fields: np.ndarray, limits: ReadLimits, *, copied: bool) -> Iterator[Slice]:
        for first, last in runs_of_rows(start, stop, rows_to_copy(limits, self.layout.row_bytes(fields))):
            yield ArrowSlice(self._take(first, last, fields.tolist()), fields, last - first)

    def _read_field(self, field: int) -> Iterator[pa.Array]:
        for start, stop in runs_of_rows(0, self.rows, _ROWS_TO_FIND_A_LIST):
            yield self._take(start, stop, [field]).column(0)

    def _take(self, start: int, stop: int, fields: list[int] | None = None) -> Any:
        if fields is None:
            return self._table
        return (self._table if len(fields) == self._table.num_columns else self._table.select(fields))[start:stop]


class PolarsFrame(ArrowTable):
    def _take(self, start: int, stop: int, fields: list[int] | None = None) -> Any:
        import polars as pl

        frame = (self._table if fields is None or len(fields) == self._table.width else self._table[:, fields])[
            start:stop
        ]
        # Arrow has no such integers.
        too_wide = {
            name: pl.Float64
            for name, dtype in zip(frame.columns, frame.dtypes, strict=True)
            if dtype.is_integer() and "128" in str(dtype)
        }
        return (frame.cast(too_wide) if too_wide else frame).to_arrow()


@dataclasses.dataclass(frozen=True)
class ArrowSlice:
    table: Any  # or a record batch
    fields: np.ndarray  # those that it has, in rising order
    rows: int

    def numbers(self, fields: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        table = self.table
        if len(fields) < len(self.fields):
            table = table.select(np.searchsorted(self.fields, fields).tolist())
        type_ids = {each.id for each in table.schema.types}
        if type_ids not in ({pa.float32().id}, {pa.float64().id}):
            values = np.empty((self.rows, len(fields)), order="F")
            for position, column in enumerate(table.columns):
                values[:, position] = np.asarray(column)
            return values, np.arange(len(fields))
        if isinstance(table, pa.Table):
            (table,) = table.combine_chunks().to_batches()
        return table.to_tensor(null_to_nan=True, row_major=False).to_numpy(), np.arange(len(fields))

    def field(self, field: int) -> pa.Array:
        return in_one_piece(self.table.column(int(np.searchsorted(self.fields, field))))
