"""Decides from the first two records of a text file whether the first one holds column names."""

import re
from collections.abc import Sequence

from oocgbm.errors import InputError
from oocgbm.ingest.source import quote
from oocgbm.ingest.text.parser import MISSING_WORDS

_NUMBER = re.compile(r"[+-]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?|inf|infinity)", re.ASCII | re.IGNORECASE)
_MISSING = re.compile("|".join([*map(re.escape, MISSING_WORDS), r"[+-]?nan(?:\(\w*\))?", ""]), re.IGNORECASE)
# A shorter line of 0, 1, 2, ... is as likely to be data.
_LEAST_NUMBERED_COLUMNS = 5


def is_header(first: Sequence[str], second: Sequence[str] | None, place: str) -> bool:
    """Raises `InputError` where a guess could lose a row of data or make one up."""
    numbers = [field for field in first if _NUMBER.fullmatch(field)]
    words = [column for column, field in enumerate(first) if _is_word(field)]
    if not words:
        if len(numbers) >= _LEAST_NUMBERED_COLUMNS and numbers[0] == "0" and _counts_up(numbers):
            raise _unclear(place, "it is 0, 1, 2, ...")
        return False
    if len(words) == len(first):
        return True
    if not numbers and first.count("") > max(1, len(words)):
        raise _unclear(place, "most of its fields are empty, as in a title")
    # A word above another word says nothing: that column may be text that is ignored.
    if second is not None and len(second) == len(first):
        words = [column for column in words if not _is_word(second[column])]
    if not words and not numbers:
        raise _unclear(place, "it has only missing values, and text where the next line has text too")
    if not words:
        return False
    look_like_names = all(first[column][0].isalpha() for column in words)
    if look_like_names and (len(words) > len(numbers) or (len(numbers) > 2 and _counts_up(numbers))):
        return True
    raise _unclear(place, f"it has numbers, but also {quote(first[words[0]])} in column {words[0]} (counting from 0)")


def _is_word(field: str) -> bool:
    return not (_NUMBER.fullmatch(field) or _MISSING.fullmatch(field))


def _counts_up(numbers: Sequence[str]) -> bool:
    if not (numbers[0].isdigit() and len(numbers[0]) < 10):
        return False
    return all(field == str(expected) for expected, field in enumerate(numbers, int(numbers[0])))


def _unclear(place: str, reason: str) -> InputError:
    return InputError(f"{place}: cannot tell whether this line names the columns: {reason}; set header=true or false")
