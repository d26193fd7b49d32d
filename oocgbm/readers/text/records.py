"""Finds where records begin and end. A record is a line, or several if a quoted field has line breaks in it."""

from typing import NamedTuple

import numpy as np

from oocgbm.readers.text.intrinsics import (
    SEARCH_BYTES,
    byte_at,
    matches_at,
    signed,
    text_loop,
    text_step,
    trailing_zeros,
    word_at,
)

# These are NumPy integers, since numba would compile a step again for each Python integer.
LINE_FEED, RETURN, SPACE, TAB, QUOTE, HASH = np.array(list(b'\n\r \t"#'), np.int64)
_BOM, _BOM_MASK, _BOM_BYTES = np.uint64(0xBFBBEF), np.uint64(0xFFFFFF), 3


class Syntax(NamedTuple):
    """The rules by which the compiled loops split text into rows and fields."""

    delimiter: int  # SPACE stands for any run of spaces and tabs
    has_quotes: bool = True
    has_comments: bool = False
    keeps_bare_delimiters: bool = False  # whether `,,,` is a row
    keeps_blank_lines: bool = False
    # The first byte, the size and the hash of the header line, which is skipped wherever it stands.
    header_start: int = -1
    header_size: int = 0
    header_hash: int = 0

    def without_header(self, header: bytes) -> "Syntax":
        """Return a syntax that skips every line equal to `header`, since concatenated files repeat their header."""
        line = np.frombuffer(bytearray(header), np.uint8)
        return self._replace(header_start=header[0], header_size=len(line), header_hash=_hash(line, 0, len(line)))


LINES = Syntax(SPACE, has_quotes=False, keeps_blank_lines=True)


@text_step
def find(text: np.ndarray, at: int, byte: int) -> int:
    """Return the offset of the first `byte` or line end in `text`, from `at` on."""
    while matches_at(text, at, byte, LINE_FEED, RETURN) == 0:
        at += SEARCH_BYTES
    return at + trailing_zeros(matches_at(text, at, byte, LINE_FEED, RETURN))


@text_step
def is_line_end(byte: int) -> bool:
    return (byte == LINE_FEED) | (byte == RETURN)


@text_step
def is_padding(byte: int, delimiter: int) -> bool:
    return (byte == SPACE) | ((byte == TAB) & (delimiter != TAB))


@text_step
def skip_padding(text: np.ndarray, at: int, delimiter: int) -> int:
    while is_padding(byte_at(text, at), delimiter):
        at += 1
    return at


@text_step
def after_line_end(text: np.ndarray, at: int) -> int:
    return at + 1 + ((byte_at(text, at) == RETURN) & (byte_at(text, at + 1) == LINE_FEED))


@text_loop
def _hash(text: np.ndarray, start: int, stop: int) -> int:
    """Return the 64-bit FNV-1a hash of `text[start:stop]`."""
    value = np.uint64(0xCBF29CE484222325)
    for at in range(start, stop):
        value = (value ^ np.uint64(byte_at(text, at))) * np.uint64(0x100000001B3)
    return signed(value)


@text_step
def skip_blank_line(text: np.ndarray, at: int, syntax: Syntax) -> int:
    """Return the next line's offset if `syntax` skips the line at `at` (blank, comment or header), or else `at`."""
    end = at + _BOM_BYTES * (word_at(text, at) & _BOM_MASK == _BOM)
    if byte_at(text, end) == syntax.header_start:
        stop = find(text, end, LINE_FEED)
        if stop - end == syntax.header_size and _hash(text, end, stop) == syntax.header_hash:
            return after_line_end(text, stop)
    end = at
    while not syntax.keeps_blank_lines:
        byte = byte_at(text, end)
        if is_line_end(byte) or (byte == HASH and syntax.has_comments):
            return after_line_end(text, find(text, end, LINE_FEED))
        if is_padding(byte, syntax.delimiter) or (byte == syntax.delimiter and not syntax.keeps_bare_delimiters):
            end += 1
        elif syntax.has_quotes and byte == byte_at(text, end + 1) == QUOTE and byte_at(text, end + 2) != QUOTE:
            end += 2
        else:
            break
    return at


@text_step
def skip_blank_lines(text: np.ndarray, at: int, line: int, syntax: Syntax) -> tuple[int, int]:
    """Return the offset and line number of the first row from offset `at`, on line `line`. Such a row must exist."""
    after = skip_blank_line(text, at, syntax)
    while after > at:
        at, line, after = after, line + 1, skip_blank_line(text, after, syntax)
    return at, line


@text_step
def find_closing_quote(text: np.ndarray, at: int, size: int) -> tuple[int, int]:
    """Return the offset of the next undoubled quote from `at` (`size` or more if none), and the line breaks passed."""
    lines = 0
    while at < size:
        at = find(text, at, QUOTE)
        if byte_at(text, at) != QUOTE:
            at, lines = after_line_end(text, at), lines + 1
        elif byte_at(text, at + 1) == QUOTE:
            at += 2
        else:
            break
    return at, lines


@text_loop
def count_records(text: np.ndarray, size: int, syntax: Syntax, most_rows: int, enough: int) -> tuple[int, int, int]:
    """Count the complete records at the start of `text[:size]`, and return their (rows, lines, bytes).

    Stop after `most_rows` rows, or at a record that starts at or past the offset `enough`. Skipped lines are not rows.
    """
    rows = lines = start = signed(0)
    quote = QUOTE if syntax.has_quotes else LINE_FEED
    while start < min(size, enough) and rows < most_rows:
        end, record_lines = skip_blank_line(text, start, syntax), 1
        is_row = end == start
        if is_row:
            at = find(text, start, quote)
            while byte_at(text, at) == QUOTE:
                # Only a quote that starts a field opens it: 5" is an ordinary value.
                before = at
                while before > start and is_padding(byte_at(text, before - 1), syntax.delimiter):
                    before -= 1
                if before == start or (
                    before < at if syntax.delimiter == SPACE else byte_at(text, before - 1) == syntax.delimiter
                ):
                    at, inner_lines = find_closing_quote(text, at + 1, size)
                    record_lines += inner_lines
                at = find(text, at + 1, quote)
            end = after_line_end(text, at)
        if end > size:
            break
        rows, lines, start = rows + is_row, lines + record_lines, end
    return rows, lines, start
