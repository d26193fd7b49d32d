"""Splits a chunk of delimited text into fields. The time depends on the bytes, not on the number of columns.

Plain numbers, such as -1.5e3, are parsed on the way. `gather` puts other fields into one Arrow array, for slower code.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from oocgbm.readers.text.chunks import ByteRange, Chunk
from oocgbm.readers.text.decimals import read_decimal
from oocgbm.readers.text.intrinsics import byte_at, signed, text_loop, text_step
from oocgbm.readers.text.records import (
    QUOTE,
    SPACE,
    Syntax,
    after_line_end,
    find,
    find_closing_quote,
    is_line_end,
    is_padding,
    skip_blank_lines,
    skip_padding,
)

NO_POINT = -1
_MOST_CONTINUATION_BYTES = 3  # of a character in UTF-8


class Fields(NamedTuple):
    """The fields of a chunk's rows.

    A *cell* is a flat index into `values`. *Bounds* are the start and stop of a field in the chunk. A field is *loose*
    if a number is wanted from it, but it is not a plain one.
    """

    values: np.ndarray  # float64 [rows, columns]; NaN for fields that are empty, absent or loose
    loose: np.ndarray  # int32 [n, 3]: the cell and the bounds of each loose field
    bounds: np.ndarray  # int32 [rows, slots, 2]: the fields that were asked for as text
    lines: np.ndarray  # where each row starts
    widths: np.ndarray  # each row's count of fields, or -1 - i if field i has text after a closing quote
    is_multiline: np.ndarray


def split_fields(
    chunk: Chunk, syntax: Syntax, point: int, targets: np.ndarray, slots: np.ndarray, columns: int
) -> Fields:
    """Split a chunk's rows into fields. In the fields that are read, "" is changed to " in the chunk's own text.

    Field i's number goes to `Fields.values[:, targets[i]]`, and its offsets to `Fields.bounds[:, slots[i]]`; -1 means
    nowhere. `values` is `columns` wide, and `point` is the byte of the decimal mark.
    """
    rows = chunk.rows
    values, loose = np.empty((rows, columns)), np.empty((min(rows * columns, chunk.size), 3), np.int32)
    bounds = np.zeros((rows, int(slots.max(initial=-1)) + 1, 2), np.int32)
    lines, widths, is_multiline = np.empty(rows, np.int64), np.empty(rows, np.int64), np.empty(rows, bool)
    count = _split(
        chunk.text, chunk.size, syntax, point, targets, slots, values, loose, bounds, lines, widths, is_multiline
    )
    return Fields(values, loose[:count], bounds, lines + chunk.byte_range.line, widths, is_multiline)


@text_loop
def _split(
    text: np.ndarray,
    size: int,
    syntax: Syntax,
    point: int,
    targets: np.ndarray,
    slots: np.ndarray,
    values: np.ndarray,
    loose: np.ndarray,
    bounds: np.ndarray,
    lines: np.ndarray,
    widths: np.ndarray,
    is_multiline: np.ndarray,
) -> int:
    delimiter, width = syntax.delimiter, len(targets)
    at = line = count = signed(0)
    for row in range(len(lines)):
        at, line = skip_blank_lines(text, at, line, syntax)
        lines[row] = line
        column, fault = 0, -1
        while True:
            target = targets[np.uint64(column)] if column < width else -1
            slot = slots[np.uint64(column)] if column < width else -1
            column += 1
            is_quoted = False
            if byte_at(text, at) <= QUOTE:
                at = skip_padding(text, at, delimiter)
                if delimiter == SPACE and column > 1 and is_line_end(byte_at(text, at)):
                    column -= 1
                    break
                is_quoted = byte_at(text, at) == QUOTE
                at += is_quoted
            start, value, number_stop = at, np.nan, at
            if target >= 0:
                value, number_stop = read_decimal(text, at, point)
                if value == value and slot < 0 and not is_quoted and byte_at(text, number_stop) == delimiter:
                    values[row, np.uint64(target)] = value
                    at = number_stop + 1
                    continue

            if is_quoted:
                stop, inner_lines = find_closing_quote(text, at, size)
                line += inner_lines
                at = stop + 1
            end = find(text, at, delimiter) if delimiter != SPACE else at
            while delimiter == SPACE and not (is_padding(byte_at(text, end), SPACE) or is_line_end(byte_at(text, end))):
                end += 1
            last = end
            while last > at and is_padding(byte_at(text, last - 1), delimiter):
                last -= 1
            if not is_quoted:
                stop = last
            elif last > at and fault < 0:
                fault = column - 1
            is_loose = target >= 0 and start < stop and (value != value or number_stop != stop)
            if is_quoted and (is_loose or slot >= 0):
                stop = _undouble_quotes(text, start, stop)

            if target >= 0:
                values[row, target] = np.nan if is_loose else value
            if is_loose:
                loose[count, 0], loose[count, 1], loose[count, 2] = row * values.shape[1] + target, start, stop
                count += 1
            if slot >= 0:
                bounds[row, slot, 0], bounds[row, slot, 1] = start, stop
            at = end
            if is_line_end(byte_at(text, at)):
                break
            at += 1
        for absent in range(column, width):
            if targets[absent] >= 0:
                values[row, targets[absent]] = np.nan
        widths[row], is_multiline[row] = column if fault < 0 else -1 - fault, line > lines[row]
        at, line = after_line_end(text, at), line + 1
    return count


@text_step
def _undouble_quotes(text: np.ndarray, start: int, stop: int) -> int:
    written = at = find(text, start, QUOTE)
    while at < stop:
        text[written] = text[at]
        written, at = written + 1, at + 1 + (text[at] == QUOTE)
    return written


def point_of(decimal: str | None, syntax: Syntax) -> int:
    """Return the byte of the decimal mark, or `NO_POINT` if the mark is unknown or is also the delimiter."""
    return NO_POINT if decimal is None or ord(decimal) == syntax.delimiter else ord(decimal)


def shorten(text: np.ndarray, bounds: np.ndarray, most_bytes: int) -> None:
    """Shorten each (start, stop) pair in `bounds`, in place, to at most `most_bytes`, without splitting a character."""
    is_long = bounds[..., 1] - bounds[..., 0] > most_bytes
    if is_long.any():
        stops = bounds[is_long, 0] + most_bytes
        for _ in range(_MOST_CONTINUATION_BYTES):
            stops -= text[stops] >> 6 == 0b10
        bounds[is_long, 1] = stops


def decode(fields: pa.Array, byte_range: ByteRange) -> pa.Array:
    """Return the binary `fields`, read from `byte_range`, as strings. If one is not UTF-8, raise and name its line."""
    try:
        return fields.cast(pa.large_string())
    except pa.ArrowInvalid:
        raise byte_range.file.invalid_text(byte_range.start, byte_range.line) from None


def gather(text: np.ndarray, bounds: np.ndarray) -> pa.Array:
    """Return `text[start:stop]` for each (start, stop) pair in `bounds`, as one Arrow array of bytes."""
    bounds = np.ascontiguousarray(bounds).reshape(-1, 2)
    offsets = np.zeros(len(bounds) + 1, np.int64)
    np.cumsum(bounds[:, 1] - bounds[:, 0], out=offsets[1:])
    joined = np.empty(offsets[-1], np.uint8)
    _copy_fields(text, bounds, joined)
    return pa.Array.from_buffers(pa.large_binary(), len(bounds), [None, pa.py_buffer(offsets), pa.py_buffer(joined)])


@text_loop
def _copy_fields(text: np.ndarray, bounds: np.ndarray, joined: np.ndarray) -> None:
    written = 0
    for index in range(len(bounds)):
        for at in range(bounds[index, 0], bounds[index, 1]):
            joined[np.uint64(written)] = byte_at(text, at)
            written += 1
