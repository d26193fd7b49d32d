"""Recognises a last row that sums up the rows above it, as reports and pivot tables have.

Only the last row and the first few are read, unless the last looks like totals. Its numbers then decide, since a shop
may be called Total. A row's *mark* is a name like Total or, less surely, an empty first field. The less a row is
marked, the more of its numbers must match the sums.
"""

import contextlib
import dataclasses
import re
from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oocgbm.errors import InputError
from oocgbm.readers.text.chunks import SMALL_CHUNK_BYTES, ByteRange, Chunk, UnendingRecord, read_chunks
from oocgbm.readers.text.fields import decode, gather, point_of, split_fields
from oocgbm.readers.text.header import Record
from oocgbm.readers.text.records import Syntax
from oocgbm.readers.values.strings import Spelling, as_words, read_numbers
from oocgbm.runtime.user_text import quote

_SUMS = (
    "(?:sub)?tota[al]+[eisxt]{0,2}|totaux|totais|sum|summe|summa|suma|soma|somme|somma|sumă|(?:ins)?gesamt[a-z]*"
    "|ergebnis|overall|razem|ogółem|celkem|spolu|összesen|toplam|yhteensä|i alt|ukupno|jumlah|итого?|всего|всього|разом"
    "|σύνολο|合计|总计|合計|總計|総計|합계|총계|المجموع|कुल"
)
_MEANS = "all|mean|average|avg|mittelwert|durchschnitt|moyenne|promedio|média|среднее|平均"
_NAME = rf"^(?:(?:.*[ *(])?(?:{_SUMS})(?:[ :*(),].*)?|{_MEANS})$"
_MAY_HAVE_NAME = re.compile(f"{_SUMS}|{_MEANS}")
_SEARCHED_BYTES = 4000
_LINE = re.compile(rb"[^\r\n]*")
# How many bits of evidence the sums must give, depending on what else marks the row as totals.
_BITS_IF_BLANK, _BITS_IF_UNMARKED, _BITS_OF_ONE_COLUMN = 6, 24, 16
_LEAST_ROWS_IF_UNMARKED = 4
# A spreadsheet saves rounded values, whose sum is not quite the rounded total.
_TOLERANCE, _TOLERANCE_IF_NAMED, _BITS_WITHIN_TOLERANCE = 0.001, 0.02, 9
_LEAST_OUTWEIGHED_ROWS = 8
_CHUNK_BYTES, _CHUNK_ROWS = 1 << 18, 1000


class LastRow(NamedTuple):
    """A file's last non-blank line, with an upper bound on the number of rows above it."""

    start: int  # its offset in the file's text
    text: bytes
    most_rows_above: int


class Totals(NamedTuple):
    """A row that was found to sum up the rows above it."""

    row: ByteRange
    column: int  # the column that marks the row
    mark: str | None  # the text in that column: a name such as Total, or ""; None if the row is unmarked
    is_last: bool

    def refusal(self) -> InputError:
        row = f"the row {quote(self.mark)}" if self.mark else "this row"
        if self.is_last:
            advice = "set totals_row=skip to leave it out, or totals_row=keep if it is data"
        else:
            advice = "remove the totals from the middle of the table, or set totals_row=keep if they are data"
        return InputError(f"{self.row.place()}: {row} looks like the totals of the rows above it; {advice}")


