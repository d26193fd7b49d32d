"""Opens a delimited file: its delimiter, its width, its column names and where its rows start."""

import contextlib
import dataclasses
import re
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from oocgbm.errors import InputError
from oocgbm.ingest.precedent import Precedent
from oocgbm.ingest.source import Schema, UnclearHeader
from oocgbm.ingest.text.chunks import Span, read_chunks
from oocgbm.ingest.text.head import Record, find_delimiter, read_head, usual_width
from oocgbm.ingest.text.header import Top, skip_title
from oocgbm.ingest.text.limits import check_room, most_record_bytes
from oocgbm.ingest.text.records import LINES
from oocgbm.params import Params

_DELIMITER_NAMES = {",": "commas", "\t": "tabs", ";": "semicolons", " ": "spaces"}
_EXCEL_HINT = re.compile(rb'"?sep=([\t;|, ])"?[\r\n]')


class Layout(NamedTuple):
    schema: Schema
    delimiter: int
    header: Span | None
    rows: Span
    title_lines: int


def name_delimiter(delimiter: int) -> str:
    return _DELIMITER_NAMES.get(chr(delimiter), repr(chr(delimiter)))


def skip_lines(span: Span, lines: int, longest: int) -> Span:
    stop_line = span.line + lines
    if lines:
        with contextlib.closing(read_chunks(span, LINES, longest, most_rows=1)) as chunks:
            for chunk in chunks:
                if (span := chunk.rest).line == stop_line:
                    break
    return span


def find_layout(
    span: Span, params: Params, header: bool | None, memory: int, earlier: Layout | None, precedent: Precedent
) -> Layout | None:
    """None for a file with no records. `earlier` is the table's first shard."""
    longest = most_record_bytes(memory // 2)
    if (lines := precedent.options.skip_lines) and "skip_lines" not in params.given:
        # This file may have no title, and must then lose no rows.
        with contextlib.suppress(InputError):
            below, given = skip_lines(span, lines, longest), params.updated({"skip_lines": lines})
            layout = find_layout(below, given, header, memory, earlier, precedent)
            if layout is not None and precedent.is_named_by(layout.schema.names or ()):
                return layout._replace(title_lines=lines)
    start = span.read_start()
    delimiter = None if params.delimiter is None else ord(params.delimiter)
    if hint := _EXCEL_HINT.match(start):
        span, delimiter = skip_lines(span, 1, longest), delimiter or ord(hint[1])
    if earlier is not None and earlier.header is not None and (same := _like(earlier, span, longest)):
        return same
    delimiter = delimiter or find_delimiter(span, start, longest, precedent.options.delimiter)
    if not (records := read_head(span, delimiter, longest)):
        return None
    for record in records:
        check_room(record.place, record.width, memory)
    top = (
        Top(records, params.missing_values) if params.skip_lines else skip_title(records, header, params.missing_values)
    )
    first = top.records[0]
    if first.width < 0:
        raise InputError(f"{first.place}: there is text after a closing quote; check delimiter= and skip_lines=")
    if header is not False and top.has_words and first.width != (width := usual_width(top.records)):
        nameless = "if a column, such as R's row names, lacks its name, add one; " * (width == first.width + 1)
        raise InputError(
            f"{first.place}: the number of fields is {first.width}, but {width} on the lines below, split at "
            f"{name_delimiter(delimiter)}; {nameless}if it is a title, set skip_lines={first.line}"
        )
    title_lines = first.line - span.line if first is not records[0] else 0
    origin = str(span.file.path)
    if not (_is_header(top, earlier, precedent) if header is None else header):
        return Layout(Schema(origin, first.width, None), delimiter, None, first.chunk.span, title_lines)
    return Layout(Schema.named(origin, read_names(first)), delimiter, first.chunk.span, first.chunk.rest, title_lines)


def read_names(header: Record) -> list[str]:
    names = pc.utf8_trim_whitespace(header.fields(np.arange(header.width))).to_pylist()
    # As NumPy's savetxt writes a header.
    if header.start.startswith(b"# "):
        names[0] = names[0].removeprefix("# ")
    return names


def _like(earlier: Layout, span: Span, longest: int) -> Layout | None:
    """Most shards start with the header of the first, and need no closer look."""
    assert earlier.schema.names is not None
    with contextlib.suppress(InputError):
        for first in read_head(span, earlier.delimiter, longest, most_records=1):
            if first.width == earlier.schema.width:
                schema = Schema.named(str(span.file.path), read_names(first))
                if schema.names == earlier.schema.names:
                    schema = dataclasses.replace(schema, names=earlier.schema.names)
                elif set(schema.names or ()) != set(earlier.schema.names):
                    return None
                return Layout(schema, earlier.delimiter, first.chunk.span, first.chunk.rest, 0)
    return None


def _is_header(top: Top, earlier: Layout | None, precedent: Precedent) -> bool:
    if earlier is None:
        return _is_first_header(top, precedent)
    if earlier.header is None:
        return top.has_names_above_values
    try:
        return top.is_header()
    except UnclearHeader:
        return True


def _is_first_header(top: Top, precedent: Precedent) -> bool:
    """A few rows may say little, but the names of a model's features, or else of its categories, are proof."""
    if not precedent.names:
        return top.is_header()
    fields = read_names(top.records[0])
    if precedent.is_named_by(fields):
        return True
    has_names = precedent.count_names(fields) > 0
    if not has_names and 2 * precedent.count_values(top.words) > len(top.words):
        return False
    try:
        is_header = top.is_header()
    except UnclearHeader:
        if has_names or precedent.options.header is False:
            return has_names
        raise
    if is_header and not has_names and len(top.records) == 1 and precedent.categories:
        raise top.unclear("it is the only line, and may hold new categories")
    return is_header
