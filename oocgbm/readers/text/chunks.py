"""Reads a stretch of a text file in chunks of whole records."""

import contextlib
import sys
from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from oocgbm.errors import InputError
from oocgbm.readers.source import TooLittleMemory
from oocgbm.readers.text.intrinsics import PADDING
from oocgbm.readers.text.limits import MOST_BLANK_BYTES, MOST_RECORD_BYTES
from oocgbm.readers.text.records import LINE_FEED, QUOTE, Syntax, scan_records
from oocgbm.readers.text.streams import TextFile
from oocgbm.runtime.resources import format_bytes

SMALL_CHUNK_BYTES = 1 << 16


class ByteRange(NamedTuple):
    """The records that start in [start, stop) of a file's text. One starts at `start`, on this line."""

    file: TextFile
    start: int = 0
    line: int = 1
    stop: int = sys.maxsize

    def read_start(self) -> bytes:
        return self.file.read(self.start, SMALL_CHUNK_BYTES)

    def place(self, line: int | None = None) -> str:
        return f"{self.file.path}, line {self.line if line is None else line}"


class Chunk(NamedTuple):
    text: np.ndarray  # at least `PADDING` longer than `size`
    size: int
    rows: int
    lines: int
    span: ByteRange  # of this chunk and what follows it
    file_bytes: int  # its share of the file, which may be compressed

    @classmethod
    def of_text(cls, text: bytes, syntax: Syntax, span: ByteRange) -> "Chunk | None":
        """None if a quote in the text is never closed."""
        size = len(text) + (text[-1:] not in b"\n")
        padded = np.frombuffer(bytearray(text) + b"\n" * (1 + PADDING), np.uint8)
        rows, lines, end = scan_records(padded, size, syntax, sys.maxsize, size)
        return cls(padded, size, rows, lines, span, len(text)) if end == size else None

    @property
    def rest(self) -> ByteRange:
        return self.span._replace(start=self.span.start + self.size, line=self.span.line + self.lines)

    def copy(self) -> "Chunk":
        return self._replace(text=self.text[: self.size + PADDING].copy())


class UnendingRecord(InputError):
    """Where reading began inside a quoted field, or took the wrong delimiter, the file may still be sound."""


class RecordTooLong(UnendingRecord, TooLittleMemory):
    """A record does not end within the reader's memory, but might within more."""


def read_chunks(
    span: ByteRange, syntax: Syntax, longest: int, chunk_bytes: int = SMALL_CHUNK_BYTES, most_rows: int = sys.maxsize
) -> Generator[Chunk, None, None]:
    """`longest` is the most bytes that a record may have."""
    text, size, record_bytes, is_last = np.empty(0, np.uint8), 0, 0, False
    counted = span.start if span.file.is_seekable else 0
    with span.file.open(span.start) as (stream, file):
        while span.start < span.stop and not is_last:
            if size > longest:
                raise _too_long(span, longest, syntax.has_quotes and QUOTE in text[:SMALL_CHUNK_BYTES])
            wanted = min(chunk_bytes, span.stop - span.start + SMALL_CHUNK_BYTES)
            capacity = _capacity(size, wanted, record_bytes, longest)
            text, kept = np.empty(capacity + 1 + PADDING, np.uint8), text[:size]
            text[:size] = kept
            del kept
            while size < capacity and (more := stream.readinto(text[size:capacity].data)):
                size += more
            # A carriage return at the very end takes a line feed of the padding with it, and so waits for more text.
            text[size : size + 1 + PADDING] = LINE_FEED
            if (is_last := size < capacity) and size and text[size - 1] != LINE_FEED:
                size += 1

            while True:
                rows, lines, end = scan_records(text, size, syntax, most_rows, span.stop - span.start)
                if not end:
                    break
                position = min(span.start + end, file.tell()) if span.file.is_seekable else file.tell()
                chunk = Chunk(text, end, rows, lines, span, position - counted)
                text, size, span, counted = text[end:], size - end, chunk.rest, position
                record_bytes = end // lines
                yield chunk
    if size and span.start < span.stop:
        raise UnendingRecord(f"{span.place()}: a quote is never closed")


def _capacity(kept: int, wanted: int, record_bytes: int, longest: int) -> int:
    """What is kept for the next buffer is scanned twice, so a buffer aims to end just after a record."""
    aim = max(wanted // record_bytes, 1) * record_bytes + record_bytes // 32 if record_bytes else wanted
    return max(aim, min(2 * kept, longest + 1), kept + 1)


def read_first_rows(span: ByteRange, syntax: Syntax, longest: int) -> Generator[Chunk, None, None]:
    """A chunk for each row, but none from beyond a vast run of blank lines."""
    has_rows = False
    with contextlib.closing(read_chunks(span, syntax, longest, most_rows=1)) as chunks:
        for chunk in chunks:
            if chunk.rows:
                has_rows = True
                yield chunk
            elif chunk.span.start - span.start > MOST_BLANK_BYTES:
                if has_rows:
                    return
                raise InputError(f"{span.file.path} has no row in its first {format_bytes(MOST_BLANK_BYTES)}")


def _too_long(span: ByteRange, longest: int, has_quote: bool) -> UnendingRecord:
    message = f"{span.place()}: the record does not end within {format_bytes(longest)}"
    message += "; look for a quote that is never closed" if has_quote else ""
    if longest < MOST_RECORD_BYTES:
        return RecordTooLong(f"{message}; longer records need more host_memory")
    return UnendingRecord(message if has_quote else f"{message}, the limit")
