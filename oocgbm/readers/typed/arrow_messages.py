"""Finds the messages of an Arrow IPC file or stream, and their sizes, without reading their bodies.

`pyarrow.ipc` tells the size of a record batch only by loading it: a whole batch of a stream, or a whole unpacked column
of a file. That is too late to keep `host_memory`, and counting a stream's rows would read all of it. So the few numbers
that are needed are read from the FlatBuffers tables of Arrow's `Message.fbs` and `File.fbs`.
"""

import os
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import pyarrow as pa

from oocgbm.runtime.resources import format_bytes

FILE_MAGIC = b"ARROW1"
CONTINUATION = b"\xff\xff\xff\xff"
DICTIONARY, BATCH = 2, 3
MOST_METADATA_BYTES = 100_000_000
_BLOCK = struct.Struct("<qi4xq")
_CUT_SHORT = "its end is missing or damaged; was it written or copied in full?"


class Message(NamedTuple):
    """The place and the size of a schema, a dictionary or a record batch in its file."""

    kind: int
    start: int
    stop: int
    metadata_bytes: int
    rows: int = 0  # of a batch
    dictionary_id: int = 0
    is_delta: bool = False  # whether a dictionary adds to the one before


class _FlatTable:
    """A FlatBuffers table, whose members are found by their slot numbers."""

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


def list_messages(file: BinaryIO) -> tuple[bool, list[Message]]:
    """Return whether the file is a stream, and its messages. Raise `pa.ArrowInvalid` if it is damaged."""
    is_stream = file.read(len(FILE_MAGIC)) != FILE_MAGIC
    size = file.seek(0, os.SEEK_END)
    try:
        return is_stream, list(_walk_stream(file, size) if is_stream else _walk_footer(file, size))
    except struct.error:
        raise pa.ArrowInvalid("its metadata is damaged") from None


def _walk_stream(file: BinaryIO, size: int) -> Iterator[Message]:
    start = 0
    while start < size and (message := _read_message(file, start, size)):
        yield message
        start = message.stop


def _walk_footer(file: BinaryIO, size: int) -> Iterator[Message]:
    end = file.seek(max(0, size - 4 - len(FILE_MAGIC)))
    length, magic = int.from_bytes(file.read(4), "little"), file.read()
    if magic != FILE_MAGIC or length > end:
        raise pa.ArrowInvalid(_CUT_SHORT)
    footer = _read_metadata(file, end - length, length, size)
    for start, _, _ in footer.structs(2, _BLOCK) + footer.structs(3, _BLOCK):
        if not 0 <= start < size or not (message := _read_message(file, start, size)):
            raise pa.ArrowInvalid("its footer is damaged")
        yield message


def _read_message(file: BinaryIO, start: int, size: int) -> Message | None:
    """Return the message at `start`, or None for the mark that ends a stream."""
    file.seek(start)
    if (prefix := file.read(4)) == CONTINUATION:
        prefix = file.read(4)
    if len(prefix) < 4:
        raise pa.ArrowInvalid(_CUT_SHORT)
    if not (length := int.from_bytes(prefix, "little")):
        return None
    table = _read_metadata(file, file.tell(), length, size)
    message = Message(table.number(1, "B"), start, file.tell() + table.number(3, "Q"), length)
    if message.stop > size:
        raise pa.ArrowInvalid(_CUT_SHORT)
    if message.kind == DICTIONARY:
        return message._replace(dictionary_id=table.table(2).number(0, "q"), is_delta=table.table(2).number(2, "?") > 0)
    rows = table.table(2).number(0, "q") if message.kind == BATCH else 0
    if not 0 <= rows < 2**48:
        raise pa.ArrowInvalid("its metadata is damaged")
    return message._replace(rows=rows)


def _read_metadata(file: BinaryIO, start: int, length: int, size: int) -> _FlatTable:
    if start + length > size:
        raise pa.ArrowInvalid(_CUT_SHORT)
    if length > MOST_METADATA_BYTES:
        raise pa.ArrowInvalid(
            f"it has {format_bytes(length)} of metadata in one place; the limit is {format_bytes(MOST_METADATA_BYTES)}"
        )
    file.seek(start)
    return _FlatTable(file.read(length))
