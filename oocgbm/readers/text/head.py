"""The first records of a delimited file, and the delimiter that fits them."""

import contextlib
from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from oocgbm.readers.source import ColumnKind, check_width
from oocgbm.readers.strings import rough_kinds
from oocgbm.readers.text.chunks import SMALL_CHUNK_BYTES, ByteRange, Chunk, UnendingRecord, read_first_rows
from oocgbm.readers.text.fields import NO_POINT, decode, gather, shorten, split_fields
from oocgbm.readers.text.limits import MOST_RECORD_BYTES
from oocgbm.readers.text.records import HASH, SPACE, Syntax

# Of two that fit equally well, the first wins: 1,5;2,5 has two fields.
_DELIMITERS = b"\t;|, "
_NEARLY_AS_REGULAR = 0.15  # a title or a bad row must not decide
_MOST_RECORDS, _MOST_COMMENTS = 40, 500
_USUAL_HEAD_BYTES = 1 << 18
_LEAST_LONG_RECORDS = 3
# A longer record is judged by this many fields at each of its ends.
_JUDGED_FIELDS = 200
JUDGED_BYTES = 1000  # of a field
_NOWHERE = np.zeros(0, np.int32)


class Record(NamedTuple):
    chunk: Chunk  # of one row, and the blank lines before it
    syntax: Syntax
    line: int
    width: int  # negative if its quotes are wrong

    @classmethod
    def of(cls, chunk: Chunk, syntax: Syntax) -> "Record":
        fields = split_fields(chunk, syntax, NO_POINT, _NOWHERE, _NOWHERE, 0)
        return cls(chunk, syntax, int(fields.lines[0]), int(fields.widths[0]))

    @property
    def place(self) -> str:
        return self.chunk.span.place(self.line)

    @property
    def start(self) -> bytes:
        return self.chunk.text[: min(self.chunk.size, SMALL_CHUNK_BYTES)].tobytes().lstrip()

    @property
    def text(self) -> bytes:
        """With the blank lines before it, and its line end."""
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
        spans = split_fields(chunk, self.syntax, NO_POINT, np.full_like(slots, -1), slots, 0).spans
        shorten(chunk.text, spans, most_bytes)
        return decode(gather(chunk.text, spans), chunk.span)


def read_head(span: ByteRange, delimiter: int, longest: int, most_records: int = _MOST_RECORDS) -> list[Record]:
    """Enough records to see past a title. A fault after the first is left for the reading to report."""
    syntax, records = Syntax(delimiter), []
    counted = size = largest = 0
    with contextlib.closing(read_first_rows(span, syntax, longest)) as chunks:
        try:
            for chunk in chunks:
                records.append(Record.of(chunk, syntax))
                counted += not records[-1].is_comment or len(records) > _MOST_COMMENTS or most_records == 1
                size, largest = size + chunk.size, max(largest, chunk.size)
                is_long = size > max(_USUAL_HEAD_BYTES, min(largest * _LEAST_LONG_RECORDS, longest // 8))
                if counted == most_records or (is_long and len(records) > 1):
                    break
        except UnendingRecord:
            if not records:
                raise
    return records


def usual_width(records: list[Record]) -> int:
    """The width that most of the text has, so that short lines above a table do not count for much."""
    shares: Counter[int] = Counter()
    for record in _uncommented(records):
        shares[record.width] += record.chunk.size
    return max(shares, key=lambda width: shares[width] * (width > 0))


def find_delimiter(span: ByteRange, start: bytes, longest: int, usual: str | None = None) -> int:
    """`start` is the first of the text, and `usual` a precedent's delimiter. A file of one column has commas."""
    known = _DELIMITERS if usual is None or ord(usual) in _DELIMITERS else usual.encode() + _DELIMITERS
    candidates = [delimiter for delimiter in known if delimiter in start] or [ord(",")]
    if len(candidates) == 1 and candidates != [SPACE]:
        return candidates[0]
    fits = [fit for delimiter in candidates if (fit := _fit(span, delimiter, longest))]
    fits = [fit for fit in fits if fit.share >= max(other.share for other in fits) - _NEARLY_AS_REGULAR]
    if not fits:
        return ord(",")
    return (fits[0] if len(fits) == 1 else max(fits, key=_plausibility)).delimiter


class _Fit(NamedTuple):
    delimiter: int
    share: float  # of the records that have the usual width
    judged: list[list[str]]  # the first and the last few of those


def _fit(span: ByteRange, delimiter: int, longest: int) -> _Fit | None:
    try:
        records = _uncommented(read_head(span, delimiter, longest))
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
    """Whether the delimiter sets any values free, finds a header, and leaves no words below it."""
    kinds = rough_kinds([field for fields in fit.judged for field in fields]).reshape(len(fit.judged), -1)
    is_word = kinds == ColumnKind.TEXT
    is_value = ~is_word & (kinds != ColumnKind.EMPTY)
    return bool(is_value.any()), bool(is_word[0].any() and not is_value[0].any()), not is_word[-1].any()


def _uncommented(records: list[Record]) -> list[Record]:
    return [record for record in records if not record.is_comment] or records
