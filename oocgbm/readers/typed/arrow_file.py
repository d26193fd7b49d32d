"""Arrow IPC files (Feather) and streams.

`pyarrow.ipc` tells the size of a record batch only by loading it: a whole batch of a stream, or a whole unpacked column
of a file. That is too late to keep `host_memory`, and counting a stream's rows would read all of it. So the places and
sizes of the messages are read from the FlatBuffers tables of Arrow's `Message.fbs` and `File.fbs`.
"""

import io
import os
import struct
from collections import deque
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from oocgbm.errors import InputError
from oocgbm.readers.source import ReadLimits
from oocgbm.readers.typed.arrow_table import ArrowBatch, arrow_layout, open_for_arrow, reading_arrow
from oocgbm.readers.typed.field_columns import UNCOUNTED_BYTES, Opening
from oocgbm.readers.typed.table import PART_BYTES, StoredTable, TypedBatch, row_ranges, rows_to_copy
from oocgbm.runtime.resources import format_bytes
from oocgbm_storage.locations import Location

# The measured memory of one field, in a parsed schema and in a loaded record batch.
_HELD_BYTES_PER_FIELD = 1500
_HELD_BYTES_PER_METADATA_BYTE = 20
FILE_MAGIC = b"ARROW1"
CONTINUATION = b"\xff\xff\xff\xff"
_DICTIONARY, _BATCH = 2, 3
_MOST_METADATA_BYTES = 100_000_000
_BLOCK = struct.Struct("<qi4xq")
_CUT_SHORT = "its end is missing or damaged; was it written or copied in full?"


class _Message(NamedTuple):
    """The place and size of one message in an Arrow IPC file: a schema, a dictionary or a record batch."""

    kind: int
    start: int
    stop: int
    metadata_bytes: int
    rows: int = 0  # of a batch
    dictionary_id: int = 0
    is_delta: bool = False  # whether a dictionary adds to the one before


