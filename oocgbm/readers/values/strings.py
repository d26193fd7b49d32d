"""What strings mean: numbers, booleans, dates, missing values or names. The rules are the same for every format."""

import dataclasses
import functools
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oocgbm.readers.source import ColumnKind
from oocgbm.readers.values.category_names import composed
from oocgbm.readers.values.dates import only_reading, read_dates

_MISSING_WORDS = ("", "na", "n/a", "#n/a", "#na", "<na>", "null", "none", "?", "\\n", "-1.#ind", "1.#qnan")
_MISSING = rf"^(?:{'|'.join(map(re.escape, _MISSING_WORDS))}|[-+]?nan(?:\(\w*\))?)$"
_PLAIN_NUMBER = r"^[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|inf|infinity)$"
_BOOLEANS = ("false", "true")
_MINUS_SIGN = "\u2212"
_NO_BREAK_SPACES = "\u00a0\u2007\u202f"
_INVISIBLE = "\u200b\u2060\ufeff"
# These may separate thousands, as may whichever of the point and the comma is not the decimal mark.
_THOUSANDS_MARKS = f" {_NO_BREAK_SPACES}'\u2019"
# Each step copies its strings, so a long column is read this many at a time.
_AT_A_TIME = 1 << 14


@dataclasses.dataclass(frozen=True)
class Spelling:
    """How a table writes numbers, dates and missing values. A value that this leaves ambiguous is not read."""

    decimal: str | None = "."  # the decimal mark; None if it is not known
    has_thousands: bool = False  # whether 1,234 can be trusted to be over a thousand
    date_order: str | None = None
    missing: tuple[str, ...] = ()  # the words for missing values beside the usual ones, in lower case

    @functools.cached_property
    def missing_numbers(self) -> np.ndarray:
        """Each string of `missing` as a number, or NaN if it is not one, so that -999 also matches -999.0."""
        return read_numbers(pa.array(self.missing, pa.large_string()), PLAIN)


PLAIN = Spelling()


