"""Cuts a plain text file by bytes, at the starts of records, so that workers can read it side by side.

The rows of each cut are counted on the guess that its first line starts a record. The guess fails if that line is
inside a quoted field. The cut before then ends elsewhere, and the rows are counted again from that end.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from oocgbm.readers.source import Spread
from oocgbm.readers.text.chunks import ByteRange, UnendingRecord, read_chunks
from oocgbm.readers.text.records import LINES, Syntax

_CHUNK_BYTES = 1 << 20


class _Count(NamedTuple):
    """The bytes, rows and lines of the whole records that start in one cut."""

    start: int
    stop: int
    rows: int
    lines: int


class _Task(NamedTuple):
    """A cut whose rows a worker is to count."""

    cut: ByteRange
    syntax: Syntax
    whole: ByteRange | None  # all rows of the file; None if a record is known to start where the cut does

    @property
    def is_inner(self) -> bool:
        return self.whole is not None and self.cut.start > self.whole.start


def cut_evenly(byte_range: ByteRange, size: int) -> list[ByteRange]:
    """Cut a range into equal ones of at most `size` bytes. They may start within a line, whose number is unknown."""
    if not byte_range.file.is_seekable:
        return [byte_range]
    length = max(min(byte_range.file.size, byte_range.stop) - byte_range.start, 0)
    count = max(-(-length // max(size, 1)), 1)
    offsets = [byte_range.start + length * index // count for index in range(count + 1)]
    return [byte_range._replace(start=start, stop=stop) for start, stop in itertools.pairwise(offsets)]


def from_next_line(cut: ByteRange, whole: ByteRange, longest: int) -> ByteRange:
    """Return the cut without the rest of a line that began before it."""
    if cut.start == whole.start:
        return cut
    before = cut._replace(start=cut.start - 1, stop=cut.start)
    return cut._replace(start=_count(before, LINES, min(longest, cut.stop - before.start)).stop)


def cut_records(
    files: Sequence[tuple[ByteRange, Syntax]], piece_bytes: int, longest: int, spread: Spread
) -> list[list[tuple[ByteRange, int]]]:
    """Return for each file its ranges of whole records, each with its rows. All files are counted side by side."""
    all_cuts = [cut_evenly(whole, piece_bytes) for whole, _ in files]
    tasks = [_Task(cut, syntax, whole) for (whole, syntax), cuts in zip(files, all_cuts, strict=True) for cut in cuts]
    count_one = functools.partial(_try_count, longest)
    counts = spread("counting rows", count_one, tasks)
    again = [
        task._replace(cut=task.cut._replace(start=before[1]), whole=None)
        for task, (before, count) in zip(tasks[1:], itertools.pairwise(counts), strict=True)
        if task.is_inner and before is not None and (count is None or count[0] != before[1])
    ]
    if again:
        tasks, counts = tasks + again, counts + spread("counting rows again", count_one, again)
    known = {
        (task.cut.file, count[0], task.cut.stop): _Count(*count)
        for task, count in zip(tasks, counts, strict=True)
        if count is not None
    }

    def join(byte_range: ByteRange, syntax: Syntax, cuts: list[ByteRange]) -> Iterator[tuple[ByteRange, int]]:
        for cut in cuts:
            byte_range = byte_range._replace(stop=cut.stop)
            count = known.get((byte_range.file, byte_range.start, byte_range.stop)) or _count(
                byte_range, syntax, longest
            )
            if count.rows:
                yield byte_range, count.rows
            byte_range = byte_range._replace(start=count.stop, line=byte_range.line + count.lines)

    return [list(join(whole, syntax, cuts)) for (whole, syntax), cuts in zip(files, all_cuts, strict=True)]


def _try_count(longest: int, task: _Task) -> list[int] | None:
    try:
        byte_range = task.cut if task.whole is None else from_next_line(task.cut, task.whole, longest)
        return list(_count(byte_range, task.syntax, longest))
    except UnendingRecord:
        return None


def _count(byte_range: ByteRange, syntax: Syntax, longest: int) -> _Count:
    rows, rest = 0, byte_range
    for chunk in read_chunks(byte_range, syntax, longest, _CHUNK_BYTES):
        rows, rest = rows + chunk.rows, chunk.rest
    return _Count(byte_range.start, rest.start, rows, rest.line - byte_range.line)