@dataclasses.dataclass
class _Sums:
    """Running sums, counts and extremes of the columns that are compared with a possible row of totals."""

    rows: int
    sums: np.ndarray
    addends: np.ndarray  # how many values are not zero
    filled: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray

    @classmethod
    def of_no_rows(cls, columns: int) -> "_Sums":
        sums, addends, filled = np.zeros((3, columns))
        return cls(0, sums, addends, filled, np.full(columns, np.inf), np.full(columns, -np.inf))

    def add(self, values: np.ndarray) -> None:
        is_filled = ~np.isnan(values)
        self.rows += len(values)
        self.sums += values.sum(axis=0, where=is_filled)
        self.addends += (is_filled & (values != 0)).sum(axis=0)
        self.filled += is_filled.sum(axis=0)
        self.lowest = np.fmin(self.lowest, np.fmin.reduce(values, axis=0, initial=np.inf))
        self.highest = np.fmax(self.highest, np.fmax.reduce(values, axis=0, initial=-np.inf))

    @property
    def _has_one_sign(self) -> np.ndarray:
        return (self.lowest >= 0) | (self.highest <= 0)

    def rule_out(self, row: np.ndarray) -> bool:
        """Return whether `row` is unlike totals: most values are below the sums so far, or within other rows' range."""
        is_passed = self._has_one_sign & (np.abs(self.sums) > np.abs(row) * (1 + _TOLERANCE))
        is_ordinary = (self.lowest <= row) & (row <= self.highest)
        is_judged = ~np.isnan(row) & ((row != 0) | (self.addends > 0))
        return 2 * np.count_nonzero(is_judged & (is_passed | is_ordinary)) > is_judged.sum() or np.isnan(row).all()

    def add_up_to(self, row: np.ndarray, least_bits: int, *, is_named: bool) -> bool:
        """Return whether `row` matches the columns' sums, so well that chance would do so once in 2**least_bits.

        `is_named` says that the row has a name such as Total, which allows a looser match.
        """
        tolerance = _TOLERANCE_IF_NAMED if is_named else _TOLERANCE
        is_judged = ~np.isnan(row) & (self.addends > 0)
        is_sum = is_judged & (np.abs(row - self.sums) <= tolerance * np.abs(row))
        if is_named:
            # A row that is named Total may sum up more rows than this file has.
            is_sum |= self._has_one_sign & (self.addends >= _LEAST_OUTWEIGHED_ROWS) & (row * self.sums > self.sums**2)
        is_telling = is_sum & (self.addends > 1)
        digits = np.where(row == np.round(row), np.log2(np.fmax(np.abs(row), 1)), np.inf)
        # With each further value of one sign, an ordinary row is less likely to be as large as their sum.
        bits = (np.minimum(digits, _BITS_WITHIN_TOLERANCE) + self._has_one_sign * (self.addends - 2))[is_telling]
        if least_bits < _BITS_IF_UNMARKED and (bits >= _BITS_OF_ONE_COLUMN).any():
            return True
        has_enough_columns = is_sum.sum() == is_judged.sum() or 2 * is_telling.sum() >= is_judged.sum()
        return bool(is_sum.any() and has_enough_columns and bits.sum() >= least_bits)

    def average(self, row: np.ndarray) -> bool:
        """Return whether `row` is near the columns' means. Only near, since a pivot table weights its means."""
        is_judged = ~np.isnan(row) & (self.highest > self.lowest)
        is_near = np.abs(row - self.sums / self.filled) <= (self.highest - self.lowest) / 3
        return bool(is_judged.any() and is_near[is_judged].all())


