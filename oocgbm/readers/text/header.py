"""Judges the first records of a delimited file: its delimiter, any title, and whether a record names the columns.

Where a guess could lose a row of data or make one up, there is an error instead.
"""

import contextlib
import dataclasses
import functools
import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from oocgbm.readers.source import ColumnKind, UnclearHeader, check_width
from oocgbm.readers.text.chunks import SMALL_CHUNK_BYTES, ByteRange, Chunk, UnendingRecord, read_first_rows
from oocgbm.readers.text.fields import NO_POINT, decode, gather, shorten, split_fields
from oocgbm.readers.text.limits import MOST_RECORD_BYTES
from oocgbm.readers.text.records import HASH, SPACE, Syntax
from oocgbm.readers.values.strings import rough_kinds
from oocgbm.runtime.user_text import quote

# Of two delimiters that fit equally well, the first wins: 1,5;2,5 has two fields.
_DELIMITERS = b"\t;|, "
_NEARLY_AS_REGULAR = 0.15  # a title or a bad row must not decide
_MOST_RECORDS, _MOST_COMMENTS = 40, 500
_USUAL_HEAD_BYTES = 1 << 18
_LEAST_LONG_RECORDS = 3
# A longer record is judged by this many fields at each of its ends.
_JUDGED_FIELDS = 200
JUDGED_BYTES = 1000  # a longer field is judged by this many of its bytes
_NOWHERE = np.zeros(0, np.int32)

# With fewer columns, a first line of 0, 1, 2, ... is as likely to be data as a header.
_LEAST_NUMBERED_COLUMNS = 5
_FRACTION = re.compile(r"\d[.,]\d")
_LEAST_SHUFFLED_ROWS = 5
_ROW_NUMBER = re.compile(r"[1-9]\d*")
_YEARS = range(1800, 2200)


class Record(NamedTuple):
    """One of a file's first records."""

    chunk: Chunk  # holds the record, and the blank lines before it
    syntax: Syntax
    line: int
    width: int  # negative if its quotes are wrong

    @classmethod
    def of(cls, chunk: Chunk, syntax: Syntax) -> "Record":
        fields = split_fields(chunk, syntax, NO_POINT, _NOWHERE, _NOWHERE, 0)
        return cls(chunk, syntax, int(fields.lines[0]), int(fields.widths[0]))

    @property
    def place(self) -> str:
        return self.chunk.byte_range.place(self.line)

    @property
    def start(self) -> bytes:
        return self.chunk.text[: min(self.chunk.size, SMALL_CHUNK_BYTES)].tobytes().lstrip()

    @property
    def text(self) -> bytes:
        """The record's bytes, with the blank lines before it and its line end."""
        return self.chunk.text[: self.chunk.size].tobytes()

    @property
    def is_comment(self) -> bool:
        return self.start.startswith(bytes([HASH]))

    @property
    def judged_columns(self) -> np.ndarray:
        ends = np.arange(min(self.width, _JUDGED_FIELDS))
        return np.union1d(ends, self.width - 1 - ends)

    def judged_fields(self) -> list[str]:
        return self.fields(self.judged_columns, JUDGED_BYTES).to_pylist()

    def fields(self, columns: np.ndarray, most_bytes: int = MOST_RECORD_BYTES) -> pa.Array:
        slots = np.full(max(self.width, 0), -1, np.int32)
        slots[columns] = np.arange(len(columns))
        # Splitting changes the text, and a record is split more than once.
        chunk = self.chunk.copy()
        bounds = split_fields(chunk, self.syntax, NO_POINT, np.full_like(slots, -1), slots, 0).bounds
        shorten(chunk.text, bounds, most_bytes)
        return decode(gather(chunk.text, bounds), chunk.byte_range)


