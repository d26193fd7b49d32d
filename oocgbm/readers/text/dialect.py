"""Opens a delimited file: its delimiter, its width, its column names and where its rows start."""

import contextlib
import dataclasses
import re
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm.params.kinds import NO_LABEL
from oocgbm.readers.precedent import Precedent
from oocgbm.readers.source import ColumnKind, Schema, UnclearHeader
from oocgbm.readers.text.chunks import SMALL_CHUNK_BYTES, ByteRange, read_chunks
from oocgbm.readers.text.header import Record, Top, find_delimiter, read_head, skip_title, usual_width
from oocgbm.readers.text.limits import TooManyColumns, check_room, most_record_bytes
from oocgbm.readers.text.records import LINES, Syntax
from oocgbm.readers.values.strings import rough_kinds

_DELIMITER_NAMES = {",": "commas", "\t": "tabs", ";": "semicolons", " ": "spaces"}
_EXCEL_HINT = re.compile(rb'"?sep=([\t;|, ])"?[\r\n]')
_ROW_WITH_NUMBER = re.compile(rb'-?\d+(?:\.\d+)?([\t;|,])[^ "\r\n]*[\r\n]')
_COMMA_NUMBER, _ONE_FIELD = re.compile(r"[-+]?\d+(?:[.\s']\d{3})*,\d+(?:[eE][-+]?\d+)?"), re.compile(r"[^,;|\t]*")
_JUDGED_LINES = 40


class Layout(NamedTuple):
    schema: Schema
    syntax: Syntax
    header: ByteRange | None
    rows: ByteRange
    title_lines: int = 0
    header_text: bytes = b""  # kept only for the first shard, to know the others by
    header_lines: int = 0

    @property
    def delimiter(self) -> int:
        return self.syntax.delimiter


def name_delimiter(delimiter: int) -> str:
    return _DELIMITER_NAMES.get(chr(delimiter), repr(chr(delimiter)))


def skip_lines(span: ByteRange, lines: int, longest: int) -> ByteRange:
    stop_line = span.line + lines
    if lines:
        with contextlib.closing(read_chunks(span, LINES, longest, most_rows=1)) as chunks:
            for chunk in chunks:
                if (span := chunk.rest).line == stop_line:
                    break
    return span


