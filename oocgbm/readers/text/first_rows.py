"""Learns from a table's first rows how it writes numbers and dates (its `Spelling`), and what each column holds.

How many rows are sampled depends only on the table's width, so the findings do not vary with shards, workers or budget.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oocgbm.params import Params
from oocgbm.readers.source import ColumnKind
from oocgbm.readers.text.chunks import ByteRange, Chunk, UnendingRecord, read_chunks
from oocgbm.readers.text.fields import decode, gather, shorten, split_fields
from oocgbm.readers.text.header import JUDGED_BYTES
from oocgbm.readers.text.records import Syntax
from oocgbm.readers.values.dates import find_date_order, needs_order
from oocgbm.readers.values.strings import Spelling, as_words, read_numbers, read_values

_CELLS, _LEAST_ROWS, _MOST_ROWS = 500_000, 2, 10_000
_MOST_BYTES = 32 << 20
_CHUNK_BYTES = 1 << 20
# Numbers that prove their decimal mark, as 1,234 and 1.234 do not. D stands for that mark, and T for the other.
_PROOF = r"^[-+]?(?:(?:0?|\d{4,})D\d+|\d+D(?:\d\d?|\d{4,})|[1-9]\d?\d?(?:T\d{3})+D\d+)(?:e[-+]?\d+)?$"
_MOST_PROOFS = 20_000
_ONE_GROUP, _SOME_GROUPS = r"^[-+]?[1-9]\d?\d?T\d{3}$", r"^[-+]?[1-9]\d?\d?(?:T\d{3})+(?:D\d*)?$"
_GROUP_BYTES = len(".250")
_NO_STRINGS = pa.nulls(0, pa.large_string())
# These are not read, but are surely meant as numbers: $5, 5 %, (5), 5-, and those with another decimal mark.
_DIGITS = r"(?:\d{1,3}(?:[., ]\d{3})+|\d*)[.,]\d+|\d{1,3}(?:,\d{3})+|\d+"
_LIKE_A_NUMBER = rf"^[-+(]?(?:\p{{Sc}} ?)?[-+]?(?:{_DIGITS})(?:e[-+]?\d+)?(?: ?[%\p{{Sc}}])?[-)]?$"
_ONLY_PUNCTUATION = r"^[-._*/]+$"
_VALUE_KINDS = (ColumnKind.NUMBER, ColumnKind.BOOLEAN, ColumnKind.DATE)


class FileRows(NamedTuple):
    """Where the rows of one delimited file are, and how to split them."""

    byte_range: ByteRange
    syntax: Syntax
    width: int


class Sample(NamedTuple):
    """Evidence from some rows on columns' kinds and number format: counts of plain numbers, and other fields' text."""

    plain_numbers: np.ndarray  # for each column, how many plain numbers with a decimal point or none it has
    others: pa.Array  # the other fields that are not empty
    columns: np.ndarray  # the column of each of `others`
    numbers: pa.Array  # the bytes of some of the plain numbers
    has_point_groups: bool  # whether a plain number has the look of 2.250

    @classmethod
    def join(cls, samples: Sequence["Sample"]) -> "Sample":
        plain_numbers, others, columns, numbers, has_point_groups = zip(*samples, strict=True)
        return cls(
            functools.reduce(np.add, plain_numbers),
            pa.concat_arrays(others),
            np.concatenate(columns),
            pa.concat_arrays(numbers),
            any(has_point_groups),
        )


def sample_rows(files: Iterable[FileRows], missing: tuple[str, ...]) -> list[tuple[int, Sample]]:
    """Sample the table's first rows, across `files`, skipping bad rows. Return (file index, sample) for each chunk."""
    samples: list[tuple[int, Sample]] = []
    rows = size = 0
    missing_numbers = Spelling(missing=missing).missing_numbers if missing else np.zeros(0)
    for number, (byte_range, syntax, width) in enumerate(files):
        wanted = min(max(_CELLS // width, _LEAST_ROWS), _MOST_ROWS)
        # Rows without a value tell nothing.
        syntax = syntax._replace(keeps_bare_delimiters=False, keeps_blank_lines=False)
        chunks = read_chunks(byte_range, syntax, _CHUNK_BYTES, most_rows=wanted)
        with contextlib.closing(chunks), contextlib.suppress(UnendingRecord):
            for chunk in chunks:
                if chunk.rows:
                    needed = chunk._replace(rows=min(chunk.rows, wanted - rows))
                    samples.append((number, _sample(needed, syntax, width, missing_numbers)))
                rows, size = rows + chunk.rows, size + chunk.size
                if rows >= wanted or size > _MOST_BYTES:
                    return samples
    return samples


def _sample(chunk: Chunk, syntax: Syntax, width: int, missing_numbers: np.ndarray) -> Sample:
    columns = np.arange(width, dtype=np.int32)
    fields = split_fields(chunk, syntax, ord("."), columns, columns, width)
    is_whole = fields.widths == width
    is_plain = ~np.isnan(fields.values) & is_whole[:, None]
    if len(missing_numbers):
        is_plain &= ~np.isin(fields.values, missing_numbers)
    loose = fields.loose[is_whole[fields.loose[:, 0] // width]]
    shorten(chunk.text, loose[:, 1:], JUDGED_BYTES)
    others = decode(gather(chunk.text, loose[:, 1:]), chunk.byte_range) if len(loose) else _NO_STRINGS
    is_fraction = is_plain & (fields.values != np.floor(fields.values))
    numbers = gather(chunk.text, fields.bounds.reshape(-1, 2)[np.flatnonzero(is_fraction)[:_MOST_PROOFS]])
    starts, stops = fields.bounds[..., 0], fields.bounds[..., 1]
    is_group = is_plain & (stops - starts > _GROUP_BYTES) & (chunk.text[stops - _GROUP_BYTES] == ord("."))
    return Sample(is_plain.sum(axis=0), others, loose[:, 0] % width, numbers, bool(is_group.any()))


def shows_thousands(samples: Iterable[Sample], decimal: str) -> bool:
    """Return whether any sample has a number with thousands marks, and one that proves `decimal` the decimal mark."""
    other = "." if decimal == "," else ","
    samples = list(samples)
    grouped = _SOME_GROUPS.replace("T", f"[{other}]").replace("D", f"[{decimal}]")
    words = as_words(pa.concat_arrays([_NO_STRINGS, *(sample.others for sample in samples)]))
    owners = np.repeat(np.arange(len(samples)), [len(sample.others) for sample in samples])
    with_groups = set(owners[np.asarray(pc.match_substring_regex(words, grouped))].tolist())
    return any(
        _count_proofs(_distinct_words([sample.others, sample.numbers]), decimal, other)
        for number, sample in enumerate(samples)
        if number in with_groups or (other == "." and sample.has_point_groups)
    )


def find_spelling(samples: list[Sample], delimiter: int, params: Params, usual: Params) -> Spelling:
    """Return the decimal mark and date order: from `params`, else from `samples`, else the precedent's (`usual`)."""
    others = _distinct_words([sample.others for sample in samples])
    decimal, is_known = params.decimal, params.decimal is not None
    if decimal is None:
        numbers = _distinct_words([sample.numbers for sample in samples])
        points = _count_proofs(others, ".", ",") + _count_proofs(numbers, ".", ",")
        commas = _count_proofs(others, ",", ".")
        is_known = points + commas > 0
        # Only where semicolons separate the fields is 1.234 as likely to be over a thousand.
        decimal = "," if commas > points else "." if is_known or delimiter != ord(";") else None
        # Where the fields are separated differently, another program wrote the file.
        if not is_known and usual.decimal is not None and usual.delimiter == chr(delimiter):
            decimal, is_known = usual.decimal, True
    date_order = params.date_order or (find_date_order(others, usual.date_order) if len(others) else usual.date_order)
    return Spelling(decimal, is_known, date_order, params.missing_values)


def count_kinds(sample: Sample, spelling: Spelling) -> np.ndarray:
    """Return `counts[kind, column]`, the sample's fields of each `ColumnKind`. "-" or "." counts as UNREADABLE."""
    width = len(sample.plain_numbers)
    cells = (_meant_kinds(sample.others, spelling) * width if len(sample.others) else 0) + sample.columns
    counts = np.bincount(cells, minlength=len(ColumnKind) * width).astype(np.int32).reshape(-1, width)
    counts[ColumnKind.NUMBER] += sample.plain_numbers
    return counts


def _meant_kinds(strings: pa.Array, spelling: Spelling) -> np.ndarray:
    encoded = pc.dictionary_encode(strings)
    kinds = read_values(encoded.dictionary, spelling)[1].astype(np.int64)
    unread = np.flatnonzero(kinds == ColumnKind.TEXT)
    words = as_words(encoded.dictionary.take(unread))
    kinds[unread[np.asarray(pc.match_substring_regex(words, _LIKE_A_NUMBER))]] = ColumnKind.NUMBER
    kinds[unread[needs_order(words)]] = ColumnKind.DATE
    kinds[unread[np.asarray(pc.match_substring_regex(words, _ONLY_PUNCTUATION))]] = ColumnKind.UNREADABLE
    return kinds[np.asarray(encoded.indices)]


def choose_kinds(counts: np.ndarray) -> np.ndarray:
    """Return each column's kind, given `counts[kind, column]`. TEXT needs a majority, so a stray typo is an error."""
    values = counts[list(_VALUE_KINDS)]
    kinds = np.array(_VALUE_KINDS, np.uint8)[values.argmax(axis=0)]
    has_values = values.any(axis=0)
    kinds[~has_values] = ColumnKind.EMPTY
    has_only_dashes = ~has_values & (counts[ColumnKind.UNREADABLE] > 0)
    kinds[(counts[ColumnKind.TEXT] > values.sum(axis=0)) | has_only_dashes] = ColumnKind.TEXT
    return kinds


def _distinct_words(strings: list[pa.Array]) -> pa.Array:
    """Return the distinct values in `strings`, trimmed and lower-cased. Binary arrays must be ASCII (unchecked)."""
    return as_words(pc.unique(pa.chunked_array([some.view(pa.large_string()) for some in strings], pa.large_string())))


def _count_proofs(words: pa.Array, decimal: str, other: str) -> int:
    return pc.match_substring_regex(words, _PROOF.replace("D", f"[{decimal}]").replace("T", f"[{other}]")).true_count


class Guesses(NamedTuple):
    """Which parts of a table's `Spelling` were guessed from its rows, since no parameter gave them."""

    decimal: bool
    date_order: bool
    thousands: bool  # no file has shown a thousands mark, so 2.250 may have either meaning


@dataclasses.dataclass
class SpellingCheck:
    """Finds the values of one file that would be misread if the table's decimal mark or date order is a wrong guess.

    The file's own first rows may confirm the guess. They are read only once such a value turns up.
    """

    rows: FileRows
    spelling: Spelling
    guesses: Guesses

    def doubt(self, strings: pa.Array) -> np.ndarray:
        """Return a mask of `strings` like 2.250 (2250 or 2.25?), unless the file's rows show which meaning is right."""
        if not self.guesses.thousands:
            return np.zeros(len(strings), bool)
        pattern = _ONE_GROUP.replace("T", "[.]" if self.spelling.decimal == "," else ",")
        is_group = np.asarray(pc.match_substring_regex(as_words(strings), pattern))
        return is_group & (is_group.any() and not self._proves_decimal)

    def contest(self, strings: pa.Array) -> np.ndarray:
        """Return a mask of the bad `strings` that suggest that the guessed decimal mark or date order is wrong.

        Such a value is an error whatever `bad_rows` says, since other values may have been misread silently.
        """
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
        """Return advice on `decimal=` or `date_order=` to end the error that `word` is no number or date, or None."""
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
        samples = [sample for _, sample in sample_rows([self.rows], self.spelling.missing)]
        return find_spelling(samples, self.rows.syntax.delimiter, Params(), Params())


def _is_number_somehow(words: pa.Array) -> np.ndarray:
    return ~np.isnan(np.fmax(*(read_numbers(words, Spelling(mark, True)) for mark in ".,")))


def _is_date_somehow(words: pa.Array) -> np.ndarray:
    readings = [read_values(words, Spelling(date_order=order))[0] for order in ("dmy", "mdy", "ymd")]
    return needs_order(words) & ~np.isnan(readings).all(axis=0)
