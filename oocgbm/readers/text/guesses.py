"""Holds each file to the decimal mark and the order of dates that other files, or a precedent, have suggested."""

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
    """The parts of a table's spelling that the user did not give."""

    decimal: bool
    date_order: bool
    thousands: bool  # whether no file has yet shown that the mark which is not the decimal one separates thousands


@dataclasses.dataclass
class SpellingCheck:
    """The file's first rows are read again only once a value turns up that depends on a guess."""

    rows: FileRows
    spelling: Spelling
    guesses: Guesses
    longest: int

    def doubt(self, strings: pa.Array) -> np.ndarray:
        """Which would be read as thousands, as 2.250 is, although this file does not prove its decimal mark."""
        if not self.guesses.thousands:
            return np.zeros(len(strings), bool)
        pattern = ONE_GROUP.replace("T", "[.]" if self.spelling.decimal == "," else ",")
        is_group = np.asarray(pc.match_substring_regex(as_words(strings), pattern))
        return is_group & (is_group.any() and not self._proves_decimal)

    def contest(self, strings: pa.Array) -> np.ndarray:
        """Which of these unread values put a guess in doubt. To skip them would leave their neighbours misread."""
        words = as_words(strings)
        is_unread = np.isnan(read_values(words, self.spelling)[0])
        is_contesting = self.doubt(strings)
        if self.guesses.decimal and (is_number := is_unread & _is_number_somehow(words)).any():
            is_contesting |= is_number & (not self._proves_decimal)
        if self.guesses.date_order and (is_date := is_unread & _is_date_somehow(words)).any():
            is_contesting |= is_date & (
                self._own.date_order is None or self._own.date_order != self.spelling.date_order
            )
        return is_contesting

    def advise(self, word: str) -> str | None:
        """How to go on after "is not a number" or "is not a date", if another spelling reads the word."""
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
        return self._own.has_thousands and self._own.decimal == self.spelling.decimal

    @functools.cached_property
    def _own(self) -> Spelling:
        samples = [sample for _, sample in sample_rows([self.rows], self.longest, self.spelling.missing)]
        return find_spelling(samples, self.rows.syntax.delimiter, Params(), Params())


def _is_number_somehow(words: pa.Array) -> np.ndarray:
    return ~np.isnan(np.fmax(*(read_numbers(words, Spelling(mark, True)) for mark in ".,")))


def _is_date_somehow(words: pa.Array) -> np.ndarray:
    readings = [read_values(words, Spelling(date_order=order))[0] for order in ("dmy", "mdy", "ymd")]
    return needs_order(words) & ~np.isnan(readings).all(axis=0)