def read_head(byte_range: ByteRange, delimiter: int, most_records: int = _MOST_RECORDS) -> list[Record]:
    """Return up to `most_records` first records, plus comments. A record that never ends raises only if it is first."""
    syntax, records = Syntax(delimiter), []
    counted = size = largest = 0
    with contextlib.closing(read_first_rows(byte_range, syntax)) as chunks:
        try:
            for chunk in chunks:
                records.append(Record.of(chunk, syntax))
                counted += not records[-1].is_comment or len(records) > _MOST_COMMENTS or most_records == 1
                size, largest = size + chunk.size, max(largest, chunk.size)
                is_long = size > max(_USUAL_HEAD_BYTES, min(largest * _LEAST_LONG_RECORDS, byte_range.longest // 8))
                if counted == most_records or (is_long and len(records) > 1):
                    break
        except UnendingRecord:
            if not records:
                raise
    return records


def usual_width(records: list[Record]) -> int:
    """Return the most common number of fields in `records`, weighted by bytes, so that a title counts for little."""
    shares: Counter[int] = Counter()
    for record in _uncommented(records):
        shares[record.width] += record.chunk.size
    return max(shares, key=lambda width: shares[width] * (width > 0))


def find_delimiter(byte_range: ByteRange, start: bytes, usual: str | None = None) -> int:
    """Return the delimiter that fits the first records best, or a comma if the file has one column.

    `start` is the beginning of the text, and `usual` is the delimiter that a model or store recorded, if any.
    """
    known = _DELIMITERS if usual is None or ord(usual) in _DELIMITERS else usual.encode() + _DELIMITERS
    candidates = [delimiter for delimiter in known if delimiter in start] or [ord(",")]
    if len(candidates) == 1 and candidates != [SPACE]:
        return candidates[0]
    fits = [fit for delimiter in candidates if (fit := _fit(byte_range, delimiter))]
    fits = [fit for fit in fits if fit.share >= max(other.share for other in fits) - _NEARLY_AS_REGULAR]
    if not fits:
        return ord(",")
    return (fits[0] if len(fits) == 1 else max(fits, key=_plausibility)).delimiter


class _Fit(NamedTuple):
    """How regularly one delimiter splits the first records."""

    delimiter: int
    share: float  # the share of the records that have the usual width
    judged: list[list[str]]  # the fields of the first of those records, and of the last two


def _fit(byte_range: ByteRange, delimiter: int) -> _Fit | None:
    try:
        records = _uncommented(read_head(byte_range, delimiter))
    except UnendingRecord:
        return None
    if not records or (width := usual_width(records)) < 2:
        return None
    regular = [record for record in records if record.width == width]
    # A space is in most text, so it must split most lines alike.
    if delimiter == SPACE and 2 * len(regular) <= len(records):
        return None
    check_width(regular[0].place, width)
    judged = [record.judged_fields() for record in (regular[0], *regular[-2:])]
    fit = _Fit(delimiter, len(regular) / len(records), judged)
    # "New York" above "San Jose" is one column.
    return None if delimiter == SPACE and width == 2 and not _plausibility(fit)[0] else fit


def _plausibility(fit: _Fit) -> tuple[bool, bool, bool]:
    """Return a sort key for delimiters: (a field is a number or the like, record 1 is names, the last has no text)."""
    kinds = rough_kinds([field for fields in fit.judged for field in fields]).reshape(len(fit.judged), -1)
    is_word = kinds == ColumnKind.TEXT
    is_value = ~is_word & (kinds != ColumnKind.EMPTY)
    return bool(is_value.any()), bool(is_word[0].any() and not is_value[0].any()), not is_word[-1].any()


def _uncommented(records: list[Record]) -> list[Record]:
    return [record for record in records if not record.is_comment] or records


@dataclasses.dataclass
class Top:
    """A file's first records, with tests of whether the very first is a header.

    Here a *word* is a field of the kind TEXT, and a *value* is a number, a boolean or a date.
    """

    records: list[Record]
    missing: tuple[str, ...]

    @functools.cached_property
    def _cells(self) -> tuple[np.ndarray, np.ndarray]:
        """Two [record, field] arrays, of text and of `ColumnKind`, for the records that are as wide as the first."""
        records = [record for record in self.records if record.width == self.records[0].width]
        fields = [field for record in records for field in record.judged_fields()]
        shape = len(records), -1
        return np.array(fields, object).reshape(shape), rough_kinds(fields, self.missing).reshape(shape)

    @property
    def _is_word(self) -> np.ndarray:
        return self._cells[1][0] == ColumnKind.TEXT

    @property
    def _is_value(self) -> np.ndarray:
        return ~self._is_word & (self._cells[1][0] != ColumnKind.EMPTY)

    @property
    def _is_word_above_values(self) -> np.ndarray:
        below = self._cells[1][1:]
        words, filled = (below == ColumnKind.TEXT).sum(axis=0), (below != ColumnKind.EMPTY).sum(axis=0)
        return self._is_word & (2 * words < filled) if len(below) else self._is_word

    @property
    def is_sparse(self) -> bool:
        """Whether the first record is mostly empty, as is a title that a spreadsheet pads to the table's width."""
        return not self._is_value.any() and 2 * int(np.count_nonzero(self._cells[0][0])) <= len(self._is_word)

    @property
    def words(self) -> list[str]:
        return [word.strip() for word in self._cells[0][0][self._is_word]]

    @property
    def has_words(self) -> bool:
        return bool(self._is_word.any())

    @property
    def has_only_names(self) -> bool:
        return self.has_words and not self._is_value.any() and not self.is_sparse

    @property
    def has_names_above_values(self) -> bool:
        return self.has_only_names and len(self._cells[0]) > 1 and bool(self._is_word_above_values.any())

    @property
    def values_below_words(self) -> list[str]:
        """The fields below the first record, in columns that start with text but mostly hold numbers or the like."""
        return self._cells[0][1:, self._is_word_above_values].ravel().tolist()

    @property
    def has_name_as_value(self) -> bool:
        """Whether a data row could equal the header: the names are not text, or one recurs in a table of only text."""
        text = self._cells[0]
        is_same = text[1:] == text[0]
        is_in_other_row = is_same[~is_same.all(axis=1)][:, self._is_word].any()
        return not self.has_words or bool(is_in_other_row and not self._is_word_above_values.any())

    @property
    def is_above_row_names(self) -> bool:
        """Whether the first record names every column but the first, as R's write.table leaves out the row names."""
        names = self.records[0]
        if not (self.has_words and len(self.records) > 1 and usual_width(self.records[1:]) == names.width + 1):
            return False
        below = Top([record for record in self.records if record.width == names.width + 1], self.missing)
        text, row_names = below._cells[0], below._cells[0][:, 0].tolist()
        # Rows that end in a delimiter have one field too many as well.
        if "" in row_names or len(set(row_names)) < len(row_names) or not any(text[:, -1]):
            return False
        if names.start.startswith(b'"') and all(record.start.startswith(b'"') for record in below.records):
            return not below.has_names_above_values and names.text.rstrip().endswith(b'"')
        is_counting = len(row_names) > 1 and row_names == [str(row + 1) for row in range(len(row_names))]
        # One word may be a title, or the name of a column with decimal commas.
        if names.width == 1:
            return is_counting and names.syntax.delimiter != ord(",")
        # Rows that were sorted or chosen keep their old numbers.
        are_numbers = len(row_names) >= _LEAST_SHUFFLED_ROWS and all(map(_ROW_NUMBER.fullmatch, row_names))
        are_words = bool((below._cells[1][:, 0] == ColumnKind.TEXT).all() and below._is_value.any())
        return self.has_only_names and (is_counting or are_numbers or are_words)

    def is_header(self) -> bool:
        """Return whether the first record names the columns. Raise `UnclearHeader` if the rows leave that open."""
        first, above = self._cells[0][0], self._is_word_above_values
        values = first[self._is_value].tolist()
        is_numbered = len(values) > 2 and self._counts_up(values)
        if values and not is_numbered and len(self._cells[0]) == 1:
            return False
        if not above.any():
            if is_numbered and self.has_words and int(values[0]) in _YEARS:
                raise self.unclear(f"it has {', '.join(values[:3])}, ..., which may be years")
            if is_numbered and values[0] == "0" and (len(values) >= _LEAST_NUMBERED_COLUMNS or self._has_fractions()):
                raise self.unclear("it is 0, 1, 2, ...")
            return self.has_words and not values and self._is_header_of_text()
        if not values:
            if (first == "").sum() > max(1, (first != "").sum()):
                raise self.unclear("most of its fields are empty, as in a title", ", or skip_lines")
            return True
        if all(word[0].isalpha() for word in first[above]) and (self._is_word.sum() > len(values) or is_numbered):
            return True
        column = self.records[0].judged_columns[above][0]
        raise self.unclear(f"it has numbers, but also {quote(first[above][0])} in column {column} (counting from 0)")

    def _is_header_of_text(self) -> bool:
        """Return whether the first record is a header, when both it and the rows below are text. Raise if unclear.

        It is a header if its fields are distinct and none recurs below, although some column's values do repeat.
        """
        text, kinds = self._cells
        words = text[0, self._is_word]
        columns = [text[1:, column][kinds[1:, column] != ColumnKind.EMPTY] for column in np.flatnonzero(self._is_word)]
        repeats = np.array([2 * len(set(values)) <= len(values) for values in columns])
        comes_again = (text[1:, self._is_word] == words).any(axis=0)
        # One name among many may also be a value, as in a column `color` of "color" and "bw".
        may_be_names = self._is_word[1:].all() and (repeats & ~comes_again).sum() > comes_again.sum()
        if len(set(words)) < len(words) or (comes_again.any() and not may_be_names):
            return False
        if may_be_names and not comes_again.any():
            return True
        raise self.unclear("it has no numbers, and text where the next lines have text too")

    def _has_fractions(self) -> bool:
        """Return whether some column has only numbers like 1.5 below the first record, in three or more rows."""
        below = self._cells[0][1:]
        return len(below) > 2 and any(all(_FRACTION.search(field) for field in column) for column in below.T)

    def _counts_up(self, values: list[str]) -> bool:
        if not (values[0].isascii() and values[0].isdigit() and len(values[0]) < 10):
            return False
        # The fields in the middle of a long record are not at hand.
        columns = self.records[0].judged_columns[self._is_value]
        steps = columns - columns[0] if self.records[0].width > len(self._is_value) else range(len(values))
        return values == [str(int(values[0]) + step) for step in steps]

    def unclear(self, reason: str, other_option: str = "") -> UnclearHeader:
        return UnclearHeader(
            f"{self.records[0].place}: cannot tell whether this line names the columns: {reason}; "
            f"set header=true or false{other_option}"
        )


def skip_title(records: list[Record], header: bool | None, missing: tuple[str, ...]) -> Top:
    """Return `records` as a `Top`, without leading comments or a title: short or mostly empty lines above a header."""
    width = usual_width(records)
    while records[0].is_comment and records[0].width != width:
        records = records[1:]
    first = top = Top(records, missing)
    while header is not False and len(top.records) > 1 and top.records[0].width > 0 and top.has_words:
        record, following = top.records[0], Top(top.records[1:], missing)
        if top.is_above_row_names:
            return top
        if record.width == width and not (top.is_sparse or record.is_comment):
            break
        if following.records[0].width == width and not following.records[0].is_comment:
            if following.has_names_above_values or (record.width != width and following.has_only_names):
                return following
            if not following.is_sparse:
                break
        top = following
    return first
