"""Cuts a plain text file by bytes, at the starts of records.

Each stretch is counted on the guess that its first line starts a record. That fails where a quoted field has a line
break there, which shows when the stretch before ends elsewhere; it is then counted again from that end.
"""

import functools
import itertools
from typing import NamedTuple

from oocgbm.ingest.source import Spread
from oocgbm.ingest.text.chunks import Span, UnendingRecord, read_chunks
from oocgbm.ingest.text.records import LINES, Syntax

_CHUNK_BYTES = 1 << 20


class _Count(NamedTuple):
    start: int
    stop: int
    rows: int
    lines: int


def cut_evenly(span: Span, size: int) -> list[Span]:
    """Stretches that start anywhere in a line, on a line of unknown number."""
    if not span.file.is_seekable:
        return [span]
    length = max(span.file.size - span.start, 0)
    count = max(-(-length // max(size, 1)), 1)
    cuts = [span.start + length * index // count for index in range(count + 1)]
    return [span._replace(start=start, stop=stop) for start, stop in itertools.pairwise(cuts)]


def from_next_line(stretch: Span, whole: Span, longest: int) -> Span:
    """The stretch without the rest of a line that began before it."""
    if stretch.start == whole.start:
        return stretch
    before = stretch._replace(start=stretch.start - 1, stop=stretch.start)
    return stretch._replace(start=_count(before, LINES, min(longest, stretch.stop - before.start)).stop)


def cut_records(whole: Span, syntax: Syntax, piece_bytes: int, longest: int, spread: Spread) -> list[tuple[Span, int]]:
    """Spans of whole records, each with its count of rows."""
    stretches = cut_evenly(whole, piece_bytes)
    counts = spread("counting rows", functools.partial(_try_count, syntax, longest, whole), stretches)
    again = {
        index: stretches[index]._replace(start=before[1])
        for index, (before, count) in enumerate(itertools.pairwise(counts), 1)
        if before is not None and (count is None or count[0] != before[1])
    }
    if again:
        recounts = spread(
            "counting rows again", functools.partial(_try_count, syntax, longest, None), [*again.values()]
        )
    else:
        recounts = []
    known = {
        (index, count[0]): count for index, count in [*enumerate(counts), *zip(again, recounts, strict=True)] if count
    }

    pieces, span = [], whole
    for index, stretch in enumerate(stretches):
        span = span._replace(stop=stretch.stop)
        count = _Count(*known[index, span.start]) if (index, span.start) in known else _count(span, syntax, longest)
        if count.rows:
            pieces.append((span, count.rows))
        span = span._replace(start=count.stop, line=span.line + count.lines)
    return pieces


def _try_count(syntax: Syntax, longest: int, whole: Span | None, stretch: Span) -> list[int] | None:
    """With `whole`, from the next line."""
    try:
        return list(_count(stretch if whole is None else from_next_line(stretch, whole, longest), syntax, longest))
    except UnendingRecord:
        return None


def _count(span: Span, syntax: Syntax, longest: int) -> _Count:
    rows, rest = 0, span
    for chunk in read_chunks(span, syntax, longest, _CHUNK_BYTES):
        rows, rest = rows + chunk.rows, chunk.rest
    return _Count(span.start, rest.start, rows, rest.line - span.line)