def find_layout(
    span: ByteRange, params: Params, header: bool | None, memory: int, earlier: Layout | None, precedent: Precedent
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
    if earlier is not None and (same := _same_as(earlier, span, start)):
        return same
    delimiter = None if params.delimiter is None else ord(params.delimiter)
    if hint := _EXCEL_HINT.match(start):
        span, delimiter = skip_lines(span, 1, longest), delimiter or ord(hint[1])
    if earlier is not None and earlier.header is not None and (same := _like(earlier, span, longest)):
        return same
    if delimiter is None and _is_column_with_decimal_commas(start, params, precedent):
        usual = precedent.options.delimiter
        delimiter = ord(";" if usual in (None, ",", " ") else usual)
    delimiter = delimiter or find_delimiter(span, start, longest, precedent.options.delimiter)
    if not (records := read_head(span, delimiter, longest)):
        return None
    widest = max(records, key=lambda record: record.width)
    try:
        check_room(widest.place, widest.width, memory)
    except TooManyColumns as error:
        if len(records) > 1 and records[-1].width > 0:
            share = (rough_kinds(records[-1].judged_fields()) == ColumnKind.TEXT).mean()
            # The label and the id are among the few fields that are judged.
            error.texts = int(error.width * min(share * 1.05, 1))
        raise
    top = (
        Top(records, params.missing_values) if params.skip_lines else skip_title(records, header, params.missing_values)
    )
    first, width = top.records[0], usual_width(top.records)
    if first.width < 0:
        raise InputError(f"{first.place}: there is text after a closing quote; check delimiter= and skip_lines=")
    has_row_names = header is not False and top.is_above_row_names
    if header is not False and top.has_words and first.width != width and not has_row_names:
        advice = "if a column lacks its name, add one; " * (width == first.width + 1)
        advice += "if it is one column, set decimal=comma; " * ((first.width, width, delimiter) == (1, 2, ord(",")))
        raise InputError(
            f"{first.place}: the number of fields is {first.width}, but {width} on the lines below, split at "
            f"{name_delimiter(delimiter)}; {advice}if it is a title, set skip_lines={first.line}"
        )
    title_lines = first.line - span.line if first is not records[0] else 0
    origin = str(span.file.path)
    if not (has_row_names or (_is_header(top, earlier, precedent) if header is None else header)):
        return Layout(Schema(origin, first.width, None), first.syntax, None, first.chunk.span, title_lines)
    schema = Schema.named(origin, read_names(first, first.width + has_row_names))
    may_be_row = top.has_name_as_value or (precedent.count_values(top.words) > 0 and not top.has_names_above_values)
    layout = _below(first, schema, skips_repeats=not may_be_row)._replace(title_lines=title_lines)
    return layout._replace(header_text=first.text, header_lines=first.chunk.lines) if earlier is None else layout


def read_names(header: Record, width: int = 0) -> list[str]:
    """If the table is wider than its header, the first column has an empty name."""
    names = pc.utf8_trim_whitespace(header.fields(np.arange(header.width))).to_pylist()
    # As NumPy's savetxt writes a header.
    if header.start.startswith(b"# "):
        names[0] = names[0].removeprefix("# ")
    return ["", *names] if width > header.width else names


def _below(header: Record, schema: Schema, *, skips_repeats: bool) -> Layout:
    syntax = header.syntax.without_header(header.text.splitlines()[-1]) if skips_repeats else header.syntax
    return Layout(schema, syntax, header.chunk.span, header.chunk.rest)


def _same_as(earlier: Layout, span: ByteRange, start: bytes) -> Layout | None:
    """Most shards start with the very bytes of the first one's header, or like it with a row of numbers."""
    if earlier.header is None:
        line, delimiter = _ROW_WITH_NUMBER.match(start), bytes([earlier.delimiter])
        if not line or line[1] != delimiter or line[0].count(delimiter) != earlier.schema.width - 1:
            return None
        if any(other in line[0] for other in b"\t;|" if other != earlier.delimiter):
            return None
        header, rows = None, span
    else:
        text = earlier.header_text
        start = start if len(text) <= len(start) else span.file.read(span.start, len(text))
        if not (text.endswith(b"\n") and start.startswith(text)):
            return None
        header, rows = span, span._replace(start=span.start + len(text), line=span.line + earlier.header_lines)
    return Layout(dataclasses.replace(earlier.schema, origin=str(span.file.path)), earlier.syntax, header, rows)


def _like(earlier: Layout, span: ByteRange, longest: int) -> Layout | None:
    """A shard that has the names of the first needs no closer look."""
    assert earlier.schema.names is not None
    with contextlib.suppress(InputError):
        for first in read_head(span, earlier.delimiter, longest, most_records=1):
            if first.width == earlier.schema.width:
                schema = Schema.named(str(span.file.path), read_names(first))
                if schema.names == earlier.schema.names:
                    schema = dataclasses.replace(schema, names=earlier.schema.names)
                elif set(schema.names or ()) != set(earlier.schema.names):
                    return None
                return _below(first, schema, skips_repeats=earlier.syntax.header_size > 0)
    return None


def _is_column_with_decimal_commas(start: bytes, params: Params, precedent: Precedent) -> bool:
    """Whether 1,25 is one number. Where a table of one column is of no use, only a header can say that it is."""
    usual = precedent.options
    if (params.decimal or (usual.decimal if usual.delimiter != "," else None)) != ",":
        return False
    # The last line may be cut short.
    lines = start.splitlines()[: -1 if len(start) == SMALL_CHUNK_BYTES else None][:_JUDGED_LINES]
    first, *others = [line.strip().decode(errors="replace") for line in lines if line.strip()] or [""]
    if not any(map(_COMMA_NUMBER.fullmatch, [first, *others])):
        return False
    if not all(_COMMA_NUMBER.fullmatch(line) or _ONE_FIELD.fullmatch(line) for line in others):
        return False
    if not _COMMA_NUMBER.fullmatch(first):
        return bool(_ONE_FIELD.fullmatch(first))
    is_one_feature = precedent.is_for_predicting and precedent.features == 1 and not params.id_column
    return is_one_feature or (precedent.features in (None, 1) and expects_no_label(params))


def expects_no_label(params: Params) -> bool:
    return params.label_column == NO_LABEL or params.append == "columns"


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
    if is_header and not has_names and precedent.categories:
        # Words above values are names, unless those values are categories themselves.
        values = [value for value in top.values_below_words if value]
        if len(top.records) == 1:
            raise top.unclear("it is the only line, and may hold new categories")
        if 2 * precedent.count_values(values) >= len(values):
            if precedent.options.header is False:
                return False
            raise top.unclear("it has none of the features' names, and may hold new categories")
    return is_header
