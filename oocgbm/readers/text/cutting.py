"""Cuts a plain text file by bytes, at the starts of records.

Each stretch is counted on the guess that its first line starts a record. That fails where a quoted field has a line
break there, which shows when the stretch before ends elsewhere; it is then counted again from that end.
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
    start: int
    stop: int
    rows: int
    lines: int


class _Order(NamedTuple):
    stretch: ByteRange
    syntax: Syntax
    whole: ByteRange | None  # None if a record is known to start with the stretch

    @property
    def is_inner(self) -> bool:
        return self.whole is not None and self.stretch.start > self.whole.start


def cut_evenly(span: ByteRange, size: int) -> list[ByteRange]:
    """Stretches that start anywhere in a line, on a line of unknown number."""
    if not span.file.is_seekable:
        return [span]
    length = max(min(span.file.size, span.stop) - span.start, 0)
    count = max(-(-length // max(size, 1)), 1)
    cuts = [span.start + length * index // count for index in range(count + 1)]
    return [span._replace(start=start, stop=stop) for start, stop in itertools.pairwise(cuts)]


def from_next_line(stretch: ByteRange, whole: ByteRange, longest: int) -> ByteRange:
    """The stretch without the rest of a line that began before it."""
    if stretch.start == whole.start:
        return stretch
    before = stretch._replace(start=stretch.start - 1, stop=stretch.start)
    return stretch._replace(start=_count(before, LINES, min(longest, stretch.stop - before.start)).stop)


def cut_records(
    files: Sequence[tuple[ByteRange, Syntax]], piece_bytes: int, longest: int, spread: Spread
) -> list[list[tuple[ByteRange, int]]]:
    """For each file, spans of whole records with their counts of rows. All files are counted side by side."""
    stretches = [cut_evenly(whole, piece_bytes) for whole, _ in files]
    orders = [
        _Order(stretch, syntax, whole) for (whole, syntax), own in zip(files, stretches, strict=True) for stretch in own
    ]
    count_one = functools.partial(_try_count, longest)
    counts = spread("counting rows", count_one, orders)
    again = [
        order._replace(stretch=order.stretch._replace(start=before[1]), whole=None)
        for order, (before, count) in zip(orders[1:], itertools.pairwise(counts), strict=True)
        if order.is_inner and before is not None and (count is None or count[0] != before[1])
    ]
    if again:
        orders, counts = orders + again, counts + spread("counting rows again", count_one, again)
    known = {
        (order.stretch.file, count[0], order.stretch.stop): _Count(*count)
        for order, count in zip(orders, counts, strict=True)
        if count is not None
    }

    def join(span: ByteRange, syntax: Syntax, own: list[ByteRange]) -> Iterator[tuple[ByteRange, int]]:
        for stretch in own:
            span = span._replace(stop=stretch.stop)
            count = known.get((span.file, span.start, span.stop)) or _count(span, syntax, longest)
            if count.rows:
                yield span, count.rows
            span = span._replace(start=count.stop, line=span.line + count.lines)

    return [list(join(whole, syntax, own)) for (whole, syntax), own in zip(files, stretches, strict=True)]


def _try_count(longest: int, order: _Order) -> list[int] | None:
    try:
        span = order.stretch if order.whole is None else from_next_line(order.stretch, order.whole, longest)
        return list(_count(span, order.syntax, longest))
    except UnendingRecord:
        return None


def _count(span: ByteRange, syntax: Syntax, longest: int) -> _Count:
    rows, rest = 0, span
    for chunk in read_chunks(span, syntax, longest, _CHUNK_BYTES):
        rows, rest = rows + chunk.rows, chunk.rest
    return _Count(span.start, rest.start, rows, rest.line - span.line)
