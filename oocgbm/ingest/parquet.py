"""Parquet files: a part for each row group, read in runs of columns where the file is wide."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from oocgbm.errors import InputError
from oocgbm.ingest.source import Block, Part, ReadLimits, Schema, place_rows, reading_file
from oocgbm.ingest.tables import arrow_matrix

_PANDAS_INDEX = "__index_level_"
_THRIFT_LIMIT = 2**31 - 1
# Parsed metadata, as measured.
_HELD_BYTES_PER_COLUMN = 2200
_HELD_BYTES_PER_CHUNK = 1000
# This much of it fits in the allowance for the libraries.
_UNCOUNTED_BYTES = 128_000_000
# An open column holds a reader, a read buffer, and a dictionary and a page, both packed and unpacked.
_READER_BYTES = 32 << 10
_READ_BUFFER_BYTES = 256 << 10
_MOST_PAGE_BYTES = 3 << 20
_MOST_OPEN_COLUMNS = 2048
_MOST_BLOCK_BYTES = 128 << 20


class ParquetFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.order = np.zeros(0, np.int64)  # where each of the source's columns is in this file
        self._file: pq.ParquetFile | None = None
        with self._reading():
            file = self._opened()
            # A frame's unnamed index is a row number that pandas saved, not data.
            names = [name for name in file.schema_arrow.names if not name.startswith(_PANDAS_INDEX)]
            metadata = file.metadata
        if "" in names:
            raise InputError(f"{path}: column {names.index('')} (counting from 0) has no name")
        self.schema: Schema | None = Schema.named(str(path), names) if names else None
        self.rows: int = metadata.num_rows
        per_column = _HELD_BYTES_PER_COLUMN + _HELD_BYTES_PER_CHUNK * metadata.num_row_groups
        self.held_bytes: int = max(0, metadata.num_columns * per_column - _UNCOUNTED_BYTES)

    def parts(self) -> Iterator[Part]:
        with self._reading():
            metadata = self._opened().metadata
        first_row = 0
        for number in range(metadata.num_row_groups):
            if rows := metadata.row_group(number).num_rows:
                yield _RowGroup(self, number, first_row, rows)
                first_row += rows

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None

    def read_blocks(self, group: "_RowGroup", columns: np.ndarray, limits: ReadLimits) -> Iterator[Block]:
        picked, positions = np.unique(self.order[columns], return_inverse=True)
        assert self.schema is not None
        assert self.schema.names is not None
        names = [self.schema.names[column] for column in picked]
        # Arrow's batch, the matrix made from it, and the block before.
        block_rows = max(1, min(limits.memory // 6, _MOST_BLOCK_BYTES) // (8 * len(names) + 32))
        row = group.first_row
        with self._reading():
            batches = self._opened().iter_batches(block_rows, [group.number], names, use_threads=limits.threads > 1)
            for batch in batches:
                # A name can also match a field inside a nested column.
                values = arrow_matrix(batch if batch.num_columns == len(names) else batch.select(names), str(self.path))
                yield Block(values, positions, place_rows(str(self.path), row))
                row += batch.num_rows
        if row != group.first_row + group.rows:
            raise InputError(f"{self.path} is damaged: row group {group.number} does not have the rows that it claims")

    def _opened(self) -> pq.ParquetFile:
        if self._file is None:
            self._file = pq.ParquetFile(
                self.path,
                buffer_size=_READ_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
                thrift_string_size_limit=_THRIFT_LIMIT,
                thrift_container_size_limit=_THRIFT_LIMIT,
            )
        return self._file

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        with reading_file(self.path):
            try:
                yield
            except (pa.ArrowException, UnicodeDecodeError) as error:
                raise InputError(f"cannot read {self.path} as Parquet: {error}") from None


@dataclasses.dataclass(frozen=True)
class _RowGroup:
    file: ParquetFile
    number: int
    first_row: int
    rows: int

    def most_columns(self, limits: ReadLimits) -> int:
        column_bytes = _READER_BYTES + min(24 * self.rows, _MOST_PAGE_BYTES)
        return max(1, min(_MOST_OPEN_COLUMNS, limits.memory // 2 // column_bytes))

    def blocks(self, columns: np.ndarray, limits: ReadLimits) -> Iterator[Block]:
        return self.file.read_blocks(self, columns, limits)
