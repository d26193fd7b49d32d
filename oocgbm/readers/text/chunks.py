"""Reads a byte range of a text file in chunks of whole records, and cuts a file into such ranges for workers."""

import contextlib
import itertools
import sys
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from oocgbm.errors import InputError
from oocgbm.readers.source import Spread, TooLittleMemory
from oocgbm.readers.text.intrinsics import PADDING
from oocgbm.readers.text.limits import MOST_BLANK_BYTES, MOST_RECORD_BYTES
from oocgbm.readers.text.records import LINE_FEED, LINES, QUOTE, Syntax, count_records
from oocgbm.readers.text.streams import TextFile
from oocgbm.runtime.resources import format_bytes

SMALL_CHUNK_BYTES = 1 << 16
_COUNTING_CHUNK_BYTES = 1 << 20


class ByteRange(NamedTuple):
    """The records that start in [start, stop) of a file's text. The first starts at `start`, on line `line`."""

    file: TextFile
    start: int = 0
    line: int = 1
    stop: int = sys.maxsize
    longest: int = MOST_RECORD_BYTES  # the most bytes that a record may have

    def read_start(self) -> bytes:
        return self.file.read(self.start, SMALL_CHUNK_BYTES)

    def place(self, line: int | None = None) -> str:
        return f"{self.file.path}, line {self.line if line is None else line}"


class Chunk(NamedTuple):
    """The text of some whole records, in memory."""

    text: np.ndarray  # uint8, at least `PADDING` longer than `size`
    size: int
    rows: int
    lines: int
    byte_range: ByteRange  # starts with this chunk, and goes on to the end of what is being read
    file_bytes: int  # how much of the file, which may be compressed, the chunk took up

    @classmethod
    def of_text(cls, text: bytes, syntax: Syntax, byte_range: ByteRange) -> "Chunk | None":
        """Return all of this text as one chunk, or None if a quote in it is never closed."""
        size = len(text) + (text[-1:] not in b"\n")
        padded = np.frombuffer(bytearray(text) + b"\n" * (1 + PADDING), np.uint8)
        rows, lines, end = count_records(padded, size, syntax, sys.maxsize, size)
        return cls(padded, size, rows, lines, byte_range, len(text)) if end == size else None

    @property
    def rest(self) -> ByteRange:
        """The byte range that is left to read after this chunk."""
        return self.byte_range._replace(start=self.byte_range.start + self.size, line=self.byte_range.line + self.lines)

    def copy(self) -> "Chunk":
        return self._replace(text=self.text[: self.size + PADDING].copy())


class UnendingRecord(InputError):
    """A record is too long, or has an unclosed quote. A wrong start offset or delimiter causes this in a valid file."""


class RecordTooLong(UnendingRecord, TooLittleMemory):
    """A record is longer than the reader's memory allows. More `host_memory` may help."""


def read_chunks(
    byte_range: ByteRange, syntax: Syntax, chunk_bytes: int = SMALL_CHUNK_BYTES, most_rows: int = sys.maxsize
) -> Generator[Chunk, None, None]:
    """Yield the whole records of `byte_range` in chunks of about `chunk_bytes`, with at most `most_rows` rows each."""
    text, size, record_bytes, is_last = np.empty(0, np.uint8), 0, 0, False
    counted = byte_range.start if byte_range.file.is_seekable else 0
    with byte_range.file.open(byte_range.start) as (stream, file):
        while byte_range.start < byte_range.stop and not is_last:
            if size > byte_range.longest:
                raise _too_long(byte_range, syntax.has_quotes and QUOTE in text[:SMALL_CHUNK_BYTES])
            wanted = min(chunk_bytes, byte_range.stop - byte_range.start + SMALL_CHUNK_BYTES)
            capacity = _capacity(size, wanted, record_bytes, byte_range.longest)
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
                rows, lines, end = count_records(text, size, syntax, most_rows, byte_range.stop - byte_range.start)
                if not end:
                    break
                position = min(byte_range.start + end, file.tell()) if byte_range.file.is_seekable else file.tell()
                chunk = Chunk(text, end, rows, lines, byte_range, position - counted)
                text, size, byte_range, counted = text[end:], size - end, chunk.rest, position
                record_bytes = end // lines
                yield chunk
    if size and byte_range.start < byte_range.stop:
        raise UnendingRecord(f"{byte_range.place()}: a quote is never closed")


