"""Parquet files."""

import os
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from oocgbm.errors import InputError
from oocgbm.readers.source import ReadLimits
from oocgbm.readers.typed.arrow_table import ArrowBatch, arrow_layout, reading_arrow
from oocgbm.readers.typed.field_columns import UNCOUNTED_BYTES, Opening
from oocgbm.readers.typed.table import StoredTable, TypedBatch, rows_to_copy
from oocgbm.runtime.resources import format_bytes
from oocgbm_storage.locations import Location
from oocgbm_storage.remote.path import RemotePath
from oocgbm_storage.remote.reading import RemoteFile

MOST_METADATA_BYTES = 1_000_000_000
_THRIFT_LIMIT = 2**31 - 1
# The measured memory of parsed metadata.
_HELD_BYTES_PER_COLUMN = 2200
_HELD_BYTES_PER_CHUNK = 1000
_HELD_BYTES_PER_METADATA_BYTE = 10
# An open column holds a reader, a read buffer, and a dictionary and a page, both packed and unpacked.
_READER_BYTES = 32 << 10
_READ_BUFFER_BYTES = 256 << 10
_MOST_PAGE_BYTES = 3 << 20
_MOST_OPEN_COLUMNS = 2048
_MOST_BATCH_BYTES = 128 << 20
_ROWS_TO_FIND_A_LIST = 16
_FEWER_GROUPS = "write it with fewer row groups, as several files, or with the features in one list column"


class ParquetFile(StoredTable):
    """A Parquet file, with a part for each row group. A wide file is read some columns at a time."""

    def __init__(self, path: Location, opening: Opening) -> None:
        self._path = path
        self.metadata_bytes = _metadata_bytes(path)
        subject = f"the {format_bytes(self.metadata_bytes)} of metadata in {path}"
        opening.require(self.metadata_bytes * _HELD_BYTES_PER_METADATA_BYTE, subject, f", or {_FEWER_GROUPS}")
        with reading_arrow(path, "Parquet"):
            self._remote = path.open() if isinstance(path, RemotePath) else None
            self._file = pq.ParquetFile(
                self._remote or path,
                buffer_size=_READ_BUFFER_BYTES,
                pre_buffer=False,
                # Nanoseconds would wrap around outside the years 1677 to 2262, and Spark has none.
                coerce_int96_timestamp_unit="us",
                page_checksum_verification=True,
                thrift_string_size_limit=_THRIFT_LIMIT,
                thrift_container_size_limit=_THRIFT_LIMIT,
            )
            schema, metadata = self._file.schema_arrow, self._file.metadata
            # The metadata of a group's columns is left unread: where it is damaged, pyarrow ends the process.
            groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
            self.cuts = np.cumsum([0, *(group.num_rows for group in groups)])
            self.rows: int = metadata.num_rows
            if self.rows != self.cuts[-1] or (np.diff(self.cuts) < 0).any():
                raise InputError(f"{path} is damaged: its row groups do not have the rows that it claims")
            # Parquet numbers the leaves of its schema, and a struct has several.
            self._first_leaves = np.cumsum([0, *map(_count_leaves, schema.types)])
            self.layout = arrow_layout(str(path), schema, opening, self._read_field)
        # The work grows with the cells, and an encoded row group can have far more cells than bytes.
        cells = np.diff(self.cuts) * self.layout.schema.width
        self.sizes = np.maximum([group.total_byte_size for group in groups], cells).astype(np.int64)
        per_column = _HELD_BYTES_PER_COLUMN + _HELD_BYTES_PER_CHUNK * len(groups)
        self.held_bytes: int = max(0, metadata.num_columns * per_column - UNCOUNTED_BYTES)
        self.all_columns_bytes = len(schema) * _open_field_bytes(int(np.diff(self.cuts).max(initial=0)))

    def most_columns(self, start: int, stop: int, limits: ReadLimits) -> int:
        most_fields = min(_MOST_OPEN_COLUMNS, limits.memory // 2 // _open_field_bytes(stop - start))
        return self.layout.most_columns(most_fields)

    def batches(self, start: int, stop: int, fields: np.ndarray, limits: ReadLimits) -> Iterator[TypedBatch]:
        number = int(np.searchsorted(self.cuts, start, "right")) - 1
        with reading_arrow(self._path, "Parquet"):
            row_bytes = self.layout.row_bytes(fields)
            # Arrow's record batch, with the nesting levels of its lists, comes on top of the copies.
            most_rows = rows_to_copy(limits, row_bytes * (4 if self.layout.lengths else 3) // 2)
            most_rows = min(most_rows, _MOST_BATCH_BYTES // (row_bytes + 32))
            if isinstance(self._remote, RemoteFile):
                # Arrow takes turns among the columns, in reads that are far too small for a request each.
                group = self._file.metadata.row_group(number)
                self._remote.prefetch(_byte_range(group.column(leaf)) for leaf in self._leaves(fields))
            for batch in self._load(number, fields, max(most_rows, 1), limits.threads):
                start += batch.num_rows
                if start <= stop:
                    yield ArrowBatch(batch, fields, batch.num_rows)
        if start != stop:
            raise InputError(f"{self._path} is damaged: row group {number} does not have the rows that it claims")

    def _load(self, group: int, fields: np.ndarray, rows: int, threads: int) -> Iterator[pa.RecordBatch]:
        # Leaves are chosen by number, because a name can also match a field inside a nested column.
        return self._file.reader.iter_batches(rows, [group], self._leaves(fields), use_threads=threads > 1)

    def _leaves(self, fields: np.ndarray) -> list[int]:
        first = self._first_leaves
        return [leaf for field in fields.tolist() for leaf in range(first[field], first[field + 1])]

    def _read_field(self, field: int) -> Iterator[pa.Array]:
        for number in np.flatnonzero(np.diff(self.cuts)).tolist():
            yield from (batch.column(0) for batch in self._load(number, np.array([field]), _ROWS_TO_FIND_A_LIST, 1))


def _byte_range(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    return start, start + chunk.total_compressed_size


def _open_field_bytes(rows: int) -> int:
    return _READER_BYTES + min(24 * rows, _MOST_PAGE_BYTES)


def _count_leaves(arrow_type: pa.DataType) -> int:
    if isinstance(arrow_type, pa.BaseExtensionType):
        return _count_leaves(arrow_type.storage_type)
    return sum(_count_leaves(arrow_type.field(index).type) for index in range(arrow_type.num_fields)) or 1


def _metadata_bytes(path: Location) -> int:
    """Return the size of the file's footer, without parsing it. Refuse a file that is encrypted or cut short."""
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - 8, 0))
        length, magic = int.from_bytes(file.read(4), "little"), file.read(4)
    if magic == b"PARE":
        raise InputError(f"cannot read {path} as Parquet: it is encrypted")
    if magic != b"PAR1" or length > size - 12:
        raise InputError(
            f"cannot read {path} as Parquet: its end is missing or damaged; was it written or copied in full?"
        )
    if length > MOST_METADATA_BYTES:
        raise InputError(
            f"{path} has {format_bytes(length)} of metadata; "
            f"the limit is {format_bytes(MOST_METADATA_BYTES)}; {_FEWER_GROUPS}"
        )
    return length
