"""Finds the dialect of a delimited file: its delimiter, its width, its column names and where its rows start."""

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
from oocgbm.readers.text.limits import TooManyColumns, check_room
from oocgbm.readers.text.records import LINES, Syntax
from oocgbm.readers.values.strings import rough_kinds

_DELIMITER_NAMES = {",": "commas", "\t": "tabs", ";": "semicolons", " ": "spaces"}
_EXCEL_HINT = re.compile(rb'"?sep=([\t;|, ])"?[\r\n]')
_ROW_WITH_NUMBER = re.compile(rb'-?\d+(?:\.\d+)?([\t;|,])[^ "\r\n]*[\r\n]')
_COMMA_NUMBER, _ONE_FIELD = re.compile(r"[-+]?\d+(?:[.\s']\d{3})*,\d+(?:[eE][-+]?\d+)?"), re.compile(r"[^,;|\t]*")
_JUDGED_LINES = 40


class Dialect(NamedTuple):
    """The layout of one delimited file: its columns, its delimiter, and where its header and its rows start."""

    schema: Schema
    syntax: Syntax
    header: ByteRange | None  # starts at the line of column names, if there is one
    rows: ByteRange
    title_lines: int = 0
    header_text: bytes = b""  # kept only for the first shard, to recognise the same header in the others
    header_lines: int = 0

    @property
    def delimiter(self) -> int:
        return self.syntax.delimiter


def name_delimiter(delimiter: int) -> str:
    return _DELIMITER_NAMES.get(chr(delimiter), repr(chr(delimiter)))


def skip_lines(byte_range: ByteRange, lines: int) -> ByteRange:
    stop_line = byte_range.line + lines
    if lines:
        with contextlib.closing(read_chunks(byte_range, LINES, most_rows=1)) as chunks:
            for chunk in chunks:
                if (byte_range := chunk.rest).line == stop_line:
                    break
    return byte_range


def find_dialect(
    byte_range: ByteRange,
    params: Params,
    header: bool | None,
    memory: int,
    earlier: Dialect | None,
    precedent: Precedent,
) -> Dialect | None:
    """Detect a file's delimiter, title and header, and return them as a `Dialect`, or None if it has no records.

    `header` None means detect it. `memory` limits the width. `earlier` is the first shard's dialect, for later shards.
    """
    if (lines := precedent.options.skip_lines) and "skip_lines" not in params.given:
        # The precedent's file had a title. This one may have none, and must then lose no rows.
        with contextlib.suppress(InputError):
            below, given = skip_lines(byte_range, lines), params.updated({"skip_lines": lines})
            dialect = find_dialect(below, given, header, memory, earlier, precedent)
            if dialect is not None and precedent.is_named_by(dialect.schema.names or ()):
                return dialect._replace(title_lines=lines)
    start = byte_range.read_start()
    if earlier is not None and (same := _same_as(earlier, byte_range, start)):
        return same
    delimiter = None if params.delimiter is None else ord(params.delimiter)
    if hint := _EXCEL_HINT.match(start):
        byte_range, delimiter = skip_lines(byte_range, 1), delimiter or ord(hint[1])
    if earlier is not None and earlier.header is not None and (same := _with_same_names(earlier, byte_range)):
        return same
    if delimiter is None and _is_column_with_decimal_commas(start, params, precedent):
        usual = precedent.options.delimiter
        delimiter = ord(";" if usual in (None, ",", " ") else usual)
    delimiter = delimiter or find_delimiter(byte_range, start, precedent.options.delimiter)
    if not (records := read_head(byte_range, delimiter)):
        return None
    widest = max(records, key=lambda record: record.width)
    try:
        check_room(widest.place, widest.width, memory)
    except TooManyColumns as error:
        if len(records) > 1 and records[-1].width > 0:
            share = (rough_kinds(records[-1].judged_fields()) == ColumnKind.TEXT).mean()
            # Allow for more text: only a few fields are judged, and the label and the id are among them.
            error.texts = int(error.width * min(share * 1.05, 1))
        raise
    missing = params.missing_values
    top = Top(records, missing) if params.skip_lines else skip_title(records, header, missing)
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
    title_lines = first.line - byte_range.line if first is not records[0] else 0
    origin = str(byte_range.file.path)
    if not (has_row_names or (_is_header(top, earlier, precedent) if header is None else header)):
        return Dialect(Schema(origin, first.width, None), first.syntax, None, first.chunk.byte_range, title_lines)
    schema = Schema.named(origin, read_names(first, first.width + has_row_names))
    may_be_row = top.has_name_as_value or (precedent.count_values(top.words) > 0 and not top.has_names_above_values)
    dialect = _below(first, schema, skips_repeats=not may_be_row)._replace(title_lines=title_lines)
    return dialect._replace(header_text=first.text, header_lines=first.chunk.lines) if earlier is None else dialect


