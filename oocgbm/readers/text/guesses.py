"""Checks each file against the decimal mark and the order of dates that other files, or a precedent, suggested."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oocgbm.params import Params
from oocgbm.readers.text.first_rows import ONE_GROUP, FileRows, find_spelling, sample_rows
from oocgbm.readers.values.dates import needs_order
from oocgbm.readers.values.strings import Spelling, as_words, read_numbers, read_values


class Guesses(NamedTuple):
    """Which parts of a table's spelling were guessed, since the user did not give them."""

    decimal: bool
    date_order: bool
    thousands: bool  # no file has shown a thousands mark, so 2.250 may have either meaning


@dataclasses.dataclass
class SpellingCheck:
    """Finds the values of one file that a wrong guess of the spelling could have misread.

    The file's own first rows are read again only once such a value turns up.
    """

    rows: FileRows
    spelling: Spelling
    guesses: Guesses
    longest: int

    def doubt(self, strings: pa.Array) -> np.ndarray:
        """Return which strings would be read as thousands, like 2.250, in a file that does not prove its mark."""
        if not self.guesses.thousands:
            return np.zeros(len(strings), bool)
        pattern = ONE_GROUP.replace("T", "[.]" if self.spelling.decimal == "," else ",")
        is_group = np.asarray(pc.match_substring_regex(as_words(strings), pattern))
        return is_group & (is_group.any() and not self._proves_decimal)

    def contest(self, strings: pa.Array) -> np.ndarray:
        """Return which unread values contradict a guess. Skipping them would leave their neighbours misread."""
        words = as_words(strings)
        is_unread = np.isnan(read_values(words, self.spelling)[0])
        is_contesting = self.doubt(strings)
        if self.guesses.decimal and (is_number := is_unread & _is_number_somehow(words)).any():
            is_contesting |= is_number & (not self._proves_decimal)
        if self.guesses.date_order and (is_date := is_unread & _is_date_somehow(words)).any():
            proven = self._file_spelling.date_order
            is_contesting |= is_date & (proven is None or proven != self.spelling.date_order)
        return is_contesting

    def advise(self, word: str) -> str | None:
        """Return the rest of a message after "is not a number" or "date", if another spelling reads the word."""
        words, spelling = as_words(pa.array([word])), self.spelling
        if self.doubt(words)[0]:
            mark = "commas" if spelling.decimal == "," else "points"
            return (
                f" of one clear meaning: other files have decimal {mark}, but this one does not show its own mark; "
                "set decimal=point or decimal=comma"
            )
        if not np.isnan(read_values(words, spelling)[0][0]):
            return None
        if needs_order(words)[0]:
            found = "of one clear meaning" if spelling.date_order is None else f"in the order {spelling.date_order}"
            return f" {found}; set date_order=dmy, mdy or ymd"
        if _is_number_somehow(words)[0]:
            mark = "comma" if spelling.decimal == "," else "point"
            found = f"with a decimal {mark}" if spelling.has_thousands else "of one clear meaning"
            return f" {found}; set decimal=point or decimal=comma"
        return None

    @property
    def _proves_decimal(self) -> bool:
        return self._file_spelling.has_thousands and self._file_spelling.decimal == self.spelling.decimal

    @functools.cached_property
    def _file_spelling(self) -> Spelling:
        samples = [sample for _, sample in sample_rows([self.rows], self.longest, self.spelling.missing)]
        return find_spelling(samples, self.rows.syntax.delimiter, Params(), Params())


def _is_number_somehow(words: pa.Array) -> np.ndarray:
    return ~np.isnan(np.fmax(*(read_numbers(words, Spelling(mark, True)) for mark in ".,")))


def _is_date_somehow(words: pa.Array) -> np.ndarray:
    readings = [read_values(words, Spelling(date_order=order))[0] for order in ("dmy", "mdy", "ymd")]
    return needs_order(words) & ~np.isnan(readings).all(axis=0)