@dataclasses.dataclass(frozen=True)
class TotalsSearch:
    """Looks for a row of totals in one file."""

    rows: ByteRange  # all rows of the file
    syntax: Syntax
    spelling: Spelling
    width: int
    are_expected: bool  # whether the user has said that the files have totals

    def find(self) -> Totals | None:
        """Return the file's row of totals, if it has one. A file that is not seekable is unpacked to its end."""
        rows = self.rows
        if not rows.file.is_seekable:
            with contextlib.suppress(UnendingRecord):
                lasts = (self._last_in(chunk) for chunk in self._chunks(rows) if chunk.rows)
                return self._judge(max(lasts, default=None))
            return None
        size, window = rows.file.size, SMALL_CHUNK_BYTES
        while True:
            start = max(size - window, rows.start)
            last = self._last_row(rows.file.read(start, size - start), start)
            if start == rows.start or last.start > start:
                return self._judge(last)
            if window > rows.longest:
                return None
            window *= 2

    def watch(self, chunks: Iterator[Chunk]) -> Generator[Chunk, None, Totals | None]:
        """Yield `chunks`, which cover the whole file, unchanged. Then return the file's row of totals, or None."""
        last = None
        for chunk in chunks:
            last = self._last_in(chunk) if chunk.rows else last
            yield chunk
        return self._judge(last)

    def _chunks(self, byte_range: ByteRange) -> Generator[Chunk, None, None]:
        return read_chunks(byte_range, self.syntax, _CHUNK_BYTES, _CHUNK_ROWS)

    def _last_in(self, chunk: Chunk) -> LastRow:
        return self._last_row(chunk.text[: chunk.size].tobytes(), chunk.byte_range.start)

    def _last_row(self, text: bytes, offset: int) -> LastRow:
        stop = len(text.rstrip(b' \t\r\n"%c' % self.syntax.delimiter))
        start = max(text.rfind(b"\n", 0, stop), text.rfind(b"\r", 0, stop)) + 1
        lines = start if start > _SEARCHED_BYTES else max(text.count(b"\n", 0, start), text.count(b"\r", 0, start))
        return LastRow(offset + start, next(_LINE.finditer(text, start))[0], lines + offset - self.rows.start)

    def _judge(self, last: LastRow | None) -> Totals | None:
        if last is None or not last.most_rows_above or self.width < 2:
            return None
        may_have_name = _MAY_HAVE_NAME.search(last.text[:_SEARCHED_BYTES].decode(errors="replace").lower())
        starts_blank = last.text.startswith((b'""', b"%c" % self.syntax.delimiter))
        if not (may_have_name or starts_blank or last.most_rows_above >= _LEAST_ROWS_IF_UNMARKED):
            return None
        chunk = Chunk.of_text(last.text, self.syntax, self.rows)
        if chunk is None or not chunk.rows or (record := Record.of(chunk, self.syntax)).width != self.width:
            return None
        columns, column, mark = record.judged_columns, 0, "" if starts_blank else None
        for place, field in enumerate(record.judged_fields() if may_have_name else ()):
            if re.match(_NAME, field.strip().lower()):
                column, mark = int(columns[place]), field.strip()
                break
        with contextlib.suppress(UnendingRecord), np.errstate(all="ignore"):
            return self._compare(record.chunk, last.start, columns, column, mark)
        return None

    def _compare(self, last: Chunk, start: int, columns: np.ndarray, column: int, mark: str | None) -> Totals | None:
        """Return the row whose `columns` sum the rows above it: `last` (at offset `start`), an earlier one, or None.

        `mark` is what `last` has in `column`: a name like Total, "" for a blank, or None. An earlier row needs a mark.
        """
        row, sums, rest = self._read(last, columns, column)[0][0], _Sums.of_no_rows(len(columns)), self.rows
        with contextlib.closing(self._chunks(self.rows._replace(stop=start))) as chunks:
            for chunk in chunks:
                if not mark and sums.rows and sums.rule_out(row):
                    return None
                values, marks, lines = self._read(chunk, columns, column)
                if mark is not None and (above := self._first_marked(chunk, marks, mark)) is not None:
                    sums.add(values[:above])
                    if sums.add_up_to(values[above], _BITS_IF_BLANK if mark else _BITS_IF_UNMARKED, is_named=False):
                        name = decode(gather(chunk.text, marks[above]), chunk.byte_range)[0].as_py()
                        return Totals(self.rows._replace(line=int(lines[above])), column, name, is_last=False)
                    # An ordinary row has the same mark, which therefore says nothing.
                    values, mark = values[above:], None
                sums.add(values)
                rest = chunk.rest
        # The last line may have been the end of a quoted field.
        if rest.start != start:
            return None
        if mark is None:
            is_found = sums.rows >= _LEAST_ROWS_IF_UNMARKED and sums.add_up_to(row, _BITS_IF_UNMARKED, is_named=False)
        else:
            is_found = sums.add_up_to(row, 0 if mark or self.are_expected else _BITS_IF_BLANK, is_named=bool(mark))
            is_found |= column == 0 and bool(re.fullmatch(_MEANS, mark.lower())) and sums.average(row)
        return Totals(rest, column, mark, is_last=True) if is_found else None

    def _read(self, chunk: Chunk, columns: np.ndarray, column: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each row's numbers in `columns` (NaN if none), start and stop of field `column`, and line number."""
        targets, slots = np.full((2, self.width), -1, np.int32)
        targets[columns], slots[column] = np.arange(len(columns)), 0
        point = point_of(self.spelling.decimal, self.syntax)
        fields = split_fields(chunk, self.syntax, point, targets, slots, len(columns))
        loose, values = fields.loose, fields.values
        # Fields that cannot be numbers are dropped here, since Arrow would take longer to say so than all the rest.
        loose = loose[chunk.text[loose[:, 2] - 1] - np.uint8(ord("0")) < 10]
        loose = loose[chunk.text[loose[:, 1]] <= ord("9")]
        if len(loose):
            words = as_words(decode(gather(chunk.text, loose[:, 1:]), chunk.byte_range))
            values.reshape(-1)[loose[:, 0]] = read_numbers(words, self.spelling)
        values[np.isinf(values)] = np.nan
        return values, fields.bounds[:, 0], fields.lines

    def _first_marked(self, chunk: Chunk, bounds: np.ndarray, mark: str) -> int | None:
        """Return the first row whose field at `bounds` is a name like Total (or is empty, if `mark` is ""), or None."""
        if mark:
            words: pa.Array = pc.utf8_lower(as_words(decode(gather(chunk.text, bounds), chunk.byte_range)))
            is_marked = np.asarray(pc.match_substring_regex(words, _NAME))
        else:
            is_marked = bounds[:, 0] == bounds[:, 1]
        return int(is_marked.argmax()) if is_marked.any() else None