class ArrowFile(StoredTable):
    """An Arrow IPC file or stream. From a file only the wanted fields are loaded, but from a stream all of them."""

    def __init__(self, path: Location, opening: Opening) -> None:
        self._path, self._opening = path, opening
        with reading_arrow(path, "Arrow"), path.open("rb") as file:
            self._is_stream, self._messages = _list_messages(file)
            if self._is_stream and self._messages and self._messages[-1].stop == path.stat().st_size:
                raise InputError(
                    f"the Arrow stream {path} has no mark at its end, so rows may be missing; close its writer, "
                    "or pass `lambda: pyarrow.ipc.open_stream(path)` to accept the rows that are there"
                )
            self._batches = [message for message in self._messages if message.kind == _BATCH]
            self._first_rows = np.cumsum([0, *(batch.rows for batch in self._batches)])
            self.rows = int(self._first_rows[-1])
            self.metadata_bytes = max((message.metadata_bytes for message in self._messages), default=0)
            opening.require(self.metadata_bytes * _HELD_BYTES_PER_METADATA_BYTE, f"the metadata of {path}")
            with open_for_arrow(path) as source:
                schema = (pa.ipc.open_stream if self._is_stream else pa.ipc.open_file)(source).schema
            self.layout = arrow_layout(str(path), schema, opening, self._read_field)

        # A compressed record batch is larger in memory than in the file.
        field_bytes = self.layout.field_bytes
        packed = np.array([batch.stop - batch.start for batch in self._batches], np.float64)
        sizes = np.maximum(packed, np.diff(self._first_rows) * float(field_bytes.sum()))
        firsts = np.flatnonzero(np.diff((sizes.cumsum() - sizes) // PART_BYTES, prepend=-1))
        self.cuts = np.append(self._first_rows[firsts], self.rows)
        self.sizes = np.add.reduceat(sizes, firsts).clip(max=2.0**52).astype(np.int64)
        # Two record batches count, since the one before may still be in use.
        self.all_columns_bytes = 2 * int(sizes.max(initial=0))
        self._largest_field_bytes = (
            self.all_columns_bytes * int(field_bytes.max(initial=0)) // max(1, int(field_bytes.sum()))
        )
        dictionaries = sum(each.stop - each.start for each in self._dictionaries_before(len(self._messages)))
        loaded = self.all_columns_bytes if self._is_stream else self._largest_field_bytes
        self.held_bytes = max(0, loaded + dictionaries + len(schema) * _HELD_BYTES_PER_FIELD - UNCOUNTED_BYTES)
        self._require(loaded)

    def most_columns(self, start: int, stop: int, limits: ReadLimits) -> int | None:
        if self._is_stream or self.all_columns_bytes <= limits.memory // 2:
            return None
        return self.layout.most_columns(limits.memory // 2 // max(self._largest_field_bytes, 1))

    def batches(self, start: int, stop: int, fields: np.ndarray, limits: ReadLimits) -> Iterator[TypedBatch]:
        most_rows = rows_to_copy(limits, self.layout.row_bytes(fields))
        first, last = np.searchsorted(self._first_rows, [start, stop]).tolist()
        with reading_arrow(self._path, "Arrow"):
            for batch in self._load(first, last, fields.tolist(), limits.threads):
                for begin, end in row_ranges(0, batch.num_rows, most_rows):
                    yield ArrowBatch(batch[begin:end], fields, end - begin)
                del batch

    def _load(self, first: int, last: int, fields: list[int], threads: int) -> Iterator[pa.RecordBatch]:
        """Yield the record batches numbered [first, last), validated, with only the given `fields`."""
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=threads > 1)
        with open_for_arrow(self._path) as file:
            if self._is_stream:
                begin, end = (self._messages.index(self._batches[number]) for number in (first, last - 1))
                messages = [self._messages[0], *self._dictionaries_before(begin), *self._messages[begin : end + 1]]
                batches = iter(pa.ipc.open_stream(_ChosenMessages(file, messages), options=options))
            else:
                batches = map(pa.ipc.open_file(file, options=options).get_batch, range(first, last))
            # Arrow trusts the offsets in a record batch, so a damaged one could end the process unless it is checked.
            for batch in batches:
                batch.validate(full=True)
                yield batch
                del batch

    def _dictionaries_before(self, end: int) -> list[_Message]:
        """Return the dictionary messages still in force at message number `end`. A stream may replace earlier ones."""
        by_id: dict[int, list[_Message]] = {}
        for message in self._messages[:end]:
            if message.kind == _DICTIONARY:
                if not message.is_delta:
                    by_id[message.dictionary_id] = []
                by_id.setdefault(message.dictionary_id, []).append(message)
        return sorted(message for messages in by_id.values() for message in messages)

    def _read_field(self, field: int) -> Iterator[pa.Array]:
        if self._batches:
            self._require(max(batch.stop - batch.start for batch in self._batches))
            yield from (batch.column(0) for batch in self._load(0, len(self._batches), [field], 1))

    def _require(self, needed: int) -> None:
        """Raise if `needed` bytes do not fit `host_memory`. The error names the file's largest record batch."""
        largest = max(self._batches, key=lambda batch: batch.rows, default=None)
        if largest is not None:
            subject = f"a batch of {largest.rows:,} rows ({format_bytes(largest.stop - largest.start)}) in {self._path}"
            self._opening.require(needed, subject, ", or write the file in smaller batches")


class _ChosenMessages(io.RawIOBase):
    """A file object that reads only the given IPC messages of a file, so that Arrow sees them as one stream."""

    def __init__(self, file: pa.NativeFile, messages: Sequence[_Message]) -> None:
        self._file = file
        self._ranges = deque((message.start, message.stop) for message in messages)

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        """Read from the current message only. Arrow never asks for bytes beyond the end of a message."""
        if not self._ranges or size == 0:
            return b""
        start, stop = self._ranges.popleft()
        if 0 <= size < stop - start:
            self._ranges.appendleft((start + size, stop))
            stop = start + size
        return self._file.read_at(stop - start, start)


class _FlatTable:
    """A table (a record) in a FlatBuffers buffer. A member is read by its `slot`, its index in the .fbs schema."""

    def __init__(self, buffer: bytes, pointer: int = 0) -> None:
        self._buffer = buffer
        self._start = pointer + self._unpack("I", pointer)

    def number(self, slot: int, code: str) -> int:
        at = self._find(slot)
        return self._unpack(code, at) if at else 0

    def table(self, slot: int) -> "_FlatTable":
        return _FlatTable(self._buffer, self._find(slot))

    def structs(self, slot: int, item: struct.Struct) -> list[tuple[int, ...]]:
        if not (at := self._find(slot)):
            return []
        start = at + self._unpack("I", at)
        return [
            item.unpack_from(self._buffer, start + 4 + item.size * index) for index in range(self._unpack("I", start))
        ]

    def _find(self, slot: int) -> int:
        slots = self._start - self._unpack("i", self._start)
        offset = self._unpack("H", slots + 4 + 2 * slot) if 4 + 2 * slot < self._unpack("H", slots) else 0
        return offset and self._start + offset

    def _unpack(self, code: str, at: int) -> int:
        return struct.unpack_from("<" + code, self._buffer, at)[0]


def _list_messages(file: BinaryIO) -> tuple[bool, list[_Message]]:
    """Return whether the file is a stream, and its messages. Raise `pa.ArrowInvalid` if it is damaged."""
    is_stream = file.read(len(FILE_MAGIC)) != FILE_MAGIC
    size = file.seek(0, os.SEEK_END)
    try:
        return is_stream, list(_walk_stream(file, size) if is_stream else _walk_footer(file, size))
    except struct.error:
        raise pa.ArrowInvalid("its metadata is damaged") from None


def _walk_stream(file: BinaryIO, size: int) -> Iterator[_Message]:
    start = 0
    while start < size and (message := _read_message(file, start, size)):
        yield message
        start = message.stop


def _walk_footer(file: BinaryIO, size: int) -> Iterator[_Message]:
    end = file.seek(max(0, size - 4 - len(FILE_MAGIC)))
    length, magic = int.from_bytes(file.read(4), "little"), file.read()
    if magic != FILE_MAGIC or length > end:
        raise pa.ArrowInvalid(_CUT_SHORT)
    footer = _read_metadata(file, end - length, length, size)
    for start, _, _ in footer.structs(2, _BLOCK) + footer.structs(3, _BLOCK):
        if not 0 <= start < size or not (message := _read_message(file, start, size)):
            raise pa.ArrowInvalid("its footer is damaged")
        yield message


def _read_message(file: BinaryIO, start: int, size: int) -> _Message | None:
    """Return the message at offset `start` in a file of `size` bytes, or None for the mark that ends a stream."""
    file.seek(start)
    if (prefix := file.read(4)) == CONTINUATION:
        prefix = file.read(4)
    if len(prefix) < 4:
        raise pa.ArrowInvalid(_CUT_SHORT)
    if not (length := int.from_bytes(prefix, "little")):
        return None
    table = _read_metadata(file, file.tell(), length, size)
    message = _Message(table.number(1, "B"), start, file.tell() + table.number(3, "Q"), length)
    if message.stop > size:
        raise pa.ArrowInvalid(_CUT_SHORT)
    if message.kind == _DICTIONARY:
        return message._replace(dictionary_id=table.table(2).number(0, "q"), is_delta=table.table(2).number(2, "?") > 0)
    rows = table.table(2).number(0, "q") if message.kind == _BATCH else 0
    if not 0 <= rows < 2**48:
        raise pa.ArrowInvalid("its metadata is damaged")
    return message._replace(rows=rows)


def _read_metadata(file: BinaryIO, start: int, length: int, size: int) -> _FlatTable:
    if start + length > size:
        raise pa.ArrowInvalid(_CUT_SHORT)
    if length > _MOST_METADATA_BYTES:
        raise pa.ArrowInvalid(
            f"it has {format_bytes(length)} of metadata in one place; the limit is {format_bytes(_MOST_METADATA_BYTES)}"
        )
    file.seek(start)
    return _FlatTable(file.read(length))