def numbers_of(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return strings as float64, and a mask of those that are text: not numbers, booleans, dates or missing."""
    numbers, kinds = read_values(strings, PLAIN)
    return numbers, kinds == ColumnKind.TEXT


def names_of(strings: pa.Array, spelling: Spelling = PLAIN) -> pa.DictionaryArray:
    """Return strings as categories, null where missing. 1.0 becomes 1 and TRUE becomes true, as in a typed column."""
    names, words = composed(with_plain_spaces(strings)), as_words(strings)
    names = pc.if_else(pc.is_in(words, pa.array(_BOOLEANS)), words, names)
    names, is_missing = _without_point_zero(names), _is_missing(words, spelling)
    if spelling.missing:
        is_missing = is_missing | np.asarray(pc.is_in(names, _without_point_zero(pa.array(spelling.missing))))
    return pc.dictionary_encode(pc.if_else(is_missing, None, names))


def _without_point_zero(names: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(names, r"^(-?[1-9]\d*)\.0$|^-?(0)\.0$", r"\1\2")


def read_values(strings: pa.Array, spelling: Spelling) -> tuple[np.ndarray, np.ndarray]:
    """Return each string's value as a float (seconds for a date; NaN if EMPTY or TEXT), and its `ColumnKind`."""
    numbers, kinds = np.full(len(strings), np.nan), np.full(len(strings), ColumnKind.TEXT, np.uint8)
    readers = {
        ColumnKind.NUMBER: lambda words: read_numbers(words, spelling),
        ColumnKind.BOOLEAN: lambda words: _as_floats(pc.index_in(words, pa.array(_BOOLEANS))),
        ColumnKind.DATE: lambda words: read_dates(words, spelling.date_order),
    }
    for start in range(0, len(strings), _AT_A_TIME):
        words = as_words(strings[start : start + _AT_A_TIME])
        is_empty = _is_missing(words, spelling)
        kinds[start + np.flatnonzero(is_empty)] = ColumnKind.EMPTY
        left = np.flatnonzero(~is_empty)
        for kind, read in readers.items():
            if len(left):
                found = read(words.take(left))
                is_read = ~np.isnan(found)
                numbers[start + left], kinds[start + left[is_read]] = found, kind
                left = left[~is_read]
    return numbers, kinds


def rough_kinds(fields: list[str], missing: tuple[str, ...] = ()) -> np.ndarray:
    """Return each field's `ColumnKind`, trying both decimal marks and date orders, since the table's are not known."""
    # Arrow imports pandas to take a value from Python. A plain file should not wait half a second for that.
    obvious = [None if field.lower() in missing else _obvious_kind(field.lower()) for field in fields]
    kinds = np.array([ColumnKind.TEXT if kind is None else kind for kind in obvious], np.uint8)
    left = np.flatnonzero([kind is None for kind in obvious])
    for spelling in (Spelling(".", True, "mdy", missing), Spelling(",", True, "dmy")):
        if len(left):
            kinds[left] = read_values(pa.array([fields[index] for index in left]), spelling)[1]
            left = left[kinds[left] == ColumnKind.TEXT]
    return kinds


def _obvious_kind(word: str) -> ColumnKind | None:
    if re.fullmatch(_MISSING, word):
        return ColumnKind.EMPTY
    if re.fullmatch(_PLAIN_NUMBER, word, re.ASCII):
        return ColumnKind.NUMBER
    return ColumnKind.TEXT if word.isidentifier() and word not in _BOOLEANS else None


def read_numbers(words: pa.Array, spelling: Spelling) -> np.ndarray:
    """Parse `words`, which are lower-case strings, as numbers, with NaN for any that is not a number in `spelling`."""
    if spelling.decimal is None:
        return only_reading(*(read_numbers(words, Spelling(decimal, has_thousands=True)) for decimal in ".,"))
    plain = with_points(words, spelling)
    return _as_floats(pc.if_else(pc.match_substring_regex(plain, _PLAIN_NUMBER), plain, None))


def with_points(strings: pa.Array, spelling: Spelling) -> pa.Array:
    """Rewrite numbers from `spelling` to the form 1234.5. With decimal commas, 1.5 becomes 1,5, to fail to parse."""
    decimal, other = (",", ".") if spelling.decimal == "," else (".", ",")
    strings = pc.replace_substring(strings, _MINUS_SIGN, "-")
    marks = f"[{_THOUSANDS_MARKS}{other if spelling.has_thousands else ''}]"
    is_grouped = pc.match_substring_regex(strings, rf"^[-+]?[1-9]\d?\d?(?:{marks}\d{{3}})+(?:[{decimal}]\d*)?$")
    if is_grouped.true_count:
        strings = pc.if_else(is_grouped, pc.replace_substring_regex(strings, marks, ""), strings)
    if decimal == ".":
        return strings
    has_point = pc.match_substring(strings, ".")
    return pc.if_else(has_point, pc.replace_substring(strings, ".", ","), pc.replace_substring(strings, ",", "."))


def with_plain_spaces(strings: pa.Array) -> pa.Array:
    """Trim the strings, remove spaces of no width, and turn no-break spaces into ordinary ones."""
    strings = strings.cast(pa.large_string())
    if pc.string_is_ascii(strings).false_count:
        strings = pc.replace_substring_regex(strings, f"[{_INVISIBLE}]", "")
        strings = pc.replace_substring_regex(strings, f"[{_NO_BREAK_SPACES}]", " ")
    return pc.utf8_trim_whitespace(strings)


def as_words(strings: pa.Array) -> pa.Array:
    """Return strings trimmed and in lower case, with empty strings for nulls."""
    words = pc.ascii_lower(with_plain_spaces(strings))
    return words.fill_null("") if words.null_count else words


def _is_missing(words: pa.Array, spelling: Spelling) -> np.ndarray:
    found = pc.match_substring_regex(words, _MISSING)
    return np.asarray(pc.or_(found, pc.is_in(words, pa.array(spelling.missing))) if spelling.missing else found)


def _as_floats(values: pa.Array) -> np.ndarray:
    return np.asarray(values.cast(pa.float64()))