def read_names(header: Record, width: int = 0) -> list[str]:
    """Return the column names in `header`. If the rows' `width` is greater, "" is put first, for R's row names."""
    names = pc.utf8_trim_whitespace(header.fields(np.arange(header.width))).to_pylist()
    # NumPy's savetxt writes a header as a comment.
    if header.start.startswith(b"# "):
        names[0] = names[0].removeprefix("# ")
    return ["", *names] if width > header.width else names


def _below(header: Record, schema: Schema, *, skips_repeats: bool) -> Dialect:
    syntax = header.syntax.without_header(header.text.splitlines()[-1]) if skips_repeats else header.syntax
    return Dialect(schema, syntax, header.chunk.byte_range, header.chunk.rest)


def _same_as(earlier: Dialect, byte_range: ByteRange, start: bytes) -> Dialect | None:
    """Return the first shard's dialect, `earlier`, adapted to the file of `byte_range`, or None if it does not fit.

    It fits if the file's `start` is the same header or, with no header, an equally wide row that begins with a number.
    """
    if earlier.header is None:
        line, delimiter = _ROW_WITH_NUMBER.match(start), bytes([earlier.delimiter])
        if not line or line[1] != delimiter or line[0].count(delimiter) != earlier.schema.width - 1:
            return None
        if any(other in line[0] for other in b"\t;|" if other != earlier.delimiter):
            return None
        header, rows = None, byte_range
    else:
        text = earlier.header_text
        start = start if len(text) <= len(start) else byte_range.file.read(byte_range.start, len(text))
        if not (text.endswith(b"\n") and start.startswith(text)):
            return None
        header = byte_range
        rows = header._replace(start=header.start + len(text), line=header.line + earlier.header_lines)
    return Dialect(dataclasses.replace(earlier.schema, origin=str(byte_range.file.path)), earlier.syntax, header, rows)


def _with_same_names(earlier: Dialect, byte_range: ByteRange) -> Dialect | None:
    """Return the file's dialect if its first record has the column names of `earlier`, in any order, or else None."""
    assert earlier.schema.names is not None
    with contextlib.suppress(InputError):
        for first in read_head(byte_range, earlier.delimiter, most_records=1):
            if first.width == earlier.schema.width:
                schema = Schema.named(str(byte_range.file.path), read_names(first))
                if schema.names == earlier.schema.names:
                    schema = dataclasses.replace(schema, names=earlier.schema.names)
                elif set(schema.names or ()) != set(earlier.schema.names):
                    return None
                return _below(first, schema, skips_repeats=earlier.syntax.header_size > 0)
    return None


def _is_column_with_decimal_commas(start: bytes, params: Params, precedent: Precedent) -> bool:
    """Return whether the file that begins with `start` has one column, so that 1,25 is one number and not two fields.

    The decimal comma must be given or recorded. With no header, the file must be a model's only feature or unlabelled.
    """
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


def _is_header(top: Top, earlier: Dialect | None, precedent: Precedent) -> bool:
    if earlier is None:
        return _is_first_header(top, precedent)
    if earlier.header is None:
        return top.has_names_above_values
    try:
        return top.is_header()
    except UnclearHeader:
        return True


def _is_first_header(top: Top, precedent: Precedent) -> bool:
    """Return whether the first shard starts with a header. Known feature names suggest so, and known categories not."""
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