def _capacity(kept: int, wanted: int, record_bytes: int, longest: int) -> int:
    """Return the next read buffer's size: about `wanted` bytes, and more than the `kept` bytes that are carried over.

    The buffer should end just after a record, of about `record_bytes`, since an unfinished record is searched twice.
    For a long record the buffer doubles, up to just over `longest`, the most bytes that a record may have.
    """
    aim = max(wanted // record_bytes, 1) * record_bytes + record_bytes // 32 if record_bytes else wanted
    return max(aim, min(2 * kept, longest + 1), kept + 1)


def read_first_rows(byte_range: ByteRange, syntax: Syntax) -> Generator[Chunk, None, None]:
    """Yield each row as a chunk. A blank line after `MOST_BLANK_BYTES` ends this, with an error if no row was found."""
    has_rows = False
    with contextlib.closing(read_chunks(byte_range, syntax, most_rows=1)) as chunks:
        for chunk in chunks:
            if chunk.rows:
                has_rows = True
                yield chunk
            elif chunk.byte_range.start - byte_range.start > MOST_BLANK_BYTES:
                if has_rows:
                    return
                raise InputError(f"{byte_range.file.path} has no row in its first {format_bytes(MOST_BLANK_BYTES)}")


def _too_long(byte_range: ByteRange, has_quote: bool) -> UnendingRecord:
    message = f"{byte_range.place()}: the record does not end within {format_bytes(byte_range.longest)}"
    message += "; look for a quote that is never closed" if has_quote else ""
    if byte_range.longest < MOST_RECORD_BYTES:
        return RecordTooLong(f"{message}; longer records need more host_memory")
    return UnendingRecord(message if has_quote else f"{message}, the limit")


class _Count(NamedTuple):
    start: int
    stop: int
    rows: int
    lines: int


class _Task(NamedTuple):
    """One of the byte ranges from `cut_evenly`, whose rows a worker is to count."""

    cut: ByteRange
    syntax: Syntax
    whole: ByteRange | None  # all rows of the file; None if a record is known to start where the cut does

    @property
    def is_inner(self) -> bool:
        return self.whole is not None and self.cut.start > self.whole.start


def cut_evenly(byte_range: ByteRange, size: int) -> list[ByteRange]:
    """Cut a seekable range into equal ones of at most `size` bytes. They may start mid-line, so `line` is wrong."""
    if not byte_range.file.is_seekable:
        return [byte_range]
    length = max(min(byte_range.file.size, byte_range.stop) - byte_range.start, 0)
    count = max(-(-length // max(size, 1)), 1)
    offsets = [byte_range.start + length * index // count for index in range(count + 1)]
    return [byte_range._replace(start=start, stop=stop) for start, stop in itertools.pairwise(offsets)]


def from_next_line(cut: ByteRange, whole: ByteRange) -> ByteRange:
    """Return `cut`, a slice of `whole`, with its start moved forward to the start of a line unless it is at one."""
    if cut.start == whole.start:
        return cut
    before = cut._replace(start=cut.start - 1, stop=cut.start, longest=min(cut.longest, cut.stop - cut.start + 1))
    return cut._replace(start=_count(before, LINES).stop)


def cut_records(
    files: Sequence[tuple[ByteRange, Syntax]], piece_bytes: int, spread: Spread
) -> list[list[tuple[ByteRange, int]]]:
    """Cut each file into ranges of whole records, of about `piece_bytes`. Return each range with its number of rows.

    `spread` counts the rows of equal byte ranges in parallel, guessing that a range's first line starts a record. If
    that line is inside a quoted field, the range is counted again from where the previous range's last record ends.
    """
    all_cuts = [cut_evenly(whole, piece_bytes) for whole, _ in files]
    tasks = [_Task(cut, syntax, whole) for (whole, syntax), cuts in zip(files, all_cuts, strict=True) for cut in cuts]
    counts = spread("counting rows", _try_count, tasks)
    again = [
        task._replace(cut=task.cut._replace(start=before[1]), whole=None)
        for task, (before, count) in zip(tasks[1:], itertools.pairwise(counts), strict=True)
        if task.is_inner and before is not None and (count is None or count[0] != before[1])
    ]
    if again:
        tasks, counts = tasks + again, counts + spread("counting rows again", _try_count, again)
    known = {
        (task.cut.file, count[0], task.cut.stop): _Count(*count)
        for task, count in zip(tasks, counts, strict=True)
        if count is not None
    }

    def join(rest: ByteRange, syntax: Syntax, cuts: list[ByteRange]) -> Iterator[tuple[ByteRange, int]]:
        for cut in cuts:
            records = rest._replace(stop=cut.stop)
            count = known.get((records.file, records.start, records.stop)) or _count(records, syntax)
            if count.rows:
                yield records, count.rows
            rest = rest._replace(start=count.stop, line=rest.line + count.lines)

    return [list(join(whole, syntax, cuts)) for (whole, syntax), cuts in zip(files, all_cuts, strict=True)]


def _try_count(task: _Task) -> list[int] | None:
    try:
        byte_range = task.cut if task.whole is None else from_next_line(task.cut, task.whole)
        return list(_count(byte_range, task.syntax))
    except UnendingRecord:
        return None


def _count(byte_range: ByteRange, syntax: Syntax) -> _Count:
    rows, rest = 0, byte_range
    for chunk in read_chunks(byte_range, syntax, _COUNTING_CHUNK_BYTES):
        rows, rest = rows + chunk.rows, chunk.rest
    return _Count(byte_range.start, rest.start, rows, rest.line - byte_range.line)
